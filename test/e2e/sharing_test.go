//go:build e2e

package e2e

import (
	"strings"
	"testing"

	"podns/test/cluster"
)

// workload leaves a mark in each thing that a pod can share, and reports SIGHUP.
var workload = cluster.Task{Name: "web", Script: `: workload
	echo note >/dev/shm/note
	touch /dev/mqueue/queue
	ipcmk --shmem 4242
	trap 'echo got SIGHUP' HUP
	trap exit TERM INT
	echo ready
	while :; do sleep 1000 & wait; done`}

const findWorkload = "pgrep -f '^/bin/sh -c : workload'"

// sees is what a task finds of [workload] when it shares the given things with it.
func sees(pid, ipc bool) cluster.Probe {
	count := map[bool]string{false: "0", true: "1"}
	return cluster.Probe{
		findWorkload + " -c":             count[pid],
		"ls /dev/shm | grep -c note":     count[ipc],
		"ls /dev/mqueue | grep -c queue": count[ipc],
		"ipcs -m | grep -c ' 4242 '":     count[ipc],
	}
}

// sharedNamespaces names the kinds of namespace that two tasks have in common.
func sharedNamespaces(t *testing.T, a *cluster.Alloc, taskA string, b *cluster.Alloc, taskB string) string {
	t.Helper()
	const list = "cd /proc/self/ns; readlink ipc mnt net pid uts"
	theirs := b.Sh(t, taskB, list)
	var kinds []string
	for link := range strings.FieldsSeq(a.Sh(t, taskA, list)) {
		if strings.Contains(theirs, link) {
			kinds = append(kinds, link[:3])
		}
	}
	return strings.Join(kinds, " ")
}

func TestSidecarSharesAllWithItsWorkloadAndAnotherAllocationNothing(t *testing.T) {
	onBothNodes(t, func(t *testing.T, node *cluster.Node) {
		alloc := node.Run(t, pod(workload, cluster.Task{
			Name:   "side",
			Script: "until [ -e /alloc/data/go ]; do sleep 0.1; done; kill -HUP $(" + findWorkload + "); " + idle,
		}).Job())
		other := node.Run(t, pod(cluster.Task{Name: "side", Script: idle}).Job())
		alloc.WaitRunning(t).WaitLog(t, "web", "ready")
		other.WaitRunning(t)

		sees(true, true).Exec(t, alloc, "side")
		sees(false, false).Exec(t, other, "side")
		if got := sharedNamespaces(t, alloc, "web", alloc, "side"); got != "ipc net pid uts" {
			t.Errorf("the tasks of a pod share %q", got)
		}
		if got := sharedNamespaces(t, alloc, "web", other, "side"); got != "" {
			t.Errorf("two allocations share %q", got)
		}
		hostname := alloc.Sh(t, "web", "hostname")
		if side, stranger := alloc.Sh(t, "side", "hostname"), other.Sh(t, "side", "hostname"); side != hostname || stranger == hostname {
			t.Errorf("hostnames: workload %q, sidecar %q, other allocation %q", hostname, side, stranger)
		}

		alloc.Sh(t, "side", "touch /alloc/data/go")
		alloc.WaitLog(t, "web", "got SIGHUP")
	})
}

func TestWhatAPodShares(t *testing.T) {
	t.Parallel()
	for _, tc := range []struct {
		name, share, config, want string
	}{
		{name: "default", want: "ipc net uts"},
		{name: "none", share: "none", want: "net"},
		{name: "list", share: " PID, uts ", want: "net pid uts"},
		{name: "private pid_mode", share: "all", config: `pid_mode = "private"`, want: "ipc net uts"},
		{name: "private ipc_mode", share: "all", config: `ipc_mode = "private"`, want: "net pid uts"},
	} {
		t.Run(tc.name, func(t *testing.T) {
			onBothNodes(t, func(t *testing.T, node *cluster.Node) {
				group := pod(workload, cluster.Task{Name: "side", Script: "echo pid $$.; " + idle, Config: tc.config})
				group.Meta["podns_share"] = tc.share
				if tc.share == "" {
					group.Meta = nil
				}
				alloc := node.Run(t, group.Job()).WaitRunning(t)
				alloc.WaitLog(t, "web", "ready")

				if got := sharedNamespaces(t, alloc, "web", alloc, "side"); got != tc.want {
					t.Errorf("the tasks share %q, want %q", got, tc.want)
				}
				pid := strings.Contains(tc.want, "pid")
				sees(pid, strings.Contains(tc.want, "ipc")).Exec(t, alloc, "side")
				if log := alloc.WaitLog(t, "side", "."); strings.Contains(log, "pid 1.") == pid {
					t.Errorf("the sidecar has %s It must be PID 1 just when pids are not shared", log)
				}
			})
		})
	}
}

func TestSharedMemorySize(t *testing.T) {
	node := onNode(t)
	for setting, want := range map[string]string{"": "64", "256MiB": "256"} {
		group := pod(cluster.Task{Name: "web", Script: idle})
		if setting != "" {
			group.Meta["podns_shm_size"] = setting
		}
		cluster.Probe{"df -m --output=size /dev/shm | tail -n 1": want}.Exec(t, node.Run(t, group.Job()).WaitRunning(t), "web")
	}
}
