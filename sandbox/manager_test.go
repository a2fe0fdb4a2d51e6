package sandbox_test

import (
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"podns/sandbox"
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
