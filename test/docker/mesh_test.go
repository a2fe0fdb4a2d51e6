//go:build e2e

package docker

import (
	"crypto/tls"
	"fmt"
	"io"
	"net/netip"
	"strings"
	"testing"

	"github.com/hashicorp/nomad/api"

	"podns/test/cluster"
	"podns/test/images"
	"podns/test/testenv"
)

// runMesh runs the example beside a Consul agent, checks the mesh, and returns its two pods.
func runMesh(t *testing.T, node *cluster.Node, edit func(*api.TaskGroup)) (server, client *cluster.Alloc) {
	t.Helper()
	node.Start(t, "consul", "agent", "-dev", "-log-level=info", "-bind", node.Addr, "-client", node.Addr, "-hcl", "disable_update_check = true")
	registry := images.Serve(t, node)
	job := node.Parse(t, cluster.Example(t, "mesh.nomad.hcl"),
		variable(t, registry, "consul", images.Shell(t, images.Programs(t, "consul"))), variable(t, registry, "busybox", images.Shell(t)))
	testenv.Eventually(t, func() error {
		_, err := cluster.Get("http://" + node.Addr + ":8500/v1/agent/connect/ca/leaf/ready")
		return err
	})
	for _, group := range job.TaskGroups {
		edit(group)
	}
	for _, alloc := range node.Cluster.Submit(t, job).Allocs(t, 2) {
		if alloc.Info(t).TaskGroup == "api" {
			server = alloc
		} else {
			client = alloc
		}
	}
	client.WaitLog(t, "app", "Hello from api.")

	// A stranger is shown api's certificate, and turned away for having none.
	conn, err := tls.Dial("tcp", server.Addr(t, "mesh"), &tls.Config{
		InsecureSkipVerify: true,
		VerifyConnection: func(state tls.ConnectionState) error {
			testenv.WantContains(t, fmt.Sprint(state.PeerCertificates[0].URIs), "spiffe://", "/svc/api")
			return nil
		},
	})
	if err == nil {
		defer conn.Close()
		_, _ = io.WriteString(conn, "GET / HTTP/1.0\r\n\r\n")
		_, err = io.ReadAll(conn)
	}
	testenv.WantContains(t, fmt.Sprint(err), "remote error: tls:", "certificate")

	// The proxy knows its caller by the certificate.
	node.Sh(t, "consul intention create -http-addr "+node.Addr+":8500 -deny web api")
	server.WaitLog(t, "proxy", "authz call denied")
	return server, client
}

func TestMesh(t *testing.T) {
	t.Parallel()
	runMesh(t, cluster.SharedNode(t, grantingNode), func(*api.TaskGroup) {})
}

func TestMeshWithAChainedPluginASecondInterfaceAndIPv6(t *testing.T) {
	t.Parallel()
	node := cluster.NewNode(t, cluster.NodeConfig{
		Plugin: `
			network { subnets = ["172.26.80.0/20", "fd00:26:80::/64"] }
			cni { chain = ["tuned"] }
			allow { networks = ["lan"] }`,
		Agent: "client {\nhost_network \"six\" { cidr = \"fd18::/64\" }\n}",
		Files: map[string]string{
			"/etc/podns/net.d/tuned.conf": `{"cniVersion": "1.0.0", "name": "tuned", "type": "tuning", "sysctl": {"net.core.somaxconn": "777"}}`,
			"/etc/podns/net.d/lan.conf": `{"cniVersion": "1.0.0", "name": "lan", "type": "macvlan", "master": "eth0",
				"ipam": {"type": "host-local", "ranges": [[{"subnet": "192.0.2.0/24"}]]}}`,
		},
	})
	server, client := runMesh(t, node, func(group *api.TaskGroup) {
		group.Meta = map[string]string{"podns_networks": "lan"}
		group.Networks[0].Mode = "cni/podns"
		for i := range group.Networks[0].DynamicPorts {
			group.Networks[0].DynamicPorts[i].HostNetwork = "six"
		}
	})
	if addr := server.Addr(t, "mesh"); !netip.MustParseAddrPort(addr).Addr().Is6() {
		t.Errorf("the proxies met at %s", addr)
	}
	lan := server.Sh(t, "app", "echo $PODNS_IP_net1")
	if !strings.HasPrefix(lan, "192.0.2.") {
		t.Fatalf("api's second interface has the address %q", lan)
	}
	want := cluster.Probe{"cat /proc/sys/net/core/somaxconn": "777", "nc " + lan + " 21000 </dev/null && echo reached": "reached"}
	want.Exec(t, client, "app")
}
