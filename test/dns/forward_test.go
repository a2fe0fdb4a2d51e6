//go:build e2e

package dns

import (
	"fmt"
	"strings"
	"testing"

	"podns/test/cluster"
	"podns/test/testenv"
)

// dnsmasq is a command that answers all names under "test" with one address.
func dnsmasq(answer string, flags ...string) []string {
	return append([]string{"/usr/sbin/dnsmasq", "--no-daemon", "--conf-file=/dev/null", "--no-resolv", "--no-hosts", "--local=/#/", "--address=/test/" + answer}, flags...)
}

// startStub runs a resolver on the node's loopback.
func startStub(t *testing.T, node *cluster.Node, listen, answer string) {
	t.Helper()
	command := dnsmasq(answer, "--bind-interfaces", "--listen-address="+listen)
	node.Start(t, command[0], command[1:]...)
}

func sharedNode(t *testing.T) *cluster.Node {
	t.Helper()
	return cluster.SharedNode(t, cluster.NodeConfig{Plugin: builtinLogs, NoCNI: true})
}

func TestOtherNamesFollowTheHostAndAllOutliveTheAgent(t *testing.T) {
	t.Parallel()
	node := cluster.NewNode(t, cluster.NodeConfig{
		Plugin: builtinLogs, NoCNI: true,
		Files: map[string]string{"/etc/resolv.conf": "nameserver 127.0.0.53\nsearch corp.test\n"},
	})
	startStub(t, node, "127.0.0.53", "192.0.2.1")
	startStub(t, node, "127.0.0.54", "192.0.2.2")
	steady := run(t, node, "default", web("steady"))
	pod := run(t, node, "default", client(map[string]string{"podns_upstreams": "steady:8080"}))
	waitOutput(t, pod, address("www.example.test"), "192.0.2.1")
	wantOutput(t, pod, address("intranet"), "192.0.2.1")
	waitOutput(t, pod, address("steady"), node.Addr)
	waitOutput(t, pod, "curl -s 127.0.0.1:8080", steady.ID)

	// Without the agent there is no exec, so the node enters the pod's network.
	inPod := fmt.Sprintf("nsenter --net=/run/netns/%s ", pod.ID)
	node.StopAgent()
	node.WriteFile(t, "/etc/resolv.conf", "nameserver 127.0.0.54\n")
	for command, want := range map[string]string{
		"dig +short @127.53.0.1 steady.default.service.nomad": node.Addr,
		"dig +short @127.53.0.1 www.example.test":             "192.0.2.2",
		"curl -sS 127.0.0.1:8080":                             steady.ID,
	} {
		if got := node.Sh(t, inPod+command); got != want {
			t.Errorf("with the agent stopped, %s: got %q, want %q", command, got, want)
		}
	}

	node.StartAgent(t)
	run(t, node, "default", web("late"))
	steady.Job.Stop(t)
	waitOutput(t, pod, address("late"), node.Addr)
	waitOutput(t, pod, status("steady.default.service.nomad"), "NXDOMAIN")
}

func TestJobsServersAreAskedFromInsideThePodWhichHasPort53(t *testing.T) {
	t.Parallel()
	node := sharedNode(t)
	run(t, node, "default", web("beacon"))
	const block = `network {
		mode = "cni/podns"
		dns {
			servers  = ["127.0.0.1"]
			searches = ["corp.test"]
			options  = ["attempts:3"]
		}
	}`
	const keys = `
		network_mode       = "pod"
		dns_servers        = ["127.0.0.1"]
		dns_search_domains = ["corp.test"]
		dns_options        = ["attempts:3"]`

	// The only server is the workload itself, on port 53 of all the pod's addresses.
	for _, c := range []struct{ group, config string }{{group: block}, {config: keys}} {
		pod := run(t, node, "default", cluster.Group{HCL: c.group, Tasks: []cluster.Task{{
			Name:   "main",
			Script: "exec " + strings.Join(dnsmasq("192.0.2.7"), " "),
			Config: c.config + "\n" + `extra_hosts = ["pinned.test:192.0.2.8"]`,
		}}})
		waitOutput(t, pod, address("www.example.test"), "192.0.2.7")
		wantOutput(t, pod, address("intranet"), "192.0.2.7")
		wantOutput(t, pod, address("pinned.test"), "192.0.2.8")
		waitOutput(t, pod, address("beacon"), node.Addr)
		testenv.WantContains(t, pod.Sh(t, "main", "grep ^options /etc/resolv.conf"), "attempts:3")
		testenv.WantContains(t, pod.Sh(t, "main", "ss -Hlnu sport 53"), "0.0.0.0:53")
	}
}

func TestResolverListensOnlyOnThePodsLoopback(t *testing.T) {
	t.Parallel()
	node := sharedNode(t)
	pod := run(t, node, "default", client(nil))
	wantOutput(t, pod, status("absent.default.service.nomad"), "NXDOMAIN")
	sockets := strings.Fields(pod.Sh(t, "main", "ss -Hlntu | awk '{ print $5 }'"))
	if len(sockets) == 0 {
		t.Fatal("nothing listens in the pod")
	}
	for _, socket := range sockets {
		if !strings.HasPrefix(socket, "127.") {
			t.Errorf("something listens on %s", socket)
		}
		_, port, _ := strings.Cut(socket, ":")
		for _, port := range []string{port, "53"} {
			query := fmt.Sprintf("+tries=1 -p %s @%s absent.default.service.nomad", port, pod.Info(t).NetworkStatus.Address)
			if answer := node.Sh(t, status(query)); answer != "" {
				t.Errorf("from the node, port %s of the pod answers %s", port, answer)
			}
		}
	}
}

func TestDiscoveryStartsOnceATaskBringsTheNetwork(t *testing.T) {
	t.Parallel()
	node := sharedNode(t)
	run(t, node, "default", web("landmark"))
	pod := run(t, node, "default", cluster.Group{Tasks: []cluster.Task{
		{Name: "on-host", Script: "exec sleep 1000", HCL: "lifecycle {\nhook = \"prestart\"\nsidecar = true\n}"},
		{Name: "main", Script: "exec sleep 1000", Config: `network_mode = "pod"`},
	}})
	waitOutput(t, pod, address("landmark"), node.Addr)
	testenv.WantContains(t, pod.Sh(t, "on-host", "cat /etc/resolv.conf"), "nameserver "+cluster.Outside)
}
