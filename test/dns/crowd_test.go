//go:build e2e

package dns

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"podns/test/cluster"
	"podns/test/testenv"
)

// An agent accepts 100 connections from one address, so one for each pod would lock
// the operator out. The test is not parallel, since it would starve the others.
func TestCrowdOfPodsLeavesTheNomadCommandUsable(t *testing.T) {
	const pods, maxConnections = 120, 5
	node := cluster.NewNode(t, cluster.NodeConfig{Plugin: builtinLogs, NoCNI: true})
	run(t, node, "default", web("popular"))

	group := client(nil)
	group.Tasks[0].Script = `
		mkfifo /alloc/gun; echo ready; read line </alloc/gun
		echo found $(getent ahostsv4 $(yes popular | head -n 20) | grep -c ^` + node.Addr + `.*STREAM)
		exec sleep 1000`
	job := node.Parse(t, group.Job())
	job.TaskGroups[0].Count = new(pods)
	allocs := node.Cluster.Submit(t, job).Allocs(t, pods)
	waitAll(t, allocs, "ready\n")

	check := func() {
		t.Helper()
		testenv.WantContains(t, node.Sh(t, "nomad service info popular"), node.Addr)
		sockets := node.Sh(t, "ss -Htnp state established dport 4646")
		if n := strings.Count(sockets, `"podns"`); n < 1 || n > maxConnections {
			t.Errorf("podns has %d connections to the agent, want 1 to %d:\n%s", n, maxConnections, sockets)
		}
	}
	for _, alloc := range allocs {
		testenv.Must(t, os.WriteFile(alloc.Path("alloc/gun"), []byte("\n"), 0))
	}
	allocs[0].WaitLog(t, "main", "found")
	check()
	waitAll(t, allocs, "found 20\n")
	check()
}

// waitAll waits until every pod has printed text. They start in no order, and on a
// busy machine take minutes, so it gives up only once none of the rest does.
func waitAll(t *testing.T, allocs []*cluster.Alloc, text string) {
	t.Helper()
	for waiting := slices.Clone(allocs); len(waiting) > 0; {
		before := len(waiting)
		testenv.Eventually(t, func() error {
			waiting = slices.DeleteFunc(waiting, func(a *cluster.Alloc) bool { return strings.Contains(a.Stdout("main"), text) })
			if len(waiting) == before {
				return fmt.Errorf("%d pods have not printed %q; %s has %q", before, text, waiting[0].ID, waiting[0].Stdout("main"))
			}
			return nil
		})
	}
}
