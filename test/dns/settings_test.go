//go:build e2e

package dns

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"testing"

	"podns/netns"
	"podns/test/cluster"
	"podns/test/testenv"
)

// frontWithTLS serves the agent's API on an address of the node's loopback, to
// clients with a certificate, and puts one that does for both sides in /etc/podns.
func frontWithTLS(t *testing.T, node *cluster.Node, addr string) {
	t.Helper()
	agent, err := url.Parse(node.URL())
	testenv.Must(t, err)
	front := &httptest.Server{
		Config: &http.Server{Handler: httputil.NewSingleHostReverseProxy(agent)},
		TLS:    &tls.Config{ClientAuth: tls.RequireAnyClientCert},
	}
	testenv.Must(t, netns.Do(node.NetNS(), func() (err error) {
		front.Listener, err = net.Listen("tcp", addr)
		return err
	}))
	front.StartTLS()
	t.Cleanup(func() { _ = front.Config.Close() }) // front.Close would wait for the blocking query

	key, err := x509.MarshalPKCS8PrivateKey(front.TLS.Certificates[0].PrivateKey)
	testenv.Must(t, err)
	node.WriteFile(t, "/etc/podns/cert.pem", string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: front.Certificate().Raw})))
	node.WriteFile(t, "/etc/podns/key.pem", string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})))
}

func TestOperatorsDNSBlockApplies(t *testing.T) {
	t.Parallel()
	node := cluster.NewNode(t, cluster.NodeConfig{NoCNI: true, Plugin: builtinLogs + `
		dns {
			enabled    = false
			domain     = "Svc.Internal."
			nomad_addr = "https://127.0.0.1:4443"
			ca_file    = "/etc/podns/cert.pem"
			cert_file  = "/etc/podns/cert.pem"
			key_file   = "/etc/podns/key.pem"
		}`})
	frontWithTLS(t, node, "127.0.0.1:4443")
	secure := run(t, node, "default", web("secure"))

	asked := run(t, node, "default", client(map[string]string{"podns_dns": "true"}))
	waitOutput(t, asked, address("secure.default.svc.internal."), node.Addr)
	wantOutput(t, asked, address("secure"), node.Addr)

	// Upstreams need no resolver.
	without := run(t, node, "default", client(map[string]string{"podns_upstreams": "secure:8080"}))
	wantOutput(t, without, "grep ^nameserver /etc/resolv.conf", "nameserver "+cluster.Outside)
	waitOutput(t, without, "curl -s 127.0.0.1:8080", secure.ID)
}

func TestAddressWithoutASchemeWorksAndAMissingFileIsLogged(t *testing.T) {
	t.Parallel()
	node := cluster.NewNode(t, cluster.NodeConfig{NoCNI: true, Plugin: builtinLogs + `
		dns { nomad_addr = "127.0.0.1:4646" }
		images { auth_config = "/etc/podns/absent.json" }`})
	run(t, node, "default", web("plain"))
	waitOutput(t, run(t, node, "default", client(nil)), address("plain"), node.Addr)
	testenv.WantContains(t, node.AgentLog(t), "images.auth_config: open /etc/podns/absent.json")
}
