package builtin

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/vishvananda/netlink"

	"podns/cni/builtin/lease"
	"podns/cni/builtin/rules"
	"podns/netns"
	"podns/test/testenv"
)

func listenUDP(t *testing.T, ns string, port uint16) (conn *net.UDPConn) {
	t.Helper()
	testenv.Must(t, netns.Do(ns, func() (err error) {
		conn, err = net.ListenUDP("udp", &net.UDPAddr{Port: int(port)})
		return err
	}))
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

// send wants a datagram to an address to arrive at a socket, and returns its source.
func send(t *testing.T, from *net.UDPConn, addr netip.AddrPort, to *net.UDPConn) (source netip.AddrPort) {
	t.Helper()
	testenv.Eventually(t, func() error {
		_, err := from.WriteToUDPAddrPort([]byte("?"), addr)
		testenv.Must(t, err)
		testenv.Must(t, to.SetReadDeadline(time.Now().Add(time.Second)))
		_, source, err = to.ReadFromUDPAddrPort(make([]byte, 1))
		return err
	})
	return source
}

// traces lists the host's flows and neighbour entries that name any of addrs.
func traces(t *testing.T, addrs []Address) (found []string) {
	t.Helper()
	isOurs := func(ip net.IP) bool {
		return slices.ContainsFunc(addrs, func(a Address) bool { return ip.Equal(a.Prefix.Addr().AsSlice()) })
	}
	flows, err := netlink.ConntrackTableList(netlink.ConntrackTable, netlink.FAMILY_ALL)
	testenv.Must(t, err)
	for _, f := range flows {
		if slices.ContainsFunc([]net.IP{f.Forward.SrcIP, f.Forward.DstIP, f.Reverse.SrcIP, f.Reverse.DstIP}, isOurs) {
			found = append(found, f.String())
		}
	}
	neighbours, err := netlink.NeighList(0, netlink.FAMILY_ALL)
	testenv.Must(t, err)
	for _, n := range neighbours {
		if isOurs(n.IP) {
			found = append(found, "neighbour "+n.String())
		}
	}
	return found
}

// connect leaves a flow in conntrack. A TCP connection is closed first, since a late
// acknowledgement or a keepalive would make a new flow after any sweep.
func connect(t *testing.T, ns, protocol, addr string) {
	t.Helper()
	conn, err := dial(ns, protocol, addr, 10*time.Second)
	testenv.Must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	testenv.Must(t, exchange(conn, "", 10*time.Second))
	if protocol == "tcp" {
		_, err := io.Copy(io.Discard, conn) // until the server closes
		testenv.Must(t, errors.Join(err, conn.Close()))
	}
}

func TestNewPodHearsThePeerThatAnsweredThePortsLastOwner(t *testing.T) {
	for _, c := range []struct {
		name     string
		port     uint16
		onHost   bool
		released bool
	}{
		{name: "released pod", port: 7946, released: true},
		{name: "released pod, ephemeral port", port: 51820, released: true},
		{name: "dead pod", port: 7947},
		{name: "dead pod, ephemeral port", port: 51821},
		{name: "process of the host", port: 7948, onHost: true},
		{name: "process of the host, ephemeral port", port: 51822, onHost: true},
	} {
		t.Run(c.name, func(t *testing.T) {
			freshHost(t)
			peer := listenUDP(t, outsideHost(t), 9000)
			n := New(dualStack())
			addPod(t, n, "bystander")
			ns := hostNS
			if !c.onHost {
				ns, _ = addPod(t, n, "old", both(c.port, c.port)...)
			}
			old := listenUDP(t, ns, c.port)
			var published []netip.AddrPort
			for _, addr := range []string{"192.0.2.2:9000", "[2001:db8::2]:9000"} {
				source := send(t, old, netip.MustParseAddrPort(addr), peer)
				if source.Port() != c.port {
					t.Fatalf("the peer heard %s, not port %d", source, c.port)
				}
				send(t, peer, source, old)
				published = append(published, source)
			}
			testenv.Must(t, old.Close())
			if c.released {
				testenv.Must(t, n.Del("old"))
			}

			ns, _ = addPod(t, n, "new", both(c.port, c.port)...)
			next := listenUDP(t, ns, c.port)
			for _, addr := range published {
				send(t, peer, addr, next)
			}
		})
	}
}

func TestReleasedAddressLeavesNoTrace(t *testing.T) {
	for name, del := range map[string]func(*testing.T){
		"driver": func(t *testing.T) { testenv.Must(t, New(dualStack()).Del("web")) },
		"busy node": func(t *testing.T) {
			crowd := listenUDP(t, hostNS, 0)
			for port := range uint16(rules.FewFlows) {
				_, err := crowd.WriteToUDPAddrPort(nil, netip.AddrPortFrom(netip.MustParseAddr("127.0.0.1"), 10000+port))
				testenv.Must(t, err)
			}
			testenv.Must(t, New(dualStack()).Del("web"))
		},
		"without ports": func(t *testing.T) {
			n := &Network{settings: dualStack(), name: "podns"}
			testenv.Must(t, errors.Join(n.SetPorts("web", nil), n.Del("web")))
		},
		"plugin": func(t *testing.T) { mustPlugin(t, "DEL", "web", "", "") },
		"damaged lease": func(t *testing.T) {
			sh(t, "echo >"+stateRoot+"/podns0/leases/web")
			mustPlugin(t, "DEL", "web", "", "")
		},
	} {
		t.Run(name, func(t *testing.T) {
			freshHost(t)
			outside := outsideHost(t)
			serve(t, outside, ":90", "outside")
			n := New(dualStack())
			n.name = "podns"
			web, addrs := addPod(t, n, "web", both(8080, 80)...)
			other, othersAddrs := addPod(t, n, "other", both(8081, 80)...)
			for _, protocol := range []string{"tcp", "udp"} {
				for i, peer := range []string{"192.0.2.2:90", "[2001:db8::2]:90"} {
					connect(t, web, protocol, peer)
					connect(t, other, protocol, peer)
					connect(t, outside, protocol, []string{hostIP4, hostIP6}[i]+":8080")
					connect(t, hostNS, protocol, netip.AddrPortFrom(addrs[i].Prefix.Addr(), 80).String())
				}
			}
			sh(t, "nsenter --net="+web+" sh -ec 'busybox ping -c 1 192.0.2.2; busybox ping -c 1 2001:db8::2'")
			others := len(traces(t, othersAddrs))

			del(t)
			testenv.Eventually(t, func() error {
				if left := traces(t, addrs); len(left) > 0 {
					return fmt.Errorf("left behind:\n%s", strings.Join(left, "\n"))
				}
				return nil
			})
			if now := traces(t, othersAddrs); len(now) != others {
				t.Errorf("another pod had %d entries, and has:\n%s", others, strings.Join(now, "\n"))
			}
		})
	}
}

func TestReleasedPortLosesItsFlowsAndNoOthers(t *testing.T) {
	freshHost(t)
	outside := outsideHost(t)
	n := New(dualStack())
	_, addrs := addPod(t, n, "web", append(both(8080, 80), both(8081, 80)...)...)
	for _, protocol := range []string{"tcp", "udp"} {
		for _, host := range []string{hostIP4, hostIP6} {
			connect(t, outside, protocol, host+":8080")
			connect(t, outside, protocol, host+":8081")
		}
	}
	testenv.Must(t, n.SetPorts("web", both(8081, 80)))
	if left := strings.Join(traces(t, addrs), "\n"); strings.Count(left, "dport=8080 ") != 0 || strings.Count(left, "dport=8081 ") != 4 {
		t.Errorf("want the four flows to port 8081 alone, got:\n%s", left)
	}
}

func TestAddressIsCleanForItsNextOwnerAfterALostSweep(t *testing.T) {
	freshHost(t)
	serve(t, outsideHost(t), ":90", "outside")
	n := New(subnets("10.88.0.0/30"))
	old, _ := addPod(t, n, "old")
	connect(t, old, "udp", "192.0.2.2:90")
	testenv.Must(t, eachLease("old", func(b *bridge, l *lease.Lease) error {
		defer func() { b.sweep = sweep{} }()
		return b.release(l)
	}))

	_, addrs := addPod(t, n, "new")
	if left := strings.Join(traces(t, addrs), "\n"); strings.Contains(left, "dport=90 ") {
		t.Errorf("the new pod inherits:\n%s", left)
	}
}
