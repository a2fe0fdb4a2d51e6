//go:build e2e

package network

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"podns/test/cluster"
	"podns/test/testenv"
)

func TestMain(m *testing.M) { os.Exit(cluster.Main(m)) }

const (
	configDir = "/etc/podns/net.d/"
	// builtinLogs spares each task a logmon process.
	builtinLogs = "logs { builtin = true }\n"
)

// A site is one of the shared nodes that have the same files and differ in their
// settings. Tests may add networks to them, under names of their own.
type site struct {
	subnet, subnet6, lan string
	chain                string // as HCL
	createNetwork        bool
}

var (
	plain    = site{subnet: "172.26.80.0/20", subnet6: "fd00:26:80::/64", lan: "198.19.1.0/24", chain: `[]`}
	chained  = site{subnet: "172.26.96.0/20", subnet6: "fd00:26:96::/64", lan: "198.19.2.0/24", chain: `["shaping"]`}
	creating = site{subnet: "172.26.112.0/20", subnet6: "fd00:26:112::/64", lan: "198.19.3.0/24", chain: `["shaping"]`, createNetwork: true}
)

func (s site) node(t *testing.T) *cluster.Node {
	t.Helper()
	shaping := cluster.Example(t, "net.d/shaping.conflist")
	if !kernelShapes() {
		shaping = conflist("shaping", `{"type": "tuning", "sysctl": {"net.core.somaxconn": "1024"}}`)
	}
	cluster.JoinSubnet(t, strings.Replace(s.lan, ".0/", ".1/", 1))
	return cluster.SharedNode(t, cluster.NodeConfig{
		Plugin: builtinLogs + fmt.Sprintf(`
			create_network = %t
			network { subnets = [%q, %q] }
			cni {
				chain = %s
				vars {
					lan_link   = "eth0"
					lan_subnet = %q
				}
			}
			allow { networks = ["lan", "test-*"] }`, s.createNetwork, s.subnet, s.subnet6, s.chain, s.lan),
		Files: map[string]string{
			configDir + "lan.conflist":     cluster.Example(t, "net.d/lan.conflist"),
			configDir + "shaping.conflist": shaping,
		},
	})
}

func conflist(name string, plugins ...string) string {
	return fmt.Sprintf(`{"cniVersion": "1.0.0", "name": %q, "plugins": [%s]}`, name, strings.Join(plugins, ", "))
}

// ptp is a plugin that gives a pod a veth pair and an address of a subnet.
func ptp(subnet string) string {
	return fmt.Sprintf(`{"type": "ptp", "ipam": {"type": "host-local", "ranges": [[{"subnet": %q}]]}}`, subnet)
}

// installPlugin installs a shell script as a CNI plugin.
func installPlugin(t *testing.T, node *cluster.Node, name, script string) {
	t.Helper()
	// The node's own cp writes the program, so that no child of this process inherits it open.
	node.WriteFile(t, "/opt/scripts/"+name, "#!/bin/sh\n"+script+"\n")
	node.Sh(t, "install /opt/scripts/"+name+" "+cluster.CNIPath)
}

// own is the mode of a group that leaves its network to podns, as docker jobs do.
const own = "host"

// web is a group that serves its allocation's id on the port "http".
func web(mode string) cluster.Group { return webOn(mode, "to = 80") }

func webOn(mode, port string) cluster.Group {
	task := cluster.Task{Name: "web", Script: "printf $NOMAD_ALLOC_ID >/local/index.html; exec busybox httpd -f -h /local"}
	if mode == own {
		task.Config = "network_mode = \"pod\"\nports = [\"http\"]"
	}
	return cluster.Group{
		HCL:   fmt.Sprintf("network {\nmode = %q\nport \"http\" {\n%s\n}\n}", mode, port),
		Meta:  map[string]string{},
		Tasks: []cluster.Task{task},
	}
}

// joining is a group like [web] with extra networks.
func joining(mode, networks string) cluster.Group {
	group := web(mode)
	group.Meta["podns_networks"] = networks
	return group
}

// serve runs a group like [web] and waits until the outside host reaches it.
func serve(t *testing.T, node *cluster.Node, group cluster.Group) *cluster.Alloc {
	t.Helper()
	alloc := node.Run(t, group.Job())
	wantEqual(t, "the page", alloc.WaitHTTP(t, "http", "/"), alloc.ID)
	return alloc.WaitRunning(t)
}

// inEachMode runs a test for each way of wiring eth0.
func inEachMode(t *testing.T, test func(t *testing.T, mode string)) {
	t.Parallel()
	for name, mode := range map[string]string{"bridge": "bridge", "plugin": "cni/podns", "own": own} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, mode)
		})
	}
}

// fetch is a command that prints the page at an address.
func fetch(addr string) string { return "curl -fsS -g --max-time 30 http://" + addr }

func waitPage(t *testing.T, addr, want string) {
	t.Helper()
	testenv.Eventually(t, func() error {
		page, err := cluster.Get("http://" + addr)
		if err == nil && page != want {
			return fmt.Errorf("%s serves %q, want %q", addr, page, want)
		}
		return err
	})
}

// waitNoLeases waits until neither the built-in network nor host-local holds an address.
func waitNoLeases(t *testing.T, node *cluster.Node) {
	t.Helper()
	testenv.Eventually(t, func() error {
		if held := leases(t, node); held != "" {
			return fmt.Errorf("addresses are still held:\n%s", held)
		}
		return nil
	})
}

func leases(t *testing.T, node *cluster.Node) string {
	t.Helper()
	return node.Sh(t, "ls -d /run/podns/net/*/leases/* /var/lib/cni/networks/*/[0-9]* 2>/dev/null || true")
}

func wantEqual(t *testing.T, what, got, want string) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %q, want %q", what, got, want)
	}
}
