package cgroup

import (
	"os/exec"
	"sync"
	"testing"

	"github.com/opencontainers/cgroups"
	"github.com/opencontainers/cgroups/manager"

	"podns/test/testenv"
)

// A stop and the task's own exit both kill its cgroup, at times in the same moment.
func TestKillsMayOverlap(t *testing.T) {
	testenv.Root(t)
	path := "/" + t.Name()
	runtime, err := manager.New(&cgroups.Cgroup{Path: path, Resources: &cgroups.Resources{}})
	testenv.Must(t, err)
	group, err := Open(path)
	testenv.Must(t, err)
	t.Cleanup(func() { testenv.Must(t, group.Remove()) })

	for range 20 {
		task := exec.Command("sleep", "30")
		testenv.Must(t, task.Start())
		testenv.Must(t, runtime.Apply(task.Process.Pid))
		var kills sync.WaitGroup
		for range 8 {
			kills.Go(func() {
				if err := group.Kill(); err != nil {
					t.Error(err)
				}
			})
		}
		kills.Wait()
		if state, err := runtime.GetFreezerState(); state != cgroups.Thawed {
			t.Fatalf("the cgroup is left %q: %v", state, err)
		}
		if err := task.Wait(); task.ProcessState.String() != "signal: killed" {
			t.Fatalf("the task ended with %v", err)
		}
	}
}
