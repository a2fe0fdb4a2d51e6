package layer

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"

	securejoin "github.com/cyphar/filepath-securejoin"
	"golang.org/x/sys/unix"
)

// These limits bound the cost of one entry.
const (
	maxLevels = 1024
	maxPath   = unix.PathMax - 256 // the rest is for the layer's own directory
)

var (
	errTooDeep = fmt.Errorf("the path goes through more than %d levels; flatten the image's directories", maxLevels)
	errTooLong = fmt.Errorf("the path has more than %d bytes; shorten the image's names", maxPath)
)

// resolve returns the path of an entry, with no symbolic link before the last element.
func (u *unpacker) resolve(name string) (string, error) {
	name = path.Clean(strings.TrimLeft(name, "/"))
	if !filepath.IsLocal(name) {
		return "", errors.New("the path leads out of the image")
	}
	if err := checkLimits("/" + name); err != nil {
		return "", err
	}
	if u.freeOfLinks(path.Dir(name)) {
		return filepath.Join(u.root, name), nil
	}
	dir, err := securejoin.SecureJoinVFS(u.root, path.Dir(name), &boundedWalk{root: u.root})
	if err != nil {
		return "", err
	}
	target := filepath.Join(dir, path.Base(name))
	return target, checkLimits(target[len(u.root):])
}

func checkLimits(name string) error {
	switch {
	case strings.Count(name, "/") > maxLevels:
		return errTooDeep
	case len(name) > maxPath:
		return errTooLong
	}
	return nil
}

// freeOfLinks reports whether what exists of a clean, relative name is known to have no
// symbolic link. It takes one lookup, where SecureJoin takes one for each element.
func (u *unpacker) freeOfLinks(name string) bool {
	how := unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS}
	fd, err := unix.Openat2(int(u.rootDir.Fd()), name, &how)
	if err != nil {
		return errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR)
	}
	_ = unix.Close(fd)
	return true
}

// boundedWalk is the filesystem as one call of SecureJoin sees it. Links can make a
// short name stand for half a million elements.
type boundedWalk struct {
	root   string
	levels int
}

func (w *boundedWalk) Lstat(name string) (fs.FileInfo, error) {
	if w.levels++; w.levels > maxLevels {
		return nil, errTooDeep
	}
	if len(name)-len(w.root) > maxPath {
		return nil, errTooLong
	}
	return os.Lstat(name)
}

func (*boundedWalk) Readlink(name string) (string, error) { return os.Readlink(name) }
