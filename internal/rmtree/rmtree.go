// Package rmtree deletes directory trees that a tenant has shaped.
//
// [os.RemoveAll] holds a descriptor for each level that it is in, so a deep enough
// tree takes all that the process may open, and is never deleted.
package rmtree

import (
	"crypto/rand"
	"errors"
	"io"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

// maxDepth bounds the directories that are open at once.
const maxDepth = 16

// Remove deletes path and all beneath it, following no symbolic link, in time that
// is linear in the entries. Already gone counts as done.
func Remove(path string) error {
	var r remover
	if err := r.remove(unix.AT_FDCWD, path, 0); err != nil {
		return &fs.PathError{Op: "remove", Path: path, Err: err}
	}
	return nil
}

// remover goes no deeper than maxDepth. It moves a directory that it finds there to
// the top of the tree, where it comes to it again.
type remover struct{ top int }

func (r *remover) remove(parent int, name string, depth int) error {
	err := unix.Unlinkat(parent, name, 0)
	if errors.Is(err, unix.EISDIR) {
		err = unix.Unlinkat(parent, name, unix.AT_REMOVEDIR)
	}
	for errors.Is(err, unix.ENOTEMPTY) {
		if depth == maxDepth {
			return unix.Renameat(parent, name, r.top, rand.Text())
		}
		if err = r.empty(parent, name, depth); err == nil {
			err = unix.Unlinkat(parent, name, unix.AT_REMOVEDIR)
		}
	}
	if errors.Is(err, unix.ENOENT) {
		return nil
	}
	return err
}

// empty makes one pass over a directory. That may miss entries, since it changes
// what it reads.
func (r *remover) empty(parent int, name string, depth int) error {
	fd, err := unix.Openat(parent, name, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	dir := os.NewFile(uintptr(fd), name)
	defer dir.Close()
	if depth == 0 {
		r.top = fd
	}
	// With nothing to read, another pass would get no further.
	for atEnd := errUnlisted; ; atEnd = nil {
		const batch = 256
		names, err := dir.Readdirnames(batch)
		if errors.Is(err, io.EOF) {
			return atEnd
		} else if err != nil {
			return err
		}
		for _, name := range names {
			if err := r.remove(fd, name, depth+1); err != nil {
				return err
			}
		}
	}
}

var errUnlisted = errors.New("a directory is not empty, yet lists nothing")
