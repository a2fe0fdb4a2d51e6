//go:build e2e

package soak

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/nomad/api"

	"podns/test/cluster"
	"podns/test/testenv"
)

// startConsul gives the node what script checks need.
func (s *soak) startConsul() {
	s.node.Start(s, "consul", "agent", "-dev", "-bind", "127.0.0.1", "-hcl", "disable_update_check = true")
	testenv.Eventually(s, func() error { return s.node.Command("consul", "members").Run() })
}

// flapping is a pod whose tasks keep exiting, under script checks and constant execs.
type flapping struct {
	*cluster.Alloc
	s         *soak
	stopExecs func()
	ran       atomic.Int64 // execs that reached their task
}

var flappingTasks = map[string]string{"shared": "pod", "private": "private"} // their pid_mode, by name

// A task's first life lasts until it is checked. On a busy machine, the short ones may all miss.
const flappingScript = "until [ -e /local/checked ]; do sleep 0.1; done; sleep 0.3; exit 1"

const flappingHCL = `
restart {
	attempts = 1000000
	interval = "1000h"
}
constraint { # in place of Nomad's own, which asks for a later one
	attribute = "${attr.consul.version}"
	operator  = "semver"
	value     = ">= 1.7.0"
}
`

// A group's service stays while its tasks restart, and so do its checks.
const checkHCL = `
service {
	name = %[1]q
	check {
		type     = "script"
		task     = %[1]q
		command  = "/bin/sh"
		args     = ["-c", "echo >>/local/checked"]
		interval = "1s"
		timeout  = "1s"
	}
}
`

func (s *soak) startFlapping() *flapping {
	group := cluster.Group{
		Meta: map[string]string{"podns_share": "all"}, HCL: flappingHCL,
		Tasks: []cluster.Task{{Name: "steady", Script: "exec sleep 100000"}}, // which keeps the shim
	}
	for name, mode := range flappingTasks {
		group.HCL += fmt.Sprintf(checkHCL, name)
		group.Tasks = append(group.Tasks, cluster.Task{Name: name, Script: flappingScript, Config: fmt.Sprintf("pid_mode = %q", mode)})
	}
	f := &flapping{Alloc: s.node.Run(s, group.Job()).WaitRunning(s.T, "steady"), s: s}

	ctx, cancel := context.WithCancel(s.Context())
	var loops sync.WaitGroup
	f.stopExecs = func() {
		cancel()
		loops.Wait()
	}
	s.Cleanup(f.stopExecs)
	info := f.Info(s)
	for name := range flappingTasks {
		loops.Go(func() { f.keepExecuting(ctx, info, name) })
	}
	return f
}

// keepExecuting expects most to fail, since the task, the driver or the agent is away.
func (f *flapping) keepExecuting(ctx context.Context, info *api.Allocation, task string) {
	for ctx.Err() == nil {
		code, err := f.Node.Cluster.API.Allocations().Exec(ctx, info, task, false, []string{"/bin/true"}, strings.NewReader(""), io.Discard, io.Discard, nil, nil)
		if err == nil && code == 0 {
			f.ran.Add(1)
		} else {
			time.Sleep(50 * time.Millisecond)
		}
	}
}

// wantRestart waits until each task has started once more, and has been checked at some time.
func (f *flapping) wantRestart() {
	since := time.Now()
	f.Wait(f.s, func(info *api.Allocation) (errs error) {
		for name := range flappingTasks {
			if state := info.TaskStates[name]; state.StartedAt.Before(since) {
				errs = errors.Join(errs, fmt.Errorf("task %q is %s, and last started at %v", name, state.State, state.StartedAt))
			}
			_, err := os.Stat(f.Path(name + "/local/checked"))
			errs = errors.Join(errs, err)
		}
		return errs
	})
}

func (f *flapping) stop() {
	states := f.Info(f.s).TaskStates
	f.s.deregister(f.Job.ID)
	f.s.waitOver(f.Alloc)
	f.stopExecs()
	if f.ran.Load() == 0 {
		f.s.Error("no exec reached a flapping task")
	}
	f.s.Logf("%d execs ran in flapping tasks, over %d restarts", f.ran.Load(), states["shared"].Restarts+states["private"].Restarts)
}
