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
	"podns/test/testenv"
)

// Nobody watches such a task, so its owner would wait for its end for ever.
func TestTaskWhoseRemovalIsPendingIsNotRecovered(t *testing.T) {
	b := newBed(t)
	if err := b.sleeper("pending").Stop(t.Context(), unix.SIGKILL, time.Minute); err != nil {
		t.Fatal(err)
	}
	var mended atomic.Bool
	b.reopen(func(opts *sandbox.Options) {
		opts.Release = func(string) error {
			if !mended.Load() {
				return unix.EIO
			}
			return nil
		}
	})
	if _, err := b.Recover("pending", "main", "pending/main"); err == nil {
		t.Error("the task was recovered")
	}
	mended.Store(true)
	b.waitNoPods()
}

func TestRecordThatCannotBeReadJustNowEndsNothing(t *testing.T) {
	b := newBed(t)
	b.sleeper("unread")
	record := filepath.Join(b.Run, "pods/unread/tasks/main.json")
	b.reopen(func(*sandbox.Options) {
		testenv.Must(t, os.Rename(record, record+".aside"))
		testenv.Must(t, os.Symlink("/proc/self/mem", record)) // reads fail with EIO
	})
	if _, err := b.Recover("unread", "main", "unread/main"); !errors.Is(err, unix.EIO) {
		t.Fatalf("got %v, want EIO", err)
	}
	testenv.Must(t, os.Rename(record+".aside", record))
	task, err := b.Recover("unread", "main", "unread/main")
	testenv.Must(t, err)
	testenv.Must(t, task.Signal(0))
	testenv.Must(t, task.Destroy())
}
