//go:build e2e

package cli

import (
	"fmt"
	"strconv"
	"syscall"
	"testing"

	"github.com/hashicorp/nomad/api"

	"podns/test/cluster"
	"podns/test/testenv"
)

func TestDoctorNamesATaskThatCannotFinish(t *testing.T) {
	t.Parallel()
	node := cluster.NewNode(t, cluster.NodeConfig{})
	alloc := node.Run(t, cluster.Group{Tasks: []cluster.Task{{Name: "app", Script: idle}}}.Job()).WaitRunning(t)
	task := strconv.Itoa(node.PID(t, "sleep 1000"))

	// A PID 1 cannot finish until all in its namespace are reaped, and sleep reaps nothing.
	parent := node.Start(t, "nsenter", "--target", task, "--pid", "--no-fork", "sh", "-c", "sleep 1001 & exec sleep 1002")
	node.PID(t, "sleep 1001")
	node.PID(t, "sleep 1002")
	node.Sh(t, "kill -KILL "+task)
	wantFinding(t, node, finding{"tasks", "fail", `task "app" of pod ` + alloc.ID})
	podns(t, node, "ps").want(t, 0, "app(exiting)")

	parent.Stop(syscall.SIGKILL)
	alloc.WaitEvent(t, "app", api.TaskTerminated)
	wantFinding(t, node, finding{"tasks", "ok", ""})
}

func TestPsShowsAStoppedTaskAsExited(t *testing.T) {
	t.Parallel()
	node := cluster.NewNode(t, cluster.NodeConfig{})
	alloc := node.Run(t, cluster.Group{Tasks: []cluster.Task{{Name: "app", Script: idle}}}.Job()).WaitRunning(t)

	// A mount point cannot be removed, and so neither can the task.
	obstacle := "/run/podns/pods/" + alloc.ID + "/containers/app/obstacle"
	node.Sh(t, "mkdir "+obstacle+"; mount -t tmpfs tmpfs "+obstacle)
	alloc.Job.Stop(t)
	podns(t, node, "ps").want(t, 0, "app(exited)")

	node.Sh(t, "umount "+obstacle)
	testenv.Eventually(t, func() error {
		if left := podns(t, node, "ps", "-q").Stdout; left != "" {
			return fmt.Errorf("left: %s", left)
		}
		return nil
	})
}
