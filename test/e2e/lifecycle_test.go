//go:build e2e

package e2e

import (
	"fmt"
	"strconv"
	"strings"
	"testing"

	"github.com/hashicorp/nomad/api"

	"podns/test/cluster"
	"podns/test/testenv"
)

func TestSharedMemoryLastsFromPrestartToPoststop(t *testing.T) {
	onBothNodes(t, func(t *testing.T, node *cluster.Node) {
		alloc := node.Run(t, pod(
			cluster.Task{Name: "before", HCL: prestart, Script: "echo left by prestart >/dev/shm/note"},
			cluster.Task{Name: "web", Script: idle},
			cluster.Task{Name: "after", HCL: poststop, Script: "cat /dev/shm/note"},
		).Job()).WaitRunning(t, "web")
		alloc.Job.Stop(t)
		alloc.WaitLog(t, "after", "left by prestart")
	})
}

func TestRestartEndsAllOfOneTaskAndKeepsThePod(t *testing.T) {
	onBothNodes(t, func(t *testing.T, node *cluster.Node) {
		group := pod(
			cluster.Task{Name: "web", Script: "setsid sleep 3000 & echo $! >/local/child; exec busybox httpd -f -h /local"},
			cluster.Task{Name: "side", Script: "setsid sleep 4000 & echo $$ $! ready; " + idle},
		)
		group.Mode, group.HCL = "", "network {\nmode = \"bridge\"\nport \"http\" { to = 80 }\n}"
		alloc := node.Run(t, group.Job()).WaitRunning(t)
		child := strings.TrimSpace(alloc.WaitHTTP(t, "http", "/child"))
		siblings := strings.Fields(alloc.WaitLog(t, "side", "ready"))
		const identity = "ip -brief address show eth0 | grep -o ' 172[^ ]*'; readlink /proc/self/ns/net /proc/self/ns/ipc /proc/self/ns/pid"
		before := alloc.Sh(t, "web", "test -e /proc/"+child+"; "+identity)

		node.Cluster.Nomad(t, "alloc", "restart", "-task", "web", alloc.ID)
		alloc.WaitRestarted(t, "web", 1)

		alloc.WaitHTTP(t, "http", "/child")
		if after := alloc.Sh(t, "web", identity); after != before {
			t.Errorf("the address or a namespace changed from\n%s\nto\n%s", before, after)
		}
		cluster.Probe{
			"ps -o args= -p " + child:       "",
			"ps -o args= -p " + siblings[0]: "sleep 1000",
			"ps -o args= -p " + siblings[1]: "sleep 4000",
		}.Exec(t, alloc, "side")
		if state := alloc.Info(t).TaskStates["side"]; state.Restarts != 0 || state.State != "running" {
			t.Errorf("the other task is %s after %d restarts", state.State, state.Restarts)
		}
	})
}

// An exit is what Nomad shows of a task's end.
type exit struct {
	code, signal int
	oom          bool
}

func wantExit(t *testing.T, alloc *cluster.Alloc, task string, want exit) {
	t.Helper()
	event := alloc.WaitEvent(t, task, api.TaskTerminated)
	if got := (exit{event.ExitCode, event.Signal, event.Details["oom_killed"] == "true"}); got != want {
		t.Errorf("task %q ended with %+v, want %+v", task, got, want)
	}
}

func TestExitIsReportedTruly(t *testing.T) {
	t.Parallel()
	for _, tc := range []struct {
		name string
		task cluster.Task
		stop bool // once it prints "ready"
		want exit
	}{
		{name: "success", task: cluster.Task{Script: "true"}},
		{name: "failure", task: cluster.Task{Script: "exit 7"}, want: exit{code: 7}},
		{name: "signal", task: cluster.Task{Script: "kill -USR1 $$"}, want: exit{code: 138, signal: 10}},
		{
			name: "out of memory",
			task: cluster.Task{Script: "exec tail /dev/zero", HCL: "resources { memory = 32 }"},
			want: exit{code: 137, signal: 9, oom: true},
		},
		{
			name: "kill_signal",
			task: cluster.Task{Script: "trap 'exit 42' USR2; echo ready; sleep 1000 & wait", HCL: "kill_signal = \"SIGUSR2\"\nkill_timeout = \"30s\""},
			stop: true,
			want: exit{code: 42},
		},
		{
			name: "kill_timeout",
			task: cluster.Task{Script: "trap '' TERM INT; echo ready; " + idle},
			stop: true,
			want: exit{code: 137, signal: 9},
		},
	} {
		tc.task.Name = "main"
		t.Run(tc.name, func(t *testing.T) {
			onBothNodes(t, func(t *testing.T, node *cluster.Node) {
				alloc := node.Run(t, pod(tc.task).Job())
				if tc.stop {
					alloc.WaitLog(t, "main", "ready")
					alloc.Job.Stop(t)
				}
				wantExit(t, alloc, "main", tc.want)
			})
		})
	}
}

func TestTaskRunsThroughAnAgentRestart(t *testing.T) {
	withBothConfigs(t, func(t *testing.T, config cluster.NodeConfig) {
		node := cluster.NewNode(t, config)
		baseline := node.Inventory(t)
		alloc := node.Run(t, pod(cluster.Task{
			Name:   "counter",
			Script: "trap 'exit 42' TERM INT; while echo $((n += 1)); do sleep 0.1; done",
			HCL:    `kill_timeout = "30s"`,
		}).Job()).WaitRunning(t)
		keepsCounting := func() {
			t.Helper()
			next := strings.Count(alloc.Stdout("counter"), "\n") + 3
			alloc.WaitLog(t, "counter", fmt.Sprintf("\n%d\n", next))
		}
		keepsCounting()
		pid := node.PID(t, "/bin/sh -c trap")

		node.StopAgent()
		keepsCounting()
		node.StartAgent(t)
		keepsCounting()

		alloc.Sh(t, "counter", "true") // only a recovered task can be entered
		if got := node.PID(t, "/bin/sh -c trap"); got != pid {
			t.Errorf("the task's pid went from %d to %d", pid, got)
		}
		alloc.Job.Stop(t)
		wantExit(t, alloc, "counter", exit{code: 42})
		for i, line := range strings.Fields(alloc.Stdout("counter")) {
			if line != strconv.Itoa(i+1) {
				t.Fatalf("line %d of the log is %q", i+1, line)
			}
		}
		node.WaitClean(t, baseline)
	})
}

func TestStopLeavesNothing(t *testing.T) {
	withBothConfigs(t, func(t *testing.T, config cluster.NodeConfig) {
		node := cluster.NewNode(t, config)
		baseline := node.Inventory(t)
		untidy := cluster.Task{Name: "web", Script: "setsid sleep 3000 & touch /dev/shm/file; ipcmk -M 4096; " + idle}
		running := []*cluster.Alloc{
			node.Run(t, cluster.Example(t, "sidecar.nomad.hcl")),
			node.Run(t, pod(untidy).Job()),
			node.Run(t, cluster.Group{Tasks: []cluster.Task{untidy}}.Job()),
		}
		neverStarts := cluster.Task{Name: "web", Config: `command = "/no/such/program"`}
		node.Run(t, pod(neverStarts).Job()).WaitDone(t)
		node.Run(t, cluster.Group{Tasks: []cluster.Task{neverStarts}}.Job()).WaitDone(t)

		for _, alloc := range running {
			alloc.WaitRunning(t)
			// The check below means something only if it can see a pod.
			testenv.WantContains(t, strings.Join(node.Inventory(t).Without(baseline), "\n"),
				"process podns-shim "+alloc.ID, "file /run/podns/pods/"+alloc.ID, "file "+cluster.DataDir+"/pods/"+alloc.ID)
		}
		for _, alloc := range running {
			alloc.Job.Stop(t)
		}
		node.WaitClean(t, baseline)
	})
}
