// Package nofollow opens paths that tasks can rearrange while podns, as root, is
// using them. The kernel refuses a symbolic link in any component, so a path that
// was checked is the path that is opened.
package nofollow

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// Open opens an absolute path.
func Open(path string, flags int) (*os.File, error) {
	return open(unix.AT_FDCWD, path, path, flags, 0)
}

// OpenAt opens a name in dir. mode applies with O_CREAT only.
func OpenAt(dir *os.File, name string, flags int, mode uint32) (*os.File, error) {
	return open(int(dir.Fd()), name, filepath.Join(dir.Name(), name), flags, mode)
}

func open(dir int, name, path string, flags int, mode uint32) (*os.File, error) {
	how := unix.OpenHow{Flags: uint64(flags | unix.O_CLOEXEC), Resolve: unix.RESOLVE_NO_SYMLINKS}
	if flags&unix.O_CREAT != 0 {
		how.Mode = uint64(mode)
	}
	for {
		fd, err := unix.Openat2(dir, name, &how)
		switch {
		case err == nil:
			return os.NewFile(uintptr(fd), path), nil
		case errors.Is(err, unix.ELOOP):
			return nil, fmt.Errorf("open %s: a symbolic link is in the way, and podns follows none here: remove it", path)
		case !errors.Is(err, unix.EINTR):
			return nil, &fs.PathError{Op: "open", Path: path, Err: err}
		}
	}
}

// MkdirAll opens an absolute path with O_PATH, making it a directory if it is missing.
func MkdirAll(path string) (*os.File, error) {
	file, err := Open(path, unix.O_PATH)
	if !errors.Is(err, fs.ErrNotExist) {
		return file, err
	}
	parent, err := MkdirAll(filepath.Dir(path))
	if err != nil {
		return nil, err
	}
	defer parent.Close()
	name := filepath.Base(path)
	if err := unix.Mkdirat(int(parent.Fd()), name, 0o755); err != nil && !errors.Is(err, fs.ErrExist) {
		return nil, &fs.PathError{Op: "mkdir", Path: path, Err: err}
	}
	return OpenAt(parent, name, unix.O_PATH, 0)
}

// Reopen opens for use a file that was opened with O_PATH, if it is of the given
// type. Opening a device or a FIFO to find out what it is could block or do harm.
func Reopen(handle *os.File, kind fs.FileMode, flags int) (*os.File, error) {
	info, err := handle.Stat()
	if err != nil {
		return nil, err
	}
	if info.Mode().Type() != kind {
		return nil, fmt.Errorf("open %s: unexpected file type %v", handle.Name(), info.Mode().Type())
	}
	fd, err := unix.Open(fmt.Sprint("/proc/self/fd/", handle.Fd()), flags|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: handle.Name(), Err: err}
	}
	return os.NewFile(uintptr(fd), handle.Name()), nil
}
