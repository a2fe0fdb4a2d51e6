// Package layer turns image layers into lower directories for overlayfs.
//
// Each layer is unpacked without a look at any other, so that all the images that
// have it can share it. [Stack] and [Repair] then work out what depends on their order.
package layer

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"podns/internal/rmtree"
)

const (
	whiteoutPrefix = ".wh."
	aufsPrefix     = ".wh..wh."
	opaqueMarker   = ".wh..wh..opq"

	bufferSize = 128 << 10
	blockSize  = 4096
)

// Info is what unpacking learns about a layer. Its JSON form is kept on disk.
type Info struct {
	// Size counts whole blocks, and one at least for each entry, so that a limit
	// on it also bounds a layer of countless empty files. Holes count too.
	Size int64 `json:"size"`
	// Implied lists the directories that have content but no entry of their own.
	Implied []string `json:"implied,omitempty"`
	// ImpliedSteps has those whose names are long, or not fit for a JSON string. Each
	// is a path from the one before, and the first from the root.
	ImpliedSteps [][]byte `json:"implied_steps,omitempty"`
	// Opaque is set if the layer hides all layers beneath it.
	Opaque bool `json:"opaque,omitempty"`
}

type unpacker struct {
	root      string
	rootDir   *os.File
	cancelled func() error
	reserve   func(int64) error
	buffer    []byte

	info     Info
	implied  dirTree
	treeSize int
	holes    int64
}

// Unpack reads a tar stream into root, a new directory. Before it writes an entry
// it passes the size to reserve, which can refuse.
//
// Symbolic links are resolved as if root were "/", and then paths are used as they
// are. That is safe only because nobody else can reach root's parent.
func Unpack(ctx context.Context, r io.Reader, root string, reserve func(int64) error) (Info, error) {
	if err := makePlainDir(root); err != nil {
		return Info{}, err
	}
	rootDir, err := os.Open(root)
	if err != nil {
		return Info{}, err
	}
	defer rootDir.Close()
	u := unpacker{root: root, rootDir: rootDir, cancelled: ctx.Err, reserve: reserve, buffer: make([]byte, bufferSize)}
	entries := newEntryReader(r, maxOverhead)
	content := cancellable{entries, ctx.Err} // the holes of a sparse file do not come from r
	for {
		hdr, err := entries.Next()
		if errors.Is(err, io.EOF) {
			u.info.Implied, u.info.ImpliedSteps = u.implied.lists()
			return u.info, nil
		} else if err != nil {
			return Info{}, err
		}
		if err := u.add(hdr, content); err != nil {
			return Info{}, fmt.Errorf("unpack %.200q: %w", hdr.Name, err)
		}
	}
}

func (u *unpacker) add(hdr *tar.Header, content io.Reader) error {
	if err := u.count(hdr.Size); err != nil {
		return err
	}
	target, err := u.resolve(hdr.Name)
	if err != nil {
		return err
	}
	dir, base := filepath.Dir(target), filepath.Base(target)
	switch {
	case target == u.root, hdr.Typeflag == tar.TypeXGlobalHeader:
		return nil // as under docker, no layer decides the owner or mode of "/"
	case base != opaqueMarker && strings.Contains(target[len(u.root):], "/"+aufsPrefix):
		return nil // bookkeeping of aufs
	}
	if err := u.imply(dir); err != nil {
		return err
	}
	return keepingTimes(dir, func() error {
		if base == opaqueMarker {
			return u.makeOpaque(dir)
		}
		if hidden, ok := strings.CutPrefix(base, whiteoutPrefix); ok {
			return u.whiteOut(dir, hidden)
		}
		return u.create(target, hdr, content)
	})
}

// count comes before each file or directory that is made.
func (u *unpacker) count(size int64) error {
	if err := u.cancelled(); err != nil {
		return err
	}
	const absurd = 1 << 50 // keeps the sums from overflowing
	size = max(1, (min(size, absurd)+blockSize-1)/blockSize) * blockSize
	u.info.Size += size
	return u.reserve(size)
}

// imply makes a directory and its parents where the layer has not.
func (u *unpacker) imply(dir string) error {
	info, err := os.Lstat(dir)
	if err == nil && info.IsDir() {
		return nil
	}
	if err == nil && !isWhiteout(info) {
		return fmt.Errorf("%.200q is not a directory", dir[len(u.root):])
	}
	if dir == u.root {
		return err
	}
	parent := filepath.Dir(dir)
	if err := u.imply(parent); err != nil {
		return err
	}
	if err := u.count(0); err != nil {
		return err
	}
	if u.treeSize += u.implied.mark(dir[len(u.root):]); u.treeSize > maxImplied {
		return errTooManyImplied
	}
	return keepingTimes(parent, func() error { return u.makeDir(dir) })
}

// makeDir keeps a directory that is there. Whatever else is there has hidden the
// lower layers' directory of that name, and so the new one must hide it too.
func (u *unpacker) makeDir(dir string) error {
	info, err := os.Lstat(dir)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return makePlainDir(dir)
	case err != nil || info.IsDir():
		return err
	}
	if err := os.Remove(dir); err != nil {
		return err
	}
	if err := makePlainDir(dir); err != nil {
		return err
	}
	return u.makeOpaque(dir)
}

func (u *unpacker) makeOpaque(dir string) error {
	if dir == u.root {
		u.info.Opaque = true // overlayfs ignores the attribute on the root of a layer
		return nil
	}
	if err := unix.Lsetxattr(dir, opaqueXattr, []byte("y"), 0); err != nil {
		return fmt.Errorf("set %s, which the filesystem of data_dir must support: %w", opaqueXattr, err)
	}
	return nil
}

// whiteOut hides a name of the lower layers, and never one of this layer.
func (u *unpacker) whiteOut(dir, name string) error {
	if name == "" || name == "." || name == ".." {
		return errors.New("the whiteout names no file")
	}
	target := filepath.Join(dir, name)
	info, err := os.Lstat(target)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return os.NewSyscallError("mknod", unix.Mknod(target, unix.S_IFCHR, 0))
	case err == nil && info.IsDir():
		return u.makeOpaque(target)
	}
	return err
}

func (u *unpacker) create(target string, hdr *tar.Header, content io.Reader) error {
	u.implied.unmark(target[len(u.root):])
	var err error
	switch hdr.Typeflag {
	case tar.TypeLink:
		return u.link(target, hdr.Linkname)
	case tar.TypeDir:
		err = u.makeDir(target)
	default:
		if err = rmtree.Remove(target); err == nil {
			err = u.makeFile(target, hdr, content)
		}
	}
	if err != nil {
		return err
	}
	return setAttributes(target, hdr)
}

func (u *unpacker) link(target, name string) error {
	source, err := u.resolve(name)
	if err != nil || source == target {
		return err
	}
	if err := rmtree.Remove(target); err != nil {
		return err
	}
	// Removing a directory only takes links away, so source is still free of them.
	err = os.Link(source, target)
	if errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("hard link to %.200q, which is not in the same layer", name)
	}
	return err
}

func (u *unpacker) makeFile(target string, hdr *tar.Header, content io.Reader) error {
	var kind uint32
	switch hdr.Typeflag {
	case tar.TypeReg, tar.TypeCont, tar.TypeGNUSparse:
		file, err := os.OpenFile(target, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
		if err != nil {
			return err
		}
		return errors.Join(u.writeContent(file, content, hdr.Size), file.Close())
	case tar.TypeSymlink:
		return os.Symlink(hdr.Linkname, target)
	case tar.TypeChar:
		kind = unix.S_IFCHR
	case tar.TypeBlock:
		kind = unix.S_IFBLK
	case tar.TypeFifo:
		kind = unix.S_IFIFO
	default:
		return fmt.Errorf("unknown type of entry %q", hdr.Typeflag)
	}
	device := unix.Mkdev(uint32(hdr.Devmajor&math.MaxUint32), uint32(hdr.Devminor&math.MaxUint32))
	return os.NewSyscallError("mknod", unix.Mknod(target, kind, int(device&math.MaxUint32)))
}
