//go:build e2e

package network

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"

	"github.com/hashicorp/nomad/api"

	"podns/test/cluster"
	"podns/test/testenv"
)

// mirror serves, on an address of the outside host, the address that each request came from.
func mirror(t *testing.T, host string) (addr string) {
	t.Helper()
	listener, err := net.Listen("tcp", net.JoinHostPort(host, "0"))
	testenv.Must(t, err)
	server := &httptest.Server{Listener: listener, Config: &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		source, _, _ := net.SplitHostPort(r.RemoteAddr)
		_, _ = io.WriteString(w, source)
	})}}
	server.Start()
	t.Cleanup(server.Close)
	return listener.Addr().String()
}

func hostPort(t *testing.T, alloc *cluster.Alloc) string {
	t.Helper()
	_, port, err := net.SplitHostPort(alloc.Addr(t, "http"))
	testenv.Must(t, err)
	return port
}

func TestDualStackPodOnEachHostsSubnets(t *testing.T) {
	t.Parallel()
	for _, site := range []site{plain, chained, creating} {
		node := site.node(t)
		alloc := serve(t, node, web("cni/podns"))
		wantInSubnet(t, alloc.Sh(t, "web", "echo $PODNS_IP_eth0"), site.subnet)
		wantInSubnet(t, alloc.Sh(t, "web", "echo $PODNS_IP6_eth0"), site.subnet6)
		for host, outside := range map[string]string{node.Addr: cluster.Outside, node.Addr6: cluster.Outside6} {
			waitPage(t, net.JoinHostPort(host, hostPort(t, alloc)), alloc.ID)
			wantEqual(t, "the masqueraded source", alloc.Sh(t, "web", fetch(mirror(t, outside))), host)
		}
	}
}

func TestPortsAnswerFromEverywhereBesideNomadsBridge(t *testing.T) {
	t.Parallel()
	node := plain.node(t)
	bridged, plugin, owned := serve(t, node, web("bridge")), serve(t, node, web("cni/podns")), serve(t, node, web(own))
	for _, target := range []*cluster.Alloc{plugin, owned} {
		command := fetch(target.Addr(t, "http"))
		wantEqual(t, "from the host", node.Sh(t, command), target.ID)
		for _, source := range []*cluster.Alloc{bridged, plugin, owned} {
			wantEqual(t, "from a pod", source.Sh(t, "web", command), target.ID)
		}
		wantEqual(t, "to Nomad's bridge", target.Sh(t, "web", fetch(bridged.Addr(t, "http"))), bridged.ID)
	}

	// Nomad's bridge publishes on every address, and docker on the one that Nomad allocated.
	wantEqual(t, "at the host's loopback", node.Sh(t, fetch("127.0.0.1:"+hostPort(t, plugin))), plugin.ID)
	node.Sh(t, "! "+fetch("127.0.0.1:"+hostPort(t, owned)))
}

func TestUDPPortIsPublished(t *testing.T) {
	inEachMode(t, func(t *testing.T, mode string) {
		group := web(mode)
		group.Tasks[0].Script = "exec /usr/sbin/dnsmasq --no-daemon --conf-file=/dev/null --no-resolv --port 80 --txt-record=pod.test,$NOMAD_ALLOC_ID"
		alloc := plain.node(t).Run(t, group.Job()).WaitRunning(t)
		testenv.Eventually(t, func() error {
			resolver := net.Resolver{PreferGo: true, Dial: dialUDP(alloc.Addr(t, "http"))}
			texts, err := resolver.LookupTXT(t.Context(), "pod.test.")
			if err == nil && texts[0] != alloc.ID {
				return fmt.Errorf("%q answered", texts)
			}
			return err
		})
	})
}

func dialUDP(addr string) func(context.Context, string, string) (net.Conn, error) {
	return func(context.Context, string, string) (net.Conn, error) { return net.Dial("udp", addr) }
}

func TestOtherDriversUseThePlugin(t *testing.T) {
	t.Parallel()
	group := web("cni/podns")
	group.Tasks = []cluster.Task{{
		Name: "web", Driver: "raw_exec",
		Script: "cd $NOMAD_TASK_DIR; printf $NOMAD_ALLOC_ID >index.html; exec busybox httpd -f",
	}}
	wantInSubnet(t, serve(t, plain.node(t), group).Info(t).NetworkStatus.Address, plain.subnet)
}

func TestHostGatewayLeadsToTheHost(t *testing.T) {
	inEachMode(t, func(t *testing.T, mode string) {
		node := plain.node(t)
		group := web(mode)
		group.Tasks[0].Config += "\n" + `extra_hosts = ["host.internal:host-gateway"]`
		alloc := serve(t, node, group)

		onHost := node.Run(t, cluster.Group{
			HCL:   "network {\nport \"http\" {}\n}",
			Tasks: []cluster.Task{{Name: "web", Script: "printf host >/local/index.html; exec busybox httpd -f -p $NOMAD_PORT_http -h /local"}},
		}.Job())
		onHost.WaitHTTP(t, "http", "/")
		wantEqual(t, "the page", alloc.Sh(t, "web", fetch("host.internal:"+hostPort(t, onHost))), "host")
	})
}

// twoTasks is a group with no network mode whose tasks each publish a port.
func twoTasks(secondPort int) cluster.Group {
	task := func(name, hcl string) cluster.Task {
		return cluster.Task{
			Name: name, HCL: hcl,
			Script: "printf $NOMAD_TASK_NAME >/local/index.html; exec busybox httpd -f -h /local -p $NOMAD_PORT_" + name,
			Config: fmt.Sprintf("network_mode = \"pod\"\nports = [%q]", name),
		}
	}
	return cluster.Group{
		HCL:   fmt.Sprintf("network {\nport \"first\" { to = 80 }\nport \"second\" { to = %d }\n}", secondPort),
		Tasks: []cluster.Task{task("first", "lifecycle {\nhook = \"prestart\"\nsidecar = true\n}"), task("second", "")},
	}
}

func TestTasksShareTheNetworkThatPodnsMakes(t *testing.T) {
	t.Parallel()
	node := plain.node(t)
	alloc := node.Run(t, twoTasks(81).Job())
	for _, name := range []string{"first", "second"} {
		wantEqual(t, "the page", alloc.WaitHTTP(t, name, "/"), name)
	}
	wantEqual(t, "over loopback", alloc.WaitRunning(t).Sh(t, "second", fetch("127.0.0.1:80")), "first")

	node.Run(t, twoTasks(80).Job()).WaitEvent(t, "second", api.TaskDriverFailure, `"first" and "second" both publish port 80`)
}

func TestPodsPassAForwardChainThatDropsAndOutliveAFlush(t *testing.T) {
	t.Parallel()
	node := cluster.NewNode(t, cluster.NodeConfig{Plugin: builtinLogs, NoCNI: true})
	node.Sh(t, "iptables -P FORWARD DROP")
	outside := mirror(t, cluster.Outside)
	allocs := []*cluster.Alloc{serve(t, node, web("cni/podns")), serve(t, node, web(own))}
	for _, reload := range []string{"true", "nft flush ruleset; iptables -P FORWARD DROP", "iptables -F FORWARD"} {
		node.Sh(t, reload)
		for _, alloc := range allocs {
			waitPage(t, alloc.Addr(t, "http"), alloc.ID)
			wantEqual(t, "the masqueraded source", alloc.Sh(t, "web", fetch(outside)), node.Addr)
		}
	}
	testenv.WantContains(t, node.Sh(t, "iptables -S FORWARD"), "-P FORWARD DROP")
	testenv.WantContains(t, node.AgentLog(t), "repaired bridge")
}

func TestUnusableSubnetIsExplained(t *testing.T) {
	t.Parallel()
	node := cluster.NewNode(t, cluster.NodeConfig{Plugin: builtinLogs + `network { subnets = ["10.74.0.0/30"] }`, NoCNI: true})
	wantRefused := func(texts ...string) {
		t.Helper()
		owned, plugin := node.Run(t, web(own).Job()), node.Run(t, web("cni/podns").Job())
		owned.WaitEvent(t, "web", api.TaskDriverFailure, texts...)
		plugin.WaitEvent(t, "web", api.TaskSetupFailure, texts...)
	}
	node.Sh(t, "ip route add 10.74.0.0/24 via "+cluster.Outside)
	wantRefused("overlaps the host's route to 10.74.0.0/24", "network.subnets")

	node.Sh(t, "ip route delete 10.74.0.0/24")
	serve(t, node, web(own))
	wantRefused("is full", "network.subnets")
}

func TestTenRoundsWithoutANamespaceLeakNoAddress(t *testing.T) {
	t.Parallel()
	node := cluster.NewNode(t, cluster.NodeConfig{
		Plugin: builtinLogs + `
			network { subnets = ["10.75.0.0/29"] }
			allow { networks = ["small"] }`,
		Files: map[string]string{configDir + "small.conflist": conflist("small", ptp("10.76.0.0/29"))},
	})
	baseline := node.Inventory(t)
	for range 10 {
		plugin, owned := node.Run(t, joining("cni/podns", "small").Job()), node.Run(t, joining(own, "small").Job())
		for _, alloc := range []*cluster.Alloc{plugin, owned} {
			wantEqual(t, "the page", alloc.WaitHTTP(t, "http", "/"), alloc.ID)
		}
		if held := strings.Fields(leases(t, node)); len(held) != 4 {
			t.Fatalf("two pods on two networks hold %q", held)
		}
		node.Sh(t, fmt.Sprintf("for ns in /run/netns/%s /run/podns/pods/%[1]s/net /run/podns/pods/%s/net; do umount -l $ns; rm $ns; done", plugin.ID, owned.ID))
		plugin.Job.Stop(t)
		owned.Job.Stop(t)
		waitNoLeases(t, node)
	}
	node.WaitClean(t, baseline)
}

func TestStaticPortAnswersFromTheNewPodAfterTheOldWasKilled(t *testing.T) {
	t.Parallel()
	node := cluster.NewNode(t, cluster.NodeConfig{Plugin: builtinLogs, NoCNI: true})
	const static = "static = 8080\nto = 80"
	for _, mode := range []string{"cni/podns", own} {
		old := serve(t, node, webOn(mode, static))

		// The agent forgets the pod, so no DEL comes and its port stays in the rules.
		node.StopAgent()
		node.Sh(t, fmt.Sprintf("kill -KILL %d; rm %s/client/state.db", node.PID(t, "busybox httpd"), cluster.NomadDir))
		node.Cluster.Nomad(t, "job", "stop", "-detach", "-purge", old.Job.ID)
		testenv.Eventually(t, func() error {
			allocs, _, err := node.Cluster.API.Nodes().Allocations(node.ID, nil)
			if slices.ContainsFunc(allocs, func(a *api.Allocation) bool { return !a.ServerTerminalStatus() }) {
				return errors.New("the server still wants the old pod")
			}
			return err
		})
		node.StartAgent(t)
		testenv.WantContains(t, node.Sh(t, "nft list table inet podns_podns0"), "8080")

		serve(t, node, webOn(mode, static)).Job.Stop(t)
	}
}
