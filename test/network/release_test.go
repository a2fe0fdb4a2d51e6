//go:build e2e

package network

import (
	"fmt"
	"strings"
	"testing"

	"podns/test/cluster"
	"podns/test/testenv"
)

// outage is the file that makes the plugins of [newMoodyNode] fail DEL.
const outage = "/opt/outage"

// newMoodyNode has the network "leased", whose IPAM plugin holds an address, and
// "noted", whose plugin holds nothing. Both note the outcome of each DEL.
func newMoodyNode(t *testing.T) *cluster.Node {
	t.Helper()
	node := cluster.NewNode(t, cluster.NodeConfig{
		Plugin: builtinLogs + `allow { networks = ["*"] }`,
		Files: map[string]string{
			configDir + "leased.conflist": conflist("leased", strings.Replace(ptp("10.78.0.0/24"), "host-local", "moody-ipam", 1)),
			configDir + "noted.conflist":  conflist("noted", `{"type": "moody"}`),
			"/opt/dels":                   "",
		},
	})
	const mood = `
		if [ "$CNI_COMMAND" = DEL ] && [ -e ` + outage + ` ]; then
			echo failed >>/opt/dels
			echo '{"code": 11, "msg": "the server is away"}'
			exit 1
		fi
		[ "$CNI_COMMAND" != DEL ] || echo done >>/opt/dels
		`
	installPlugin(t, node, "moody-ipam", mood+"exec "+cluster.CNIPath+"/host-local")
	installPlugin(t, node, "moody", mood+`echo '{"cniVersion": "1.0.0", "supportedVersions": ["1.0.0"]}'`)
	return node
}

func countDELs(t *testing.T, node *cluster.Node, outcome string) int {
	t.Helper()
	return strings.Count(node.Sh(t, "cat /opt/dels"), outcome)
}

func waitDELs(t *testing.T, node *cluster.Node, outcome string, want int) {
	t.Helper()
	testenv.Eventually(t, func() error {
		if got := countDELs(t, node, outcome); got < want {
			return fmt.Errorf("%d DELs are noted as %s, want %d", got, outcome, want)
		}
		return nil
	})
}

func doctor(t *testing.T, node *cluster.Node) string {
	t.Helper()
	return node.Sh(t, cluster.PluginDir+"/podns doctor || true")
}

func TestAddressIsReleasedAfterAnOutageOfItsIPAM(t *testing.T) {
	t.Parallel()
	node := newMoodyNode(t)
	baseline := node.Inventory(t)
	alloc := serve(t, node, joining("cni/podns", "leased"))
	node.WriteFile(t, outage, "")
	alloc.Job.Stop(t)

	// A new driver tries at once, which spares the test the growing pauses.
	waitDELs(t, node, "failed", 3)
	node.StopAgent()
	node.StartAgent(t)
	waitDELs(t, node, "failed", 5)
	node.Reboot(t)
	waitDELs(t, node, "failed", 6)
	testenv.WantContains(t, doctor(t, node), alloc.ID, `network "leased"`, "the server is away")
	wantEqual(t, "the leases", leases(t, node), "/var/lib/cni/networks/leased/10.78.0.2")

	node.Sh(t, "rm "+outage)
	waitNoLeases(t, node)
	node.WaitClean(t, baseline)
	if report := doctor(t, node); strings.Contains(report, alloc.ID) {
		t.Errorf("doctor still names the pod:\n%s", report)
	}
}

func TestFailingDELNeitherHoldsUpNorIsLostToThePodsNextLife(t *testing.T) {
	t.Parallel()
	node := newMoodyNode(t)
	baseline := node.Inventory(t)
	alloc := serve(t, node, joining(own, "noted"))
	node.WriteFile(t, outage, "")
	node.StopAgent() // so that it has saved its state
	node.Reboot(t)
	wantEqual(t, "the page", alloc.WaitHTTP(t, "http", "/"), alloc.ID)
	testenv.WantContains(t, doctor(t, node), alloc.ID, `network "noted"`, "the server is away")

	node.Sh(t, "rm "+outage)
	alloc.Job.Stop(t)
	node.WaitClean(t, baseline)
	if got := countDELs(t, node, "done"); got != 2 {
		t.Errorf("two ADDs were undone by %d DELs", got)
	}
}
