//go:build e2e

package network

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/hashicorp/nomad/api"

	"podns/test/cluster"
	"podns/test/testenv"
)

func wantInSubnet(t *testing.T, addr, subnet string) {
	t.Helper()
	if parsed, err := netip.ParseAddr(addr); err != nil || !netip.MustParsePrefix(subnet).Contains(parsed) {
		t.Errorf("%q is not an address in %s", addr, subnet)
	}
}

func TestPodIsReachedOnTheBridgeAndOnEachHostsLAN(t *testing.T) {
	t.Parallel()
	for _, site := range []site{plain, chained, creating} {
		alloc := site.node(t).Run(t, cluster.Example(t, "second-interface.nomad.hcl"))
		page := alloc.WaitHTTP(t, "http", "/")
		lan := strings.TrimSpace(page)
		wantInSubnet(t, lan, site.lan)
		waitPage(t, lan, page)

		eth0 := alloc.WaitRunning(t).Info(t).NetworkStatus.Address
		alloc.WaitEvent(t, "web", api.TaskDriverMessage, "eth0 "+eth0+"/20", "lan0 "+lan+"/24")
		wantEqual(t, "PODNS_IP_eth0", alloc.Sh(t, "web", "echo $PODNS_IP_eth0"), eth0)
		if site != plain {
			wantEqual(t, "the chain's sysctl", alloc.Sh(t, "web", "sysctl -n net.core.somaxconn"), "1024")
		}
	}
}

func TestEth0KeepsTheDefaultRoute(t *testing.T) {
	t.Parallel()
	node := plain.node(t)
	node.WriteFile(t, configDir+"greedy.conflist", conflist("test-greedy", `{"type": "ptp", "ipam": {
		"type": "host-local",
		"ranges": [[{"subnet": "10.71.0.0/24"}], [{"subnet": "fd71::/64"}]],
		"routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}]}}`))
	alloc := serve(t, node, joining("cni/podns", "test-greedy"))
	wantInSubnet(t, alloc.Sh(t, "web", "echo $PODNS_IP_net1"), "10.71.0.0/24")
	wantInSubnet(t, alloc.Sh(t, "web", "echo $PODNS_IP6_net1"), "fd71::/64")
	for _, outside := range []string{cluster.Outside, cluster.Outside6} {
		testenv.WantContains(t, alloc.Sh(t, "web", "ip route get "+outside), "dev eth0")
	}
}

func TestNetworkNeedsAGrantAndAPodOfItsOwn(t *testing.T) {
	t.Parallel()
	node := plain.node(t)
	node.WriteFile(t, configDir+"storage.conflist", conflist("storage", ptp("10.72.0.0/24")))
	node.Run(t, joining(own, "lan, storage").Job()).WaitEvent(t, "web", api.TaskDriverFailure, "allow {", `networks = ["storage"]`)

	onHost := joining(own, "lan")
	onHost.Tasks[0].Config = ""
	node.Run(t, onHost.Job()).WaitEvent(t, "web", api.TaskDriverFailure, "podns_networks", `network_mode = "pod"`)
}

func TestEditedFileAppliesToTheNextPod(t *testing.T) {
	t.Parallel()
	node := plain.node(t)
	for _, subnet := range []string{"10.73.1.0/24", "10.73.2.0/24"} {
		// As an editor on Windows saves it, and under a name with capitals.
		node.WriteFile(t, configDir+"edited.json", "\ufeff"+conflist("Test-Edited", "\r\n"+ptp(subnet)+"\r\n"))
		alloc := serve(t, node, joining(own, "Test-Edited"))
		wantInSubnet(t, alloc.Sh(t, "web", "echo $PODNS_IP_net1"), subnet)
	}
}

func TestBadFileHarmsOnlyItsPods(t *testing.T) {
	t.Parallel()
	node := chained.node(t)
	for name, c := range map[string]struct {
		plugin string
		want   []string
	}{
		"test-syntax":   {"\n\n" + `{"type": "ptp",}`, []string{"test-syntax.conflist", "line 3"}},
		"test-variable": {"\n" + ptp("${nowhere}"), []string{"test-variable.conflist", "line 2", `"nowhere"`, "cni.vars"}},
		"test-plugin":   {`{"type": "absent"}`, []string{`plugin "absent"`, cluster.CNIPath}},
	} {
		node.WriteFile(t, configDir+name+".conflist", conflist(name, c.plugin))
		node.Run(t, joining(own, name).Job()).WaitEvent(t, "web", api.TaskDriverFailure, append(c.want, fmt.Sprintf("network %q", name))...)
	}
	serve(t, node, joining(own, "lan"))
}

func TestServiceAdvertisesThePodsAddress(t *testing.T) {
	inEachMode(t, func(t *testing.T, mode string) {
		node := plain.node(t)
		name := "direct-" + strings.ReplaceAll(mode, "/", "-")
		group := web(mode)
		group.Tasks[0].HCL = fmt.Sprintf(`service {
			name         = %q
			provider     = "nomad"
			port         = "http"
			address_mode = "driver"
		}`, name)
		alloc := serve(t, node, group)

		var advertised string
		testenv.Eventually(t, func() error {
			instances, _, err := node.Cluster.API.Services().Get(name, nil)
			testenv.Must(t, err)
			for _, instance := range instances {
				if instance.AllocID == alloc.ID {
					advertised = fmt.Sprintf("%s:%d", instance.Address, instance.Port)
					return nil
				}
			}
			return fmt.Errorf("service %s is not registered", name)
		})
		wantEqual(t, "the service", advertised, alloc.Sh(t, "web", "echo $PODNS_IP_eth0:80"))
		wantEqual(t, "its page", node.Sh(t, fetch(advertised)), alloc.ID)
	})
}
