package image

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"podns/image/registry"
)

// The store's layout. Each kind of entry points only at kinds below it, and is
// written after what it points at.
const (
	holdsDir  = "holds"  // who uses which image
	refsDir   = "refs"   // which image a name stands for, and to whom
	imagesDir = "images" // an image's config and layers
	layersDir = "layers" // NAME is an unpacked layer, always whole; NAME.json describes it
	tmpDir    = "tmp"    // a directory here is a lease while it is locked, and garbage after
	lockFile  = "lock"
)

// Store is the node's images. It keeps no state in memory, and is safe for concurrent use.
type Store struct {
	dir        string
	maxSize    int64
	registries registry.Config
}

// Open returns the store in dir, which it creates if need be.
func Open(dir string, opts Options) (*Store, error) {
	if err := opts.Validate(); err != nil {
		return nil, err
	}
	dir, err := filepath.Abs(dir)
	if err == nil {
		err = makeLayout(dir)
	}
	if err != nil {
		return nil, fmt.Errorf("open image store: %w", err)
	}
	return &Store{dir: dir, maxSize: opts.MaxSize, registries: opts.registries()}, nil
}

// makeLayout shuts out all other users: layers hold setuid programs and devices.
func makeLayout(dir string) error {
	for _, name := range []string{holdsDir, refsDir, imagesDir, layersDir, tmpDir} {
		sub := filepath.Join(dir, name)
		if err := os.MkdirAll(sub, 0o700); err != nil {
			return err
		}
		if err := os.Chmod(sub, 0o700); err != nil {
			return err
		}
	}
	return nil
}

func (s *Store) path(kind, name string) string { return filepath.Join(s.dir, kind, name) }

func (s *Store) openLock() (*os.File, error) {
	return os.OpenFile(filepath.Join(s.dir, lockFile), os.O_RDWR|os.O_CREATE, 0o600)
}

// shared runs fn while no collection does. Every write of a record happens in here,
// and nothing that waits for the network.
func (s *Store) shared(fn func() error) error { return s.locked(unix.LOCK_SH, fn) }

func (s *Store) locked(how int, fn func() error) error {
	file, err := s.openLock()
	if err != nil {
		return err
	}
	defer unlock(file)
	if err := flock(file, how); err != nil {
		return err
	}
	return fn()
}

func flock(file *os.File, how int) error {
	for {
		if err := unix.Flock(int(file.Fd()), how); !errors.Is(err, unix.EINTR) {
			return os.NewSyscallError("flock", err)
		}
	}
}

// unlock does not rely on closing: a child between fork and exec shares the descriptor.
func unlock(file *os.File) {
	_ = flock(file, unix.LOCK_UN)
	_ = file.Close()
}

// exclusively runs fn while nobody else does for the same key. Each key locks one
// byte of the lock file, which leaves nothing to clean up and is apart from flock.
func (s *Store) exclusively(ctx context.Context, key string, fn func() error) error {
	file, err := s.openLock()
	if err != nil {
		return err
	}
	defer unlock(file)
	sum := sha256.Sum256([]byte(key))
	span := unix.Flock_t{Type: unix.F_WRLCK, Start: int64(binary.BigEndian.Uint64(sum[:]) >> 2), Len: 1}
	for {
		err := unix.FcntlFlock(file.Fd(), unix.F_OFD_SETLK, &span)
		if err == nil {
			return fn()
		} else if !errors.Is(err, unix.EAGAIN) {
			return os.NewSyscallError("fcntl", err)
		}
		// The kernel's own wait could not be cancelled.
		select {
		case <-time.After(20 * time.Millisecond):
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}
