package sandbox

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync/atomic"
	"time"

	"github.com/opencontainers/cgroups"
	"golang.org/x/sys/unix"

	"podns/internal/cgroup"
	"podns/internal/failpoint"
	"podns/internal/state"
	"podns/sandbox/shimctl"
	"podns/shim/api"
)

// Task is one start of a task: reserved, then running, then ended, then destroyed.
type Task struct {
	pod *pod
	key string
	id  string

	// Guarded by the pod's lock. record no longer changes once the task runs.
	record   TaskRecord
	watched  bool
	claimed  bool // its owner knows of it: it was reserved or recovered through this manager
	unwanted bool // it is to be removed, by the collector if the first try fails

	stopping    atomic.Bool            // its owner has asked for its end
	removedFrom atomic.Pointer[string] // the allocation's directory, once the task is removed

	ended chan struct{} // closed once exit is set
	exit  Exit
}

// Exit is how and when a task ended.
type Exit struct {
	api.Exit
	At time.Time
}

func newTask(p *pod, key string) *Task { return &Task{pod: p, key: key, ended: make(chan struct{})} }

// Holder names the task to those who keep something for it. See [Options.Release].
func (t *Task) Holder() string { return t.pod.id + "/" + t.key }

// Record describes a task that has been started.
func (t *Task) Record() TaskRecord { return t.record }

func (t *Task) event(message string) { t.pod.m.Event(t.pod.id, t.record, message) }

// watch waits in the background for the task to end. The caller holds the pod's lock.
func (t *Task) watch() {
	t.watched = true
	go func() {
		if exit, ok := t.await(); ok {
			// The owner sends Destroy once, perhaps to a process that has died by then.
			if t.stopping.Load() {
				t.recordRemoval()
			}
			t.exit = Exit{exit, time.Now()}
			close(t.ended)
			t.pod.m.collector.collect(t.pod.id, firstRetry) // it may never be destroyed
		}
	}()
}

// await gives up only when the manager is closed.
func (t *Task) await() (api.Exit, bool) {
	m := t.pod.m
	for pause := time.Millisecond; m.ctx.Err() == nil; pause = min(2*pause, time.Second) {
		exit, err := t.pod.shim.Wait(m.ctx, t.key, t.event)
		if err == nil {
			return exit, true
		}
		// Any other error says nothing about the task.
		if errors.Is(err, shimctl.ErrGone) || errors.Is(err, api.ErrNoTask) {
			// Without a parent, nobody reads its output or would learn how it ends.
			if err := t.removeCgroup(); err != nil {
				m.Log.Warn("end a task whose shim died", "task", t.id, "error", err)
			}
			const reason = "the pod's shim died or was killed for not answering, which ends its tasks"
			return api.Exit{Code: 128 + int(unix.SIGKILL), Signal: int(unix.SIGKILL), Reason: reason}, true
		}
		time.Sleep(pause)
	}
	return api.Exit{}, false
}

// Ended is closed once the task has.
func (t *Task) Ended() <-chan struct{} { return t.ended }

// Exit tells how the task ended, if it has.
func (t *Task) Exit() (Exit, bool) {
	select {
	case <-t.ended:
		return t.exit, true
	default:
		return Exit{}, false
	}
}

// Once a task has ended, its key may be a later instance's.
func (t *Task) checkRunning() error {
	if _, ended := t.Exit(); ended {
		return fmt.Errorf("task %q has exited", t.record.Name)
	}
	return nil
}

// Signal signals the task's first process.
func (t *Task) Signal(sig unix.Signal) error {
	if err := t.checkRunning(); err != nil {
		return err
	}
	return t.pod.shim.Signal(t.key, sig)
}

// Stop signals the task, and kills it if it has not ended after grace.
func (t *Task) Stop(ctx context.Context, sig unix.Signal, grace time.Duration) error {
	t.stopping.Store(true)
	// In the background, so that a stuck shim does not lengthen the grace.
	go func() { _ = t.Signal(sig) }()
	select {
	case <-t.ended:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(grace):
		return t.kill("")
	}
}

// killPatience is how long SIGKILL may take. Only a process stuck in the kernel needs more.
const killPatience = time.Minute

// kill ends a watched task, along with its shim if that does not answer.
func (t *Task) kill(reason string) error {
	if t.checkRunning() != nil {
		return nil
	}
	err := t.pod.shim.Kill(t.key, reason)
	if t.pod.shim.Stuck(err) {
		err = t.pod.shim.Abort()
	}
	select {
	case <-t.ended:
		return nil
	case <-t.pod.m.ctx.Done():
		return t.pod.m.ctx.Err()
	case <-time.After(killPatience):
		return errors.Join(fmt.Errorf("task %q survives SIGKILL: \"podns doctor\" tells why", t.record.Name), err)
	}
}

// Exec starts a command in the task. It is killed if ctx ends.
func (t *Task) Exec(ctx context.Context, args []string, tty bool) (*shimctl.Session, error) {
	if err := t.checkRunning(); err != nil {
		return nil, err
	}
	return t.pod.shim.Exec(ctx, t.key, args, tty)
}

// Stats reads the task's CPU and memory use.
func (t *Task) Stats() (*cgroups.Stats, error) {
	if err := t.checkRunning(); err != nil {
		return nil, err
	}
	group, err := cgroup.Open(t.record.Cgroup)
	if err != nil {
		return nil, err
	}
	return group.Stats()
}

// Abandoned reports whether the task is gone and so is its allocation, whose owner
// will therefore not ask about it again.
func (t *Task) Abandoned() bool {
	dir := t.removedFrom.Load()
	return dir != nil && missing(*dir)
}

// Destroy kills the task if need be and removes what is left of it, and its pod if
// that is then over. Already gone counts as done, and what fails is tried again later.
func (t *Task) Destroy() error {
	p, err := t.pod.m.lock(t.pod.id) // perhaps a later entry than the task's own
	if err != nil {
		return err
	}
	defer p.unlock()
	switch p.tasks[t.key] {
	case nil:
		// Removed under its owner, who may have acquired something since.
		return p.m.Release(t.Holder())
	case t:
		t.unwanted = true
		if err := p.removeTask(t, ""); err != nil {
			p.m.collector.retry(p.id, firstRetry)
			return err
		}
		p.m.collector.collectLocked(p, firstRetry)
	}
	return nil
}

// removeTask can be repeated from any point. The task's scratch directory goes last.
func (p *pod) removeTask(t *Task, reason string) error {
	if t.watched {
		t.recordRemoval()
		if err := t.kill(reason); err != nil {
			return err
		}
	}
	if err := p.shim.Remove(t.key); err != nil {
		// What hangs may be this task alone, which is no reason to end its siblings.
		if p.runsOtherThan(t) && !p.shim.Stuck(err) {
			return errors.Join(fmt.Errorf("remove task %q: %w", t.record.Name, err), t.removeCgroup())
		}
		if err := p.shim.Abort(); err != nil {
			return err
		}
	}
	if err := errors.Join(t.removeCgroup(), os.RemoveAll(filepath.Join(p.run, api.StateDirName, t.key))); err != nil {
		return err
	}
	failpoint.Hit("task.ended")
	if len(t.record.Ports) > 0 && p.wired() {
		if err := p.publish(t); err != nil {
			p.m.Log.Warn("withdraw ports", "task", t.id, "error", err) // they go with the pod
		}
	}
	if err := p.m.Release(t.Holder()); err != nil {
		return err
	}
	failpoint.Hit("task.released")
	if err := os.Remove(p.taskRecord(t.key)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	failpoint.Hit("task.unrecorded")
	if err := p.m.discard(p.scratch(t.key)); err != nil {
		return err
	}
	delete(p.tasks, t.key)
	t.removedFrom.Store(new(p.record.AllocDir))
	failpoint.Hit("task.removed")
	return nil
}

// runsOtherThan reports whether a task other than t runs or is about to.
func (p *pod) runsOtherThan(t *Task) bool {
	for _, other := range p.tasks {
		if other != t && !other.unwanted && other.checkRunning() == nil {
			return true
		}
	}
	return false
}

// recordRemoval has a later manager remove the task, rather than keep its exit for an
// owner that will not come. Having no room to write this is no reason to stop.
func (t *Task) recordRemoval() {
	record := t.record
	record.State = TaskRemoving
	_ = state.WriteJSONForBoot(t.pod.taskRecord(t.key), record)
	failpoint.Hit("task.removing")
}

func (t *Task) removeCgroup() error {
	if t.record.Cgroup == "" {
		return nil
	}
	group, err := cgroup.Open(t.record.Cgroup)
	if err != nil {
		return err
	}
	return group.Remove()
}
