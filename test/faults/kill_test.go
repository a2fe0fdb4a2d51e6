//go:build e2e

package faults

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/hashicorp/nomad/api"

	"podns/test/cluster"
	"podns/test/testenv"
)

func TestKilledDriverOrAgentLeavesTasksUntouched(t *testing.T) {
	withBothConfigs(t, func(t *testing.T, config cluster.NodeConfig) {
		n := newNode(t, config)
		allocs := []*cluster.Alloc{n.serve(t, webPod("bridge")), n.serve(t, webPod("host"))}
		check := n.untouched(t, allocs...)

		n.killDriver(t)
		check(t)

		n.saveState(t)
		driver := n.PID(t, driverCommand)
		n.KillAgent()
		n.waitDead(t, driver) // or the next agent would get the old binary and config
		n.StartAgent(t)
		check(t)
		n.stop(t, allocs...)
	})
}

// unit puts the agent and the driver in a cgroup of their own, as a service manager
// would, and returns a script that lists its processes.
func (n *node) unit(t *testing.T) (list string) {
	t.Helper()
	const hierarchies = `$(dirname $(ls /sys/fs/cgroup/cgroup.procs 2>/dev/null || ls /sys/fs/cgroup/*/cgroup.procs) | grep -v cpuset)`
	n.Sh(t, fmt.Sprintf(`for root in %s; do
		mkdir -p $root/unit
		for pid in %d %d; do echo $pid >$root/unit/cgroup.procs; done
	done`, hierarchies, n.PID(t, "nomad agent"), n.PID(t, driverCommand)))
	n.baseline = n.Inventory(t)
	return fmt.Sprintf("for root in %s; do cat $root/unit/cgroup.procs; done | sort -u", hierarchies)
}

func TestKilledCgroupOfTheAgentLeavesTasksUntouched(t *testing.T) {
	t.Parallel()
	n := newNode(t, cluster.NodeConfig{})
	members := n.unit(t)
	alloc := n.serve(t, webPod("host"))
	check := n.untouched(t, alloc)

	pids := strings.Fields(n.Sh(t, members))
	if len(pids) < 4 {
		t.Fatalf("the cgroup holds %v, want at least the agent, the driver and two logmons", pids)
	}
	n.Sh(t, "kill -KILL "+strings.Join(pids, " ")+" || true")
	n.KillAgent() // waits for it
	n.StartAgent(t)
	check(t)
	n.stop(t, alloc)
}

func TestKilledShimOrPauseRestartsThePodInItsNamespaces(t *testing.T) {
	withBothConfigs(t, func(t *testing.T, config cluster.NodeConfig) {
		n := newNode(t, config)
		alloc := n.serve(t, webPod("cni/podns"))
		const identity = "hostname -i; cat /dev/shm/note; readlink /proc/self/ns/net /proc/self/ns/ipc"
		waitManaged(t, alloc)
		before := alloc.Sh(t, "side", "echo kept >/dev/shm/note; "+identity)

		n.signal(t, "KILL", n.PID(t, pauseCommand))
		wantBack(t, alloc, api.TaskTerminated, "pause process died")
		n.kill(t, n.shim(t, alloc))
		wantBack(t, alloc, api.TaskTerminated, "shim died")

		if after := alloc.Sh(t, "web", identity); after != before {
			t.Errorf("the pod went from\n%s\nto\n%s", before, after)
		}
		n.stop(t, alloc)
	})
}

func TestShimKilledWhileTheDriverIsAwayLeavesNoOrphan(t *testing.T) {
	t.Parallel()
	n := newNode(t, cluster.NodeConfig{})
	group := webPod("host")
	group.Meta = nil // with no pause to take them along, the tasks outlive their shim
	alloc := n.serve(t, group)
	orphan := n.PID(t, sideCommand)

	n.StopAgent()
	n.kill(t, n.shim(t, alloc))
	n.StartAgent(t)
	for _, task := range []string{"web", "side"} {
		alloc.WaitEvent(t, task, api.TaskTerminated, "shim died")
		alloc.WaitRestarted(t, task, 1)
	}
	alloc.WaitHTTP(t, "http", "/")
	if n.PID(t, sideCommand) == orphan {
		t.Error("the first instance still runs")
	}
	n.stop(t, alloc)
}

func TestKilledLogmonLosesNeitherTheTaskNorItsLog(t *testing.T) {
	t.Parallel()
	n := newNode(t, cluster.NodeConfig{})
	group := webPod("cni/podns")
	group.Tasks = group.Tasks[:1]
	alloc := n.serve(t, group)
	check := n.untouched(t, alloc)

	for pid, command := range n.Processes(t) {
		if strings.HasSuffix(command, " logmon") {
			n.kill(t, pid)
		}
	}
	logged := strings.Count(alloc.Stderr("web"), "response:200")
	testenv.Eventually(t, func() error {
		alloc.WaitHTTP(t, "http", "/")
		if now := strings.Count(alloc.Stderr("web"), "response:200"); now < logged+3 {
			return fmt.Errorf("%d requests were logged since", now-logged)
		}
		return nil
	})
	alloc.WaitEvent(t, "web", api.TaskDriverMessage, "logmon is not reading")
	check(t)
	n.stop(t, alloc)
}

func TestExitWhileTheDriverIsAwayIsReportedTruly(t *testing.T) {
	t.Parallel()
	n := newNode(t, cluster.NodeConfig{})
	const script = "until [ -e /local/exit ]; do sleep 0.05; done; exit 7"
	for _, away := range []struct{ leave, comeBack func() }{
		{n.StopAgent, func() { n.StartAgent(t) }},
		{func() { n.signal(t, "STOP", n.PID(t, driverCommand)) }, func() { n.killDriver(t) }},
	} {
		alloc := n.Run(t, cluster.Group{Mode: "cni/podns", Tasks: []cluster.Task{{Name: "main", Script: script}}}.Job()).WaitRunning(t)
		waitManaged(t, alloc)
		pid := n.PID(t, "/bin/sh -c until")
		away.leave()
		testenv.Must(t, os.WriteFile(alloc.Path("main/local/exit"), nil, 0o644))
		n.waitDead(t, pid)
		away.comeBack()

		if event := alloc.WaitEvent(t, "main", api.TaskTerminated); event.ExitCode != 7 || event.Message != "" {
			t.Errorf("got %q, want exit code 7", event.DisplayMessage)
		}
		n.stop(t, alloc)
	}
}

func TestStopEndsAFrozenTask(t *testing.T) {
	t.Parallel()
	n := newNode(t, cluster.NodeConfig{})
	group := webPod("cni/podns")
	// On cgroup v2, any signal that is fatal ends a frozen process.
	group.Tasks[0].Script = "trap 'exit 0' INT; " + strings.Replace(group.Tasks[0].Script, "exec ", "", 1) + " & wait"
	alloc := n.serve(t, group)
	n.Sh(t, `cd /sys/fs/cgroup
		if [ -e cgroup.controllers ]; then
			cd $(find . -name '`+alloc.ID+`.web.scope')
			echo 1 >cgroup.freeze
			until grep -q 'frozen 1' cgroup.events; do sleep 0.01; done
		else
			cd $(find freezer/ -name '`+alloc.ID+`.web')
			until grep -q FROZEN freezer.state; do echo FROZEN >freezer.state; done
		fi`)
	n.stop(t, alloc)
	if event := alloc.WaitEvent(t, "web", api.TaskTerminated); event.Signal != 9 {
		t.Errorf("got %q, want SIGKILL", event.DisplayMessage)
	}
}

func TestStopEndsAPodWhoseShimIsStopped(t *testing.T) {
	t.Parallel()
	n := newNode(t, cluster.NodeConfig{})
	alloc := n.serve(t, webPod("cni/podns"))
	n.signal(t, "STOP", n.shim(t, alloc))
	n.killDriver(t) // the next one must not hang on that shim

	other := n.serve(t, webPod("cni/podns"))
	alloc.WaitHTTP(t, "http", "/")
	n.stop(t, alloc, other)
	alloc.WaitEvent(t, "web", api.TaskTerminated, "not answering")
}

func TestTasksDoNotInheritTheAgentsOOMScore(t *testing.T) {
	t.Parallel()
	n := newNode(t, cluster.NodeConfig{})
	// Lowering a score takes CAP_SYS_RESOURCE. Any but zero shows inheritance as well.
	score := n.Sh(t, fmt.Sprintf("f=/proc/%d/oom_score_adj; echo -1000 2>/dev/null >$f || echo 500 >$f; cat $f", n.PID(t, "nomad agent")))
	t.Logf("the agent's oom_score_adj is %s", score)
	n.killDriver(t)
	if got := n.Sh(t, fmt.Sprintf("cat /proc/%d/oom_score_adj", n.PID(t, driverCommand))); got != score {
		t.Fatalf("the driver has %s, so it has nothing to pass on", got)
	}

	alloc := n.Run(t, cluster.Group{Meta: map[string]string{"podns_share": "all"}, Tasks: []cluster.Task{{
		Name:   "hog",
		Script: "until [ -e /local/go ]; do sleep 0.05; done; exec tail /dev/zero",
		HCL:    "resources { memory = 32 }",
	}}}.Job()).WaitRunning(t)
	waitManaged(t, alloc)
	task := n.Sh(t, fmt.Sprintf("cat /proc/%d/oom_score_adj", n.PID(t, "/bin/sh -c until")))
	if session := alloc.Sh(t, "hog", "cat /proc/self/oom_score_adj"); task != "0" || session != "0" {
		t.Errorf("the task has %s and an exec session %s, want 0", task, session)
	}
	testenv.Must(t, os.WriteFile(alloc.Path("hog/local/go"), nil, 0o644))
	alloc.WaitEvent(t, "hog", api.TaskTerminated, "OOM Killed")
	n.stop(t, alloc)
}
