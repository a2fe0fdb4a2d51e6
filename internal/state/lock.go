package state

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// Mode is how to take a [Lock]: Shared or Exclusive, and perhaps NoWait.
type Mode int

// The modes.
const (
	Shared    Mode = unix.LOCK_SH
	Exclusive Mode = unix.LOCK_EX
	NoWait    Mode = unix.LOCK_NB
)

// ErrBusy means that a lock could not be had without waiting.
var ErrBusy error = unix.EWOULDBLOCK

// Lock is a lock among processes, which ends with its holder.
type Lock struct{ file *os.File }

// LockFile locks a file, which it makes if need be.
func LockFile(path string, mode Mode) (*Lock, error) { return lock(path, os.O_RDWR|os.O_CREATE, mode) }

// LockDir locks a directory that exists.
func LockDir(path string, mode Mode) (*Lock, error) { return lock(path, os.O_RDONLY, mode) }

func lock(path string, flags int, mode Mode) (*Lock, error) {
	file, err := os.OpenFile(path, flags, 0o600)
	if err != nil {
		return nil, err
	}
	for err = unix.EINTR; errors.Is(err, unix.EINTR); {
		err = unix.Flock(int(file.Fd()), int(mode))
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("lock %q: %w", path, err), file.Close())
	}
	return &Lock{file}, nil
}

// Unlock does not rely on closing: a child between fork and exec shares the descriptor.
func (l *Lock) Unlock() {
	_ = unix.Flock(int(l.file.Fd()), unix.LOCK_UN)
	l.file.Close()
}
