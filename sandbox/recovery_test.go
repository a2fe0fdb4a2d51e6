package sandbox_test

import (
	"errors"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"podns/sandbox"
	"podns/sandbox/spec"
	"podns/test/testenv"
)

// sleeper starts the task "main" of a pod. Unlike [bed.start], it leaves its removal to the test.
func (b *bed) sleeper(pod string) *sandbox.Task {
	b.tb.Helper()
	owner := *b
	owner.tb = noCleanup{b.tb}
	task, _, err := owner.start(pod, "main", func(*spec.Pod, *spec.Task) {})
	if err != nil {
		b.tb.Fatal(err)
	}
	return task
}

type noCleanup struct{ testing.TB }

func (noCleanup) Cleanup(func()) {}

// reopen puts another manager in the place of the bed's, as a new driver does.
func (b *bed) reopen(edit func(*sandbox.Options)) {
	b.tb.Helper()
	b.Close()
	opts := b.Options
	edit(&opts)
	m, err := sandbox.Open(opts)
	if err != nil {
		b.tb.Fatal(err)
	}
	b.tb.Cleanup(m.Close)
	b.Manager = m
}

func (b *bed) waitNoPods() {
	b.tb.Helper()
	testenv.Eventually(b.tb, func() error {
		if b.Totals().Pods > 0 {
			return errors.New("a pod is left")
		}
		return nil
	})
}

func TestFailedDestroyIsTriedAgain(t *testing.T) {
	b := newBed(t)
	var releases atomic.Int32
	b.reopen(func(opts *sandbox.Options) {
		opts.Release = func(string) error {
			if releases.Add(1) <= 2 {
				return unix.EIO
			}
			return nil
		}
	})
	if err := b.sleeper("retried").Destroy(); !errors.Is(err, unix.EIO) {
		t.Fatalf("got %v, want the failure to release", err)
	}
	b.waitNoPods()
}

func TestStoppedTaskIsRemovedThoughNeverDestroyed(t *testing.T) {
	b := newBed(t)
	if err := b.sleeper("stopped").Stop(t.Context(), unix.SIGKILL, time.Minute); err != nil {
		t.Fatal(err)
	}
	b.reopen(func(*sandbox.Options) {})
	b.waitNoPods()
}

func TestTaskIsAbandonedWithItsAllocation(t *testing.T) {
	b := newBed(t)
	task := b.sleeper("abandoned")
	if task.Abandoned() {
		t.Error("a running task is abandoned")
	}
	if err := os.Remove(b.allocDir); err != nil {
		t.Fatal(err)
	}
	b.waitNoPods()
	if _, ended := task.Exit(); !ended || !task.Abandoned() {
		t.Errorf("ended: %t, abandoned: %t", ended, task.Abandoned())
	}
}

func TestWhatIsAcquiredAfterThePodWentIsReleased(t *testing.T) {
	b := newBed(t)
	var held atomic.Bool
	b.reopen(func(opts *sandbox.Options) {
		opts.Release = func(string) error {
			held.Store(false)
			return nil
		}
	})
	task, err := b.Reserve(spec.Pod{Identity: spec.Identity{ID: "pulling", AllocDir: b.allocDir}, Settings: &spec.Settings{}}, "main", "id")
	if err := errors.Join(err, os.Remove(b.allocDir)); err != nil {
		t.Fatal(err)
	}
	b.waitNoPods()

	held.Store(true) // as when a pull ends
	if err := task.Destroy(); err != nil || held.Load() {
		t.Errorf("error: %v, still held: %t", err, held.Load())
	}
}

func TestPodOfALaterVersionIsLeftRunning(t *testing.T) {
	b := newBed(t)
	pid := b.sleeper("later").Record().Pid
	path := filepath.Join(b.Run, "pods/later/tasks/main.json")
	record, err := os.ReadFile(path)
	if err := errors.Join(err, os.WriteFile(path, []byte(`{"version": 2}`), 0o600)); err != nil {
		t.Fatal(err)
	}
	b.reopen(func(*sandbox.Options) {})
	if _, err := b.Recover("later", "main", "later/main"); err == nil {
		t.Fatal("the task was recovered")
	}
	if err := unix.Kill(pid, 0); err != nil {
		t.Fatalf("the task: %v", err)
	}

	if err := os.WriteFile(path, record, 0o600); err != nil {
		t.Fatal(err)
	}
	task, err := b.Recover("later", "main", "later/main")
	if err == nil {
		err = task.Destroy()
	}
	if err != nil {
		t.Fatal(err)
	}
	b.waitNoPods()
}
