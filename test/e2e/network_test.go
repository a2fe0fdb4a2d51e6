//go:build e2e

package e2e

import (
	"cmp"
	"errors"
	"net"
	"syscall"
	"testing"

	"podns/netns"
	"podns/test/cluster"
	"podns/test/testenv"
)

func TestRequestReachesTheWorkloadThroughTheSidecar(t *testing.T) {
	onBothNodes(t, func(t *testing.T, node *cluster.Node) {
		alloc := node.Run(t, cluster.Example(t, "sidecar.nomad.hcl")).WaitRunning(t)
		testenv.WantContains(t, alloc.WaitHTTP(t, "http", "/"), "Hello from the workload")
		testenv.WantContains(t, node.Sh(t, "curl -fsSI http://"+alloc.Addr(t, "http")), "1.1 haproxy")

		workload := net.JoinHostPort(alloc.Info(t).NetworkStatus.Address, "8080")
		err := netns.Do(node.NetNS(), func() error {
			conn, err := net.Dial("tcp", workload)
			if err == nil {
				conn.Close()
			}
			return err
		})
		if !errors.Is(err, syscall.ECONNREFUSED) {
			t.Errorf("going around the sidecar: got %v, want a refused connection", err)
		}
	})
}

func TestTaskOfAnotherDriverSharesTheNetwork(t *testing.T) {
	onBothNodes(t, func(t *testing.T, node *cluster.Node) {
		alloc := node.Run(t, pod(
			cluster.Task{Name: "web", Script: "echo over loopback >/local/page; exec busybox httpd -f -p 127.0.0.1:80 -h /local"},
			cluster.Task{Name: "other", Driver: "raw_exec", Script: "until curl -fs 127.0.0.1/page; do sleep 0.1; done; " + idle},
		).Job())
		alloc.WaitLog(t, "other", "over loopback")
		if alloc.WaitRunning(t).Sh(t, "web", "readlink /proc/self/ns/net") == node.Sh(t, "readlink /proc/self/ns/net") {
			t.Error("the tasks met on the host's network")
		}
	})
}

func TestGroupWithoutNetworkBlockIsAPodOnTheHostsNetwork(t *testing.T) {
	onBothNodes(t, func(t *testing.T, node *cluster.Node) {
		group := pod(cluster.Task{Name: "web", Script: "echo note >/dev/shm/note; echo ready; " + idle}, cluster.Task{Name: "side", Script: "exec sleep 2000"})
		group.Mode = ""
		alloc := node.Run(t, group.Job()).WaitRunning(t)
		alloc.WaitLog(t, "web", "ready")
		cluster.Probe{
			"readlink /proc/self/ns/net": node.Sh(t, "readlink /proc/self/ns/net"),
			"hostname":                   node.Name,
			"cat /etc/hostname":          node.Name,
			"cat /dev/shm/note":          "note",
			"pgrep -cxf 'sleep 1000'":    "1",
		}.Exec(t, alloc, "side")
		node.Sh(t, "test ! -e /dev/shm/note")
	})
}

func TestHostnameResolvesToThePodsAddress(t *testing.T) {
	onBothNodes(t, func(t *testing.T, node *cluster.Node) {
		for _, named := range []string{"", "shop"} {
			group := pod(cluster.Task{Name: "web", Script: idle})
			if named != "" {
				group.Meta["podns_hostname"] = named
			}
			alloc := node.Run(t, group.Job()).WaitRunning(t)
			hostname := cmp.Or(named, "app-"+alloc.ID[:8])
			cluster.Probe{
				"hostname":          hostname,
				"cat /etc/hostname": hostname,
				"hostname -i":       alloc.Info(t).NetworkStatus.Address,
				"getent ahostsv4 localhost | head -n 1 | cut -d ' ' -f 1": "127.0.0.1",
			}.Exec(t, alloc, "web")
		}
	})
}

func TestNetworkHostnameWorksWithCreateNetwork(t *testing.T) {
	t.Parallel()
	node := cluster.SharedNode(t, nodeConfig(true))
	if !node.NomadAtLeast(t, 1, 11, 2) {
		t.Skip("before 1.11.2, Nomad does not tell a driver the hostname")
	}
	alloc := node.Run(t, cluster.Group{
		HCL: `network {
			mode     = "bridge"
			hostname = "from-the-block"
		}`,
		Tasks: []cluster.Task{{Name: "web", Script: idle}},
	}.Job()).WaitRunning(t)
	cluster.Probe{
		"hostname":          "from-the-block",
		"cat /etc/hostname": "from-the-block",
		"hostname -i":       alloc.Info(t).NetworkStatus.Address,
	}.Exec(t, alloc, "web")
}

func TestResolvConfFollowsTheJobElseTheHost(t *testing.T) {
	node := onNode(t)
	for block, want := range map[string]cluster.Probe{
		"": {"grep ^nameserver /etc/resolv.conf": "nameserver " + cluster.Outside},
		"dns {\nservers = [\"198.18.255.53\"]\nsearches = [\"corp.test\"]\noptions = [\"ndots:3\"]\n}": {
			"grep ^nameserver /etc/resolv.conf": "nameserver 198.18.255.53",
			"grep ^search /etc/resolv.conf":     "search corp.test",
			"grep ^options /etc/resolv.conf":    "options ndots:3",
		},
	} {
		want.Exec(t, node.Run(t, cluster.Group{
			HCL:   "network {\nmode = \"bridge\"\n" + block + "\n}",
			Meta:  map[string]string{"podns_dns": "false"},
			Tasks: []cluster.Task{{Name: "web", Script: idle}},
		}.Job()).WaitRunning(t), "web")
	}
}

func TestSysctlsAreSetInThePodOnly(t *testing.T) {
	onBothNodes(t, func(t *testing.T, node *cluster.Node) {
		const read = "sysctl -n net.ipv4.tcp_keepalive_time net.core.somaxconn kernel.shm_rmid_forced"
		before := node.Sh(t, read)
		group := pod(cluster.Task{Name: "web", Script: idle})
		group.Meta["podns_sysctl"] = "net.ipv4.tcp_keepalive_time=123, net.core.somaxconn=321, kernel.shm_rmid_forced=1"
		cluster.Probe{
			read: "123 321 1",
			"sysctl -n net.ipv4.ip_unprivileged_port_start": "0",
			"sysctl -n net.ipv4.ping_group_range":           "0 2147483647",
		}.Exec(t, node.Run(t, group.Job()).WaitRunning(t), "web")
		if after := node.Sh(t, read); after != before {
			t.Errorf("the node's settings went from %q to %q", before, after)
		}
	})
}
