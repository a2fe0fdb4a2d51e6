package image

import (
	"context"
	"errors"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"podns/internal/failpoint"
	"podns/internal/rmtree"
	"podns/internal/state"
)

// A lease is the scratch directory of one pull. While its process has it locked,
// collection spares it, and every layer for which it has a file of the same name.
type lease struct {
	store *Store
	dir   string
	lock  *state.Lock
	// opened is dir, opened before anything was written: a file hears only of the
	// writes that failed since then.
	opened *os.File
}

func (s *Store) newLease() (*lease, error) {
	l := &lease{store: s}
	err := s.shared(func() (err error) {
		if l.dir, err = os.MkdirTemp(s.path(tmpDir, ""), "pull-"); err != nil {
			return err
		}
		if l.opened, err = os.Open(l.dir); err != nil {
			return err
		}
		l.lock, err = state.LockDir(l.dir, state.Exclusive)
		return err
	})
	if err != nil {
		l.end()
		return nil, err
	}
	failpoint.Hit("image.leased")
	return l, nil
}

// pin keeps a layer, whether it is in the store yet or not, until the lease ends.
func (l *lease) pin(diffID string) error {
	return l.store.shared(func() error {
		touch(l.store.layerDir(diffID) + recordSuffix)
		return os.WriteFile(filepath.Join(l.dir, fileName(diffID)), nil, 0o600)
	})
}

// sync waits until all that was written to the store's filesystem is on disk. The
// kernel cannot be interrupted at that, so once ctx ends it is left to finish alone.
func (l *lease) sync(ctx context.Context) error {
	fd, err := unix.FcntlInt(l.opened.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return os.NewSyscallError("fcntl", err)
	}
	done := make(chan error, 1)
	go func() {
		defer unix.Close(fd)
		done <- os.NewSyscallError("syncfs", unix.Syncfs(fd))
	}()
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// end leaves whatever it cannot remove to the next collection.
func (l *lease) end() {
	_ = rmtree.Remove(l.dir)
	_ = l.opened.Close()
	if l.lock != nil {
		l.lock.Unlock()
	}
}

// leased reports whether a directory belongs to a live lease.
func leased(dir string) (bool, error) {
	lock, err := state.LockDir(dir, state.Shared|state.NoWait)
	if errors.Is(err, state.ErrBusy) {
		return true, nil
	} else if err != nil {
		return false, err
	}
	lock.Unlock()
	return false, nil
}
