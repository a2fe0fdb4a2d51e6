//go:build e2e

package network

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/hashicorp/nomad/api"

	"podns/test/cluster"
	"podns/test/testenv"
)

// kernelShapes reports whether there is the queueing discipline that "bandwidth" needs.
var kernelShapes = sync.OnceValue(func() bool {
	return exec.Command("unshare", "--net", "tc", "qdisc", "add", "dev", "lo", "root", "tbf", "rate", "1mbit", "burst", "10k", "latency", "1s").Run() == nil
})

func TestChainActsOnUneditedJobs(t *testing.T) {
	inEachMode(t, func(t *testing.T, mode string) {
		node := chained.node(t)
		group := web(mode)
		group.Tasks[0].Script = "sysctl net.core.somaxconn; " + group.Tasks[0].Script
		alloc := serve(t, node, group)
		testenv.WantContains(t, alloc.WaitLog(t, "web", "somaxconn"), "= 1024\n")

		if !kernelShapes() {
			t.Skip("tuning works; this kernel has no tbf queueing discipline, so bandwidth was left out")
		}
		peer := alloc.Sh(t, "web", "cat /sys/class/net/eth0/iflink")
		veth := node.Sh(t, "ip -oneline link | awk -F '[:@ ]+' '$1 == "+peer+" { print $2 }'")
		testenv.WantContains(t, node.Sh(t, "tc qdisc show dev "+veth), "tbf", "rate 100Mbit")
	})
}

func TestFailedOrHungPluginLeavesNothing(t *testing.T) {
	t.Parallel()
	node := cluster.NewNode(t, cluster.NodeConfig{Plugin: builtinLogs + `
		cni {
			chain   = ["site"]
			timeout = "10s"
		}
		allow { networks = ["*"] }`})
	installPlugin(t, node, "fail", `[ $CNI_COMMAND != ADD ] || { echo "out of luck" >&2; exit 1; }`)
	installPlugin(t, node, "hang", `[ $CNI_COMMAND != ADD ] || sleep 1000`)
	baseline := node.Inventory(t)

	// Between them these hold an address, a link of the host, and a file.
	holders := func(n int) []string {
		return []string{ptp(fmt.Sprintf("10.77.%d.0/24", n)), `{"type": "tuning", "mtu": 1400}`}
	}
	waitUndone := func(allocs ...*cluster.Alloc) {
		t.Helper()
		for _, alloc := range allocs {
			waitNamespaceGone(t, alloc)
		}
		node.WaitClean(t, baseline)
		waitNoLeases(t, node)
		wantEqual(t, "tuning's backups", node.Sh(t, "ls /run/cni/tuning 2>/dev/null || true"), "")
	}

	chain := []string{`{"type": "tuning", "mtu": 1400}`, `{"type": "tuning", "sysctl": {"net.core.somaxconn": "99"}}`}
	for position := range len(chain) + 1 {
		node.WriteFile(t, configDir+"site.conflist", conflist("site", slices.Insert(slices.Clone(chain), position, `{"type": "fail"}`)...))
		alloc := node.Run(t, web("bridge").Job())
		alloc.WaitEvent(t, "web", api.TaskDriverFailure, `network "site"`, `plugin "fail"`, "out of luck")
		waitUndone(alloc)
	}

	// Here the chain succeeds, and must be undone along with the extra network.
	node.WriteFile(t, configDir+"site.conflist", conflist("site", chain...))
	cases := []struct {
		plugin   string
		position int
		cause    string
	}{{"hang", 2, "killed after 10s"}, {"fail", 0, "out of luck"}, {"fail", 1, "out of luck"}, {"fail", 2, "out of luck"}}
	var allocs []*cluster.Alloc
	for i, c := range cases {
		name := fmt.Sprint("extra", i)
		node.WriteFile(t, configDir+name+".conflist", conflist(name, slices.Insert(holders(i), c.position, fmt.Sprintf(`{"type": %q}`, c.plugin))...))
		allocs = append(allocs, node.Run(t, joining(own, name).Job()))
	}
	for i, c := range cases {
		allocs[i].WaitEvent(t, "web", api.TaskDriverFailure, fmt.Sprintf(`network "extra%d"`, i), fmt.Sprintf("plugin %q", c.plugin), c.cause)
	}
	waitUndone(allocs...)

	// A chain that worked is undone only after Nomad has deleted eth0.
	alloc := serve(t, node, web("bridge"))
	alloc.Job.Stop(t)
	waitNamespaceGone(t, alloc)
	node.WaitClean(t, baseline)
}

// waitNamespaceGone waits until an allocation is over and Nomad has removed the
// namespace that it made.
func waitNamespaceGone(t *testing.T, alloc *cluster.Alloc) {
	t.Helper()
	alloc.WaitDone(t)
	testenv.Eventually(t, func() error {
		alloc.Node.FinishUnmounts(t)
		if _, err := os.Lstat(alloc.Node.Path("/run/netns/" + alloc.ID)); !errors.Is(err, fs.ErrNotExist) {
			return fmt.Errorf("the namespace of %s is still there", alloc.ID)
		}
		return nil
	})
}

func TestJobNameSetsNoCNIArgument(t *testing.T) {
	t.Parallel()
	node := plain.node(t)
	// host-local would honour IP=, and 10.0.0.9 is in its range.
	installPlugin(t, node, "note-args", `echo "$CNI_ARGS" >/run/args-$CNI_CONTAINERID; echo '{"cniVersion": "1.0.0"}'`)
	node.WriteFile(t, configDir+"args.conflist", conflist("test-args", ptp("10.0.0.0/24"), `{"type": "note-args"}`))

	job := node.Parse(t, joining(own, "test-args").Job())
	job.ID, job.Name = new("a;IP=10.0.0.9"), new("a;IP=10.0.0.9")
	alloc := node.Cluster.Submit(t, job).Allocs(t, 1)[0].WaitRunning(t)
	wantEqual(t, "the address", alloc.Sh(t, "web", "echo $PODNS_IP_net1"), "10.0.0.2")
	args := strings.Split(node.Sh(t, "cat /run/args-"+alloc.ID), ";")
	if !slices.Contains(args, "NOMAD_JOB_ID=a_IP_10.0.0.9") || slices.Contains(args, "IP=10.0.0.9") {
		t.Errorf("CNI_ARGS are %q", args)
	}
}

func TestFailedDELIsRetriedWithTheConfigOfADD(t *testing.T) {
	t.Parallel()
	node := plain.node(t)
	installPlugin(t, node, "flaky", `
		echo $CNI_COMMAND $(grep -o 'edition-[0-9]') >>/run/flaky
		echo '{"cniVersion": "1.0.0"}'
		[ $(wc -l </run/flaky) != 2 ]`)
	write := func(edition string) {
		node.WriteFile(t, configDir+"flaky.conflist", conflist("test-flaky", `{"type": "flaky", "note": "`+edition+`"}`))
	}
	write("edition-1")
	alloc := serve(t, node, joining("cni/podns", "test-flaky"))
	write("edition-2")
	alloc.Job.Stop(t)
	testenv.Eventually(t, func() error {
		if calls := node.Sh(t, "cat /run/flaky"); calls != "ADD edition-1\nDEL edition-1\nDEL edition-1" {
			return fmt.Errorf("the plugin's calls were:\n%s", calls)
		}
		return nil
	})
}
