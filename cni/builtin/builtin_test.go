package builtin

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"sync"
	"testing"

	"golang.org/x/sync/errgroup"

	"podns/cni"
	"podns/internal/final"
	"podns/netns"
	"podns/test/testenv"
)

func TestValidate(t *testing.T) {
	testenv.Must(t, Settings{}.Validate())
	testenv.Must(t, subnets("fd00::/64", "10.0.0.0/30").Validate())
	for want, s := range map[string]Settings{
		`bridge is "../x"`:          {Bridge: "../x"},
		"up to 15":                  {Bridge: "a-very-long-bridge"},
		"its subnet is 10.0.0.0/24": subnets("10.0.0.1/24"),
		"use /30 or larger":         subnets("10.0.0.0/31"),
		"at most one":               subnets("10.0.0.0/24", "fd00::/64", "10.1.0.0/24"),
		"unicast":                   subnets("127.0.0.0/8"),
		"1280 to 65535":             {Subnets: dualStack().Subnets, MTU: 1000},
	} {
		err := s.Validate()
		wantError(t, err, want)
		if !final.Is(err) {
			t.Errorf("%v is not final", err)
		}
	}
}

func TestBadPortsAreRefused(t *testing.T) {
	for want, ports := range map[string][]Port{
		"use tcp, udp or sctp":      {{HostPort: 1, PodPort: 1, Protocol: "icmp"}},
		"from 1 to 65535":           {{HostPort: 1}},
		"leads to both 80 and 81":   {{HostPort: 1, PodPort: 80}, {HostPort: 1, PodPort: 81, Protocol: "TCP"}},
		"no address of that family": {{HostIP: netip.MustParseAddr("2001:db8::1"), HostPort: 1, PodPort: 1}},
	} {
		_, err := bind(ports, Defaults().pool().Addresses(0))
		wantError(t, err, want)
	}
}

func TestUnusedNetworkLeavesTheHostAlone(t *testing.T) {
	freshHost(t)
	n := New(Defaults())
	testenv.Must(t, n.Publish())
	testenv.Must(t, n.Del("stranger"))
	testenv.Must(t, errors.Join(n.Diagnose()...))
	if rules := sh(t, "nft list ruleset"); rules != "" || present("/sys/class/net/podns0") {
		t.Fatalf("the bridge or rules were made:\n%s", rules)
	}
}

func TestAddIsRepeatable(t *testing.T) {
	freshHost(t)
	n := New(dualStack())
	ns, first := addPod(t, n, "pod", both(8080, 80)...)
	again, err := n.Add(Attachment{ID: "pod", NetNS: ns, Ports: both(8080, 80)})
	if err != nil || !slices.Equal(first, again) {
		t.Fatalf("second Add gave %v, %v; the first %v", again, err, first)
	}
	rebuilt := testenv.NetNS(t)
	_, err = n.Add(Attachment{ID: "pod", NetNS: rebuilt, Ports: both(8080, 80)})
	testenv.Must(t, err)
	serve(t, rebuilt, ":80", "rebuilt")
	answers(t, hostNS, "127.0.0.1:8080", "rebuilt")
	for range 2 {
		testenv.Must(t, n.Del("pod"))
		nothingLeft(t)
	}
}

func TestFailedAddLeavesNothing(t *testing.T) {
	freshHost(t)
	n, ns := New(Defaults()), testenv.NetNS(t)
	sh(t, "nsenter --net="+ns+" ip link add eth0 type bridge")
	for want, a := range map[string]Attachment{
		`already has an interface "eth0"`: {ID: "pod", NetNS: ns},
		"host's own":                      {ID: "pod", NetNS: hostNS},
		"no namespace":                    {ID: "pod", NetNS: ns + "-gone"},
		"invalid characters":              {ID: "../pod", NetNS: ns},
	} {
		_, err := n.Add(a)
		wantError(t, err, want)
		nothingLeft(t)
	}
}

func TestHostsLinksAndRoutesAreRespected(t *testing.T) {
	freshHost(t)
	outsideHost(t)
	a := Attachment{ID: "pod", NetNS: testenv.NetNS(t)}
	overlapping := New(subnets("192.0.2.128/25"))
	_, err := overlapping.Add(a)
	wantError(t, err, "192.0.2.128/25 overlaps", "192.0.2.0/24 on uplink")
	wantError(t, errors.Join(overlapping.Diagnose()...), "overlaps")
	_, err = New(Settings{Bridge: "uplink"}).Add(a)
	wantError(t, err, "not made by podns")
}

func TestSmallSubnetLeaksNoAddress(t *testing.T) {
	freshHost(t)
	n := New(subnets("10.88.0.0/29"))
	for round := range 10 {
		id, ns := fmt.Sprint("pod", round), testenv.NetNS(t)
		_, err := n.Add(Attachment{ID: id, NetNS: ns, Ports: both(8080, 80)})
		testenv.Must(t, err)
		testenv.Must(t, netns.Remove(ns))
		testenv.Must(t, n.Del(id))
	}
	nothingLeft(t)
}

func TestFullSubnetReclaimsOnlyFromTheDead(t *testing.T) {
	freshHost(t)
	n := New(subnets("10.88.0.0/30"))
	first := Attachment{ID: "first", NetNS: testenv.NetNS(t), Ports: both(8080, 80)}
	second := Attachment{ID: "second", NetNS: testenv.NetNS(t)}
	_, err := n.Add(first)
	testenv.Must(t, err)
	_, err = n.Add(second)
	wantError(t, err, "10.88.0.0/30", "is full")
	wantError(t, errors.Join(n.Diagnose()...), "is full")

	testenv.Must(t, netns.Remove(first.NetNS))
	testenv.Eventually(t, func() error {
		if links := sh(t, "ip link show master podns0"); links != "" {
			return errors.New(links)
		}
		return nil
	})
	wantError(t, errors.Join(n.Diagnose()...), "pods that are gone (first)")
	_, err = n.Add(second)
	testenv.Must(t, err)
	testenv.Must(t, n.Del("first"))
	serve(t, second.NetNS, ":80", "second")
	answers(t, hostNS, "10.88.0.2:80", "second")
	silent(t, hostNS, "127.0.0.1:8080")
}

func TestDriverAndPluginShareAddresses(t *testing.T) {
	freshHost(t)
	n := New(Settings{Bridge: "shared", Subnets: dualStack().Subnets})
	testenv.Must(t, n.Publish())
	var (
		group errgroup.Group
		seen  sync.Map
	)
	for i := range 20 {
		id, ns := fmt.Sprint("pod", i), testenv.NetNS(t)
		group.Go(func() (err error) {
			if i%2 == 0 {
				_, err = n.Add(Attachment{ID: id, NetNS: ns})
			} else {
				_, err = plugin("ADD", id, ns, "")
			}
			if err != nil {
				return err
			}
			links, err := cni.Interfaces(ns)
			if err != nil {
				return err
			}
			addr := links[0].Addrs[0]
			if _, twice := seen.LoadOrStore(addr, id); twice || addr.Masked() != n.settings.Subnets[0] {
				return fmt.Errorf("%s got %s", id, addr)
			}
			return nil
		})
	}
	testenv.Must(t, group.Wait())
}

func TestDamagedRecordsDoNotStopRelease(t *testing.T) {
	freshHost(t)
	n := New(Defaults())
	addPod(t, n, "damaged", both(8080, 80)...)
	addPod(t, n, "whole", both(8081, 80)...)
	sh(t, "cd "+stateRoot+"/podns0; truncate -s 20 leases/damaged; truncate -s 0 bridge.json")
	testenv.Must(t, n.Del("damaged"))
	answers(t, hostNS, "127.0.0.1:8081", "whole")
	testenv.Must(t, n.Del("whole"))
	nothingLeft(t)
}

// The files in testdata/v1 are a promise to every later release: never edit them.
func TestFirstFormatIsRead(t *testing.T) {
	freshHost(t)
	testenv.Must(t, os.CopyFS(stateRoot, os.DirFS("testdata/v1")))
	testenv.Must(t, os.MkdirAll(stateRoot+"/pods0/addrs", 0o700))
	testenv.Must(t, os.Symlink("../leases/web", stateRoot+"/pods0/addrs/10.88.0.2"))

	ns := testenv.NetNS(t)
	mustPlugin(t, "ADD", "next", ns, "")
	serve(t, ns, ":80", "next")
	answers(t, hostNS, "10.88.0.3:80", "next")
	sh(t, "nft list map inet podns_pods0 ports4 | grep 'tcp . 8080 : 10.88.0.2 . 80'")
	sh(t, "nft list map inet podns_pods0 ports6 | grep 'tcp . 8080 : fd00:88::2 . 80'")
	mustPlugin(t, "DEL", "web", "", "")
	mustPlugin(t, "DEL", "next", ns, "")
	nothingLeft(t)

	testenv.Must(t, os.WriteFile(stateRoot+"/pods0/leases/future", []byte(`{"version": 2, "addrs": 1}`), 0o600))
	wantError(t, New(Defaults()).Del("future"), "newer podns")
}
