package discovery_test

import (
	"fmt"
	"io"
	"net"
	"testing"

	"podns/shim/api"
	"podns/test/testenv"
)

func TestHAProxyBalancesOverTwoNamespacesThroughSRV(t *testing.T) {
	agent, socket := newNode(t)
	p := startPod(t, socket, api.Discovery{Lookups: []string{"billing"}})
	for _, namespace := range []string{"default", "billing"} {
		agent.set(namespace, "api", p.serveTCP(t, func(conn net.Conn) { fmt.Fprint(conn, namespace) }))
	}
	daemon(t, "nsenter", "--net="+p.config.NetNS, "haproxy", "-db", "-f", tempFile(t, "haproxy.cfg", `global
		maxconn 100
	resolvers pod
		nameserver pod 127.53.0.1:53
		accepted_payload_size 16384
	listen api
		bind 127.0.0.1:8080
		server-template own 10 _api._tcp.default.service.nomad resolvers pod init-addr none
		server-template billing 10 _api._tcp.billing.service.nomad resolvers pod init-addr none
		timeout connect 5s
		timeout client 1m
		timeout server 1m
`))
	seen := map[string]bool{}
	testenv.Eventually(t, func() error {
		conn, err := p.dial("tcp", "127.0.0.1:8080")
		if err != nil {
			return err
		}
		defer conn.Close()
		namespace, _ := io.ReadAll(conn)
		if seen[string(namespace)] = true; !seen["default"] || !seen["billing"] {
			return fmt.Errorf("reached only %v", seen)
		}
		return nil
	})
}
