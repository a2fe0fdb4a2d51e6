package builtin

import (
	"net/netip"
	"os"
	"syscall"
	"testing"
	"time"

	"podns/cni/builtin/rules"
	"podns/cni/builtin/sysctl"
	"podns/cni/podnet"
	"podns/test/testenv"
)

func TestPortsAnswerFromEverywhere(t *testing.T) {
	for name, filter := range map[string]string{"plain bridge": "0", "br_netfilter": "1"} {
		t.Run(name, func(t *testing.T) {
			freshHost(t)
			if present(sysctl.Root + "bridge") {
				testenv.Must(t, sysctl.Set("bridge/bridge-nf-call-iptables", filter))
				testenv.Must(t, sysctl.Set("bridge/bridge-nf-call-ip6tables", filter))
			} else if filter == "1" {
				t.Skip("the kernel has not loaded br_netfilter")
			}
			outside := outsideHost(t)
			serve(t, outside, ":90", "outside")
			n := New(dualStack())
			web, _ := addPod(t, n, "web", both(8080, 80)...)
			other, _ := addPod(t, n, "other")

			answers(t, outside, hostIP4+":8080", "web from 192.0.2.2")
			answers(t, outside, hostIP6+":8080", "web from 2001:db8::2")
			for _, from := range []string{hostNS, other, web} {
				for _, to := range []string{hostIP4, hostIP6, "10.88.0.1"} {
					answers(t, from, to+":8080", "web")
				}
			}
			answers(t, hostNS, "127.0.0.1:8080", "web")
			answers(t, other, "10.88.0.2:80", "web from 10.88.0.3")
			answers(t, other, "[fd00:88::2]:80", "web from fd00:88::3")
			answers(t, web, "192.0.2.2:90", "outside from 192.0.2.1")
			answers(t, web, "[2001:db8::2]:90", "outside from 2001:db8::1")
			silent(t, web, "192.0.2.2:8080") // another host's port of the same number

			testenv.Must(t, n.Del("web"))
			testenv.Must(t, n.Del("other"))
			silent(t, outside, hostIP4+":8080")
			nothingLeft(t)
		})
	}
}

func TestPortsKeepToTheirAddress(t *testing.T) {
	freshHost(t)
	outside := outsideHost(t)
	n := New(dualStack())
	on := func(ip string) []Port {
		ports := both(8080, 80)
		for i := range ports {
			ports[i].HostIP = netip.MustParseAddr(ip)
		}
		return ports
	}
	addPod(t, n, "first", on(hostIP4)...)
	silent(t, outside, otherIP4+":8080")
	silent(t, outside, hostIP6+":8080")
	addPod(t, n, "second", on(otherIP4)...)
	addPod(t, n, "six", on("2001:db8::1")...)
	addPod(t, n, "local", on("127.0.0.1")...)
	answers(t, outside, hostIP4+":8080", "first")
	answers(t, outside, otherIP4+":8080", "second")
	answers(t, outside, hostIP6+":8080", "six")
	answers(t, hostNS, "127.0.0.1:8080", "local")

	addPod(t, n, "all", both(8080, 80)...)
	answers(t, outside, hostIP4+":8080", "all")
	answers(t, outside, hostIP6+":8080", "all")
}

func TestHostLoopbackStaysPrivate(t *testing.T) {
	freshHost(t)
	outside := outsideHost(t)
	serve(t, hostNS, "127.0.0.1:7000", "secret")
	pod, _ := addPod(t, New(dualStack()), "pod", Port{HostIP: netip.MustParseAddr("127.0.0.1"), HostPort: 8080, PodPort: 80})
	for ns, gateway := range map[string]string{pod: "10.88.0.1", outside: hostIP4} {
		sh(t, `nsenter --net=`+ns+` sh -ec 'ip addr flush dev lo
			echo 1 >/proc/sys/net/ipv4/conf/eth0/route_localnet; ip route add 127.0.0.1 via `+gateway+`'`)
	}
	silent(t, pod, "127.0.0.1:7000")
	silent(t, outside, "127.0.0.1:8080")

	// It is the rules that stop them.
	sh(t, "nft flush chain inet podns_podns0 guard")
	answers(t, pod, "127.0.0.1:7000", "secret")
}

func TestNewPodTakesOverADeadPodsPort(t *testing.T) {
	freshHost(t)
	outside := outsideHost(t)
	n := New(dualStack())
	// Each client keeps one socket, and so one flow, from before the port was published.
	for _, host := range []string{hostIP4, hostIP6} {
		client, err := dial(outside, "udp", host+":8080", time.Second)
		testenv.Must(t, err)
		defer client.Close()
		if exchange(client, "", 200*time.Millisecond) == nil {
			t.Fatal("the port answers before it is published")
		}
		addPod(t, n, "old", both(8080, 80)...)
		testenv.Must(t, exchange(client, "old", 10*time.Second))
		addPod(t, n, "new", both(8080, 80)...)
		testenv.Must(t, exchange(client, "new", 10*time.Second))
		testenv.Must(t, n.Del("old"))
		answers(t, outside, host+":8080", "new")
		testenv.Must(t, n.Del("new"))

		t.Run("then a process of the host", func(t *testing.T) {
			serve(t, hostNS, host+":8080", "host")
			testenv.Must(t, exchange(client, "host", 10*time.Second))
		})
	}
	nothingLeft(t)
}

func TestFlowOlderThanTheRulesReachesThePod(t *testing.T) {
	freshHost(t)
	outside := outsideHost(t)
	// Another network's NAT has the port, and turns connection tracking on.
	sh(t, "iptables-nft -t nat -A PREROUTING -p udp --dport 8080 -j DNAT --to "+otherIP4+":90")
	serve(t, hostNS, otherIP4+":90", "stale")
	client, err := dial(outside, "udp", hostIP4+":8080", time.Second)
	testenv.Must(t, err)
	defer client.Close()
	testenv.Must(t, exchange(client, "stale", 10*time.Second))

	n := New(Defaults())
	addPod(t, n, "first")
	addPod(t, n, "web", both(8080, 80)...)
	testenv.Must(t, exchange(client, "web", 10*time.Second))

	table, err := rules.Open(DefaultBridge)
	testenv.Must(t, err)
	defer table.Close()
	seen := func(port uint16) bool {
		return table.MayHaveUDPFlows(podnet.Binding{Protocol: syscall.IPPROTO_UDP, Host: netip.AddrPortFrom(netip.IPv4Unspecified(), port)})
	}
	if !seen(8080) || seen(8099) {
		t.Errorf("wrong ports are noted:\n%s", sh(t, "nft list sets"))
	}
}

func TestSetPortsChangesOnlyTheDifference(t *testing.T) {
	freshHost(t)
	outside := outsideHost(t)
	n := New(Defaults())
	ns, _ := addPod(t, n, "pod", both(8080, 80)...)
	serve(t, ns, ":81", "sidecar")
	open, err := dial(outside, "tcp", hostIP4+":8080", 10*time.Second)
	testenv.Must(t, err)
	defer open.Close()

	testenv.Must(t, n.SetPorts("pod", append(both(8080, 80), both(8081, 81)...)))
	testenv.Must(t, exchange(open, "pod", 10*time.Second))
	answers(t, outside, hostIP4+":8081", "sidecar")
	testenv.Must(t, n.SetPorts("pod", both(8080, 81)))
	answers(t, outside, hostIP4+":8080", "sidecar")
	silent(t, outside, hostIP4+":8081")
	wantError(t, n.SetPorts("stranger", nil), "stranger", "not on the built-in network")

	testenv.Must(t, n.Del("pod"))
	if claims, _ := os.ReadDir(stateRoot + "/podns0/ports"); len(claims) > 0 {
		t.Errorf("claims are left behind: %v", claims)
	}
}

func TestReusedAddressAnswersNeighboursAtOnce(t *testing.T) {
	freshHost(t)
	n := New(subnets("10.88.0.0/29"))
	client, _ := addPod(t, n, "client")
	for _, id := range []string{"a", "b", "c", "d", "e", "f"} { // more than once round the subnet
		_, addrs := addPod(t, n, id)
		answers(t, client, addrs[0].Prefix.Addr().String()+":80", id)
		testenv.Must(t, n.Del(id))
	}
}

func TestRunningPodsSurviveNewSettings(t *testing.T) {
	freshHost(t)
	outside := outsideHost(t)
	serve(t, outside, ":90", "outside")
	old, _ := addPod(t, New(Defaults()), "old", both(8080, 80)...)
	addPod(t, New(dualStack()), "new", both(8081, 80)...)
	answers(t, outside, hostIP4+":8080", "old")
	answers(t, old, "192.0.2.2:90", "outside")
	answers(t, outside, hostIP6+":8081", "new")

	renamed := New(Settings{Bridge: "other"})
	testenv.Must(t, renamed.Del("old"))
	testenv.Must(t, renamed.Del("new"))
	nothingLeft(t)
}

func TestHostKeepsItsIPv6DefaultRouteAndLendsItsMTU(t *testing.T) {
	freshHost(t)
	outsideHost(t)
	sh(t, "ip link set uplink mtu 1400; ip -6 route add default via 2001:db8::2")
	testenv.Must(t, sysctl.Set("ipv6/conf/uplink/accept_ra", "1"))
	ns, _ := addPod(t, New(dualStack()), "pod")
	if got := sysctl.Get("ipv6/conf/uplink/accept_ra"); got != "2" {
		t.Errorf("accept_ra is %s, want 2", got)
	}
	testenv.Run(t, "sh", "-c", "nsenter --net="+ns+" ip link show eth0 | grep 'mtu 1400'")
}
