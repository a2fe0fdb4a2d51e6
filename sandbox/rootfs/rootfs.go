// Package rootfs builds what a task will see as "/", from the host's system
// directories or from an image's layers.
//
// It works in a new mount namespace, which libcontainer then joins and finishes.
// Nothing is ever mounted on the host, so no crash can leave a mount behind, and
// no removal of a directory can descend into one.
package rootfs

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"podns/netns"
)

// Spec describes a root filesystem: exactly one of Host and Image.
type Spec struct {
	Host  *Host  `json:"host,omitempty"`
	Image *Image `json:"image,omitempty"`
	// Files are mounted over the root, by path. They live in memory and end with the task.
	Files         map[string]string `json:"files,omitempty"`
	ReadonlyFiles bool              `json:"readonly_files,omitempty"`
}

// Namespace is a prepared mount namespace. It lasts until Close, or while a process is in it.
type Namespace struct {
	// Root is the root filesystem. Its name is its path in the namespace.
	Root *os.File
	// Mounts are to be made under Root, in this order.
	Mounts []specs.Mount

	handle *os.File
	dir    string
	staged int
}

// Prepare builds a root filesystem under dir, an empty directory that stays empty
// on the host. Of mounts with one destination the last wins. Sources of bind mounts
// must be free of symbolic links, and are pinned before this returns.
func Prepare(dir string, spec Spec, mounts []specs.Mount) (_ *Namespace, err error) {
	n := &Namespace{dir: dir}
	defer func() {
		if err != nil {
			n.Close()
		}
	}()
	// Cloned here, while they still share the host's propagation.
	trees := make([]*os.File, len(mounts))
	for i, m := range mounts {
		if IsBind(m) {
			if trees[i], err = clone(m.Source, m.Options); err != nil {
				return nil, fmt.Errorf("mount %q at %q: %w", m.Source, m.Destination, err)
			}
			defer trees[i].Close()
		}
	}
	err = netns.Unshare(netns.Mount, func() error {
		if err := n.build(spec); err != nil {
			return err
		}
		for i, m := range mounts {
			if trees[i] == nil {
				n.Mounts = append(n.Mounts, m)
			} else if err := n.stage(trees[i], m.Destination); err != nil {
				return err
			}
		}
		n.handle, err = os.Open(netns.Mount.Current())
		return err
	})
	n.Mounts = order(n.Mounts)
	return n, err
}

func (n *Namespace) build(spec Spec) (err error) {
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_SLAVE, ""); err != nil {
		return fmt.Errorf("detach from the host's mounts: %w", err)
	}
	if err := unix.Mount("tmpfs", n.dir, "tmpfs", unix.MS_NOSUID|unix.MS_NODEV, "mode=755,size=4m"); err != nil {
		return fmt.Errorf("mount tmpfs on %q: %w", n.dir, err)
	}
	root := filepath.Join(n.dir, RootName)
	if err := os.Mkdir(root, 0o755); err != nil {
		return err
	}
	switch {
	case spec.Image != nil:
		err = spec.Image.mount(root)
	case spec.Host != nil:
		err = spec.Host.mount(root)
	default:
		err = errors.New("no root filesystem is described")
	}
	if err != nil {
		return err
	}
	if n.Root, err = os.OpenFile(root, unix.O_PATH|unix.O_DIRECTORY, 0); err != nil {
		return err
	}
	if spec.Image != nil {
		if err := spec.Image.stageVolumes(n); err != nil {
			return err
		}
	}
	return n.stageFiles(spec)
}

// RootName is the root's name in the directory given to [Prepare]. libcontainer
// wants an empty directory of that name on the host as well.
const RootName = "root"

func (n *Namespace) stageFiles(spec Spec) error {
	options := []string{"bind"}
	if spec.ReadonlyFiles {
		options = append(options, "ro")
	}
	for _, destination := range slices.Sorted(maps.Keys(spec.Files)) {
		source := n.nextSource()
		if err := os.WriteFile(source, []byte(spec.Files[destination]), 0o644); err != nil {
			return fmt.Errorf("write %s: %w", destination, err)
		}
		n.Mounts = append(n.Mounts, specs.Mount{Type: "bind", Source: source, Destination: destination, Options: options})
	}
	return nil
}

// stage attaches a tree where libcontainer can find it. Resolving the destination,
// in a root that may be hostile, is left to libcontainer.
func (n *Namespace) stage(tree *os.File, destination string) error {
	source := n.nextSource()
	if err := attach(tree, source); err != nil {
		return fmt.Errorf("mount %q: %w", destination, err)
	}
	n.Mounts = append(n.Mounts, specs.Mount{Type: "bind", Source: source, Destination: destination, Options: []string{"rbind"}})
	return nil
}

func (n *Namespace) nextSource() string {
	n.staged++
	return filepath.Join(n.dir, strconv.Itoa(n.staged))
}

// order drops mounts that a later one replaces, and puts parents before children.
func order(mounts []specs.Mount) (kept []specs.Mount) {
	for _, m := range mounts {
		m.Destination = path.Join("/", m.Destination)
		kept = slices.DeleteFunc(kept, func(earlier specs.Mount) bool {
			// Another /dev brings its own pts, shm and mqueue.
			return earlier.Destination == m.Destination ||
				m.Destination == "/dev" && IsBind(m) && strings.HasPrefix(earlier.Destination, "/dev/")
		})
		kept = append(kept, m)
	}
	slices.SortStableFunc(kept, func(a, b specs.Mount) int {
		return cmp.Compare(strings.Count(a.Destination, "/"), strings.Count(b.Destination, "/"))
	})
	return kept
}

// Path is where another process can open the namespace.
func (n *Namespace) Path() string { return fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), n.handle.Fd()) }

// Close lets go of the namespace.
func (n *Namespace) Close() {
	n.Root.Close()
	n.handle.Close()
}
