//go:build e2e

package faults

import (
	"fmt"
	"maps"
	"slices"
	"testing"

	"github.com/hashicorp/nomad/api"

	"podns/test/cluster"
)

func TestPodsComeBackAfterAReboot(t *testing.T) {
	withBothConfigs(t, func(t *testing.T, config cluster.NodeConfig) {
		n := newNode(t, config)
		allocs := []*cluster.Alloc{n.serve(t, webPod("cni/podns")), n.serve(t, webPod("host"))}
		// Before 1.9.4, Nomad keeps its bridge's leases on disk and trips over them.
		if n.NomadAtLeast(t, 1, 9, 4) {
			allocs = append(allocs, n.serve(t, webPod("bridge")))
		}
		stopped := n.serve(t, webPod("host"))

		n.StopAgent()
		n.Cluster.Nomad(t, "job", "stop", "-detach", stopped.Job.ID)
		n.RebootWithoutAgent(t)
		n.skipPids(t, 10000)
		n.StartAgent(t)
		for _, alloc := range allocs {
			wantBack(t, alloc, api.TaskDriverMessage, "Starting afresh: the node has rebooted")
		}
		n.stop(t, append(allocs, stopped)...)
	})
}

// skipPids has the node's next processes numbered from first. An old Nomad kills
// whatever has the pid that it saved for a plugin or a logmon, be it the new driver.
func (n *node) skipPids(t *testing.T, first int) {
	t.Helper()
	n.Sh(t, fmt.Sprintf("echo %d >/proc/sys/kernel/ns_last_pid", first))
}

// strangerScript starts a process with the pid in $0, which works while nothing else
// forks, and then goes on numbering where it was.
const strangerScript = `
last=$(cat /proc/sys/kernel/ns_last_pid)
for try in $(seq 100); do
	echo $(($0 - 1)) >/proc/sys/kernel/ns_last_pid
	sleep 5000 >/dev/null 2>&1 &
	[ $! != $0 ] || exec echo $last >/proc/sys/kernel/ns_last_pid
	kill $!
done
exit 1`

func TestStrangersWithThePodsPidsAreLeftAlone(t *testing.T) {
	t.Parallel()
	n := newNode(t, cluster.NodeConfig{})
	alloc := n.serve(t, webPod("host"))
	for round, tc := range []struct {
		vacate      func(pids []int)
		kind, cause string
	}{
		{func(pids []int) {
			n.Sh(t, fmt.Sprintf("kill -KILL %d; for pid in %s; do while [ -e /proc/$pid ]; do sleep 0.01; done; done", n.shim(t, alloc), words(pids)))
		}, api.TaskTerminated, "shim died"},
		{func([]int) {
			// As on a node whose /run is no tmpfs: only the boot id tells.
			n.Sh(t, "cd /run; tar cf /opt/run.tar podns/pods/*/pod.json podns/pods/*/tasks")
			n.RebootWithoutAgent(t)
			n.Sh(t, "tar xf /opt/run.tar -C /run")
		}, api.TaskDriverMessage, "the node has rebooted"},
	} {
		pids := slices.Sorted(maps.Keys(n.podProcesses(t)))
		n.StopAgent()
		tc.vacate(pids)
		n.skipPids(t, 10000*(round+1))
		for _, pid := range pids {
			if out, err := n.Command("sh", "-c", strangerScript, fmt.Sprint(pid)).CombinedOutput(); err != nil {
				t.Fatalf("take pid %d: %v\n%s", pid, err, out)
			}
		}
		n.StartAgent(t)
		wantBack(t, alloc, tc.kind, tc.cause)
		for _, pid := range pids {
			if command := n.Processes(t)[pid]; command != "sleep 5000" {
				t.Fatalf("after %q, the stranger with pid %d is %q", tc.cause, pid, command)
			}
			n.kill(t, pid)
		}
	}
	n.stop(t, alloc)
}

func words(pids []int) string {
	text := fmt.Sprint(pids)
	return text[1 : len(text)-1]
}

func TestUnreadableBootIDIsNoReboot(t *testing.T) {
	t.Parallel()
	n := newNode(t, cluster.NodeConfig{})
	alloc := n.serve(t, webPod("host"))
	check := n.untouched(t, alloc)
	n.Sh(t, ": >/run/boot_id") // which the node has in place of the kernel's
	n.killDriver(t)
	check(t)
	n.stop(t, alloc)
}
