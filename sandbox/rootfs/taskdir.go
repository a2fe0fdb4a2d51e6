package rootfs

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"podns/internal/nofollow"
)

// LiveOption on the mount of a file of [TaskDir], at the same path in the root, has the
// task see any file that is renamed over it. A mount would stay with the old file, so the
// root gets a link into [TaskDirView] instead. Shims that lack the option make the mount.
const LiveOption = "x-podns.live"

// TaskDirView is where a root with such links has its [TaskDir]. The view is read-only,
// but for what the task could write at its usual path.
const TaskDirView = "/.podns-task"

// TaskDir is a directory of the host whose entries appear in a [Host] root. It cannot be
// the root itself: a sibling that may write there could then move the task's /proc.
type TaskDir struct {
	Path   string `json:"path"`
	Hidden string `json:"hidden"` // a directory in it that is not for the task
}

// view is what [TaskDirView] is made of. Paths are relative to the task's directory.
type view struct {
	tree     *os.File
	hidden   string
	links    []string
	writable map[string]*os.File
}

// gatherView returns the view that the live ones among mounts need, if any, and the other mounts.
func (n *Namespace) gatherView(h *Host, mounts []specs.Mount) (_ *view, others []specs.Mount, err error) {
	isLive := func(m specs.Mount) bool { return slices.Contains(m.Options, LiveOption) }
	if h == nil || h.TaskDir == nil || !slices.ContainsFunc(mounts, isLive) {
		return nil, mounts, nil
	}
	v := &view{hidden: h.TaskDir.Hidden, writable: map[string]*os.File{}}
	if v.tree, err = n.clone(h.TaskDir.Path, "ro"); err != nil {
		return nil, nil, fmt.Errorf("the task's directory: %w", err)
	}
	var placed []string
	for _, m := range order(mounts) {
		name := m.Destination[1:]
		inPlace := IsBind(m) && m.Source == filepath.Join(h.TaskDir.Path, name) && !Covers(placed, m.Destination)
		if inPlace {
			if v.writable[name], err = n.clone(m.Source, m.Options...); err != nil {
				return nil, nil, fmt.Errorf("mount %q at %q: %w", m.Source, m.Destination, err)
			}
		}
		if inPlace && isLive(m) {
			v.links = append(v.links, name)
		} else {
			others, placed = append(others, m), append(placed, m.Destination)
		}
	}
	return v, others, nil
}

// place puts the view and its links in a root. It returns those of files that no link replaces.
func (v *view) place(root string, files map[string]string) (map[string]string, error) {
	if err := errors.Join(attach(v.tree, filepath.Join(root, TaskDirView)), v.hide(filepath.Dir(root))); err != nil {
		return nil, err
	}
	for name, tree := range v.writable {
		if err := v.restore(name, tree); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
	}
	dir, err := os.OpenRoot(root)
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	files = maps.Clone(files)
	for _, name := range v.links {
		if err := errors.Join(dir.MkdirAll(path.Dir(name), 0o755), dir.Symlink(path.Join(TaskDirView, name), name)); err != nil {
			return nil, err
		}
		delete(files, "/"+name)
	}
	return files, nil
}

// hide covers the hidden directory with an empty one, which it makes in staging.
func (v *view) hide(staging string) error {
	hidden, err := nofollow.OpenAt(v.tree, v.hidden, unix.O_PATH|unix.O_DIRECTORY, 0)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	defer hidden.Close()
	empty, err := clone(filepath.Join(staging, "empty"), []string{CreateOption, "ro"})
	if err != nil {
		return err
	}
	defer empty.Close()
	return mountOver(empty, hidden)
}

// restore mounts an entry on itself, which undoes the view's being read-only. The kernel
// drops such a mount when the host renames another file over the entry.
func (v *view) restore(name string, tree *os.File) error {
	entry, err := nofollow.OpenAt(v.tree, name, unix.O_PATH, 0)
	if err != nil {
		return err
	}
	defer entry.Close()
	now, nowErr := entry.Stat()
	cloned, clonedErr := tree.Stat()
	if err := errors.Join(nowErr, clonedErr); err != nil || !os.SameFile(now, cloned) { // replaced already
		return err
	}
	return mountOver(tree, entry)
}
