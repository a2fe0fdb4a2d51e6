package rootfs

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"

	securejoin "github.com/cyphar/filepath-securejoin"
	"golang.org/x/sys/unix"

	"podns/internal/nofollow"
)

// Image is a writable overlay on an image's layers. Nothing is copied.
type Image struct {
	Layers  []string `json:"layers"`  // topmost first, all in one directory
	Scratch string   `json:"scratch"` // an empty directory for what the task writes
	Volumes []string `json:"volumes,omitempty"`
}

func (im *Image) mount(root string) error {
	upper, work := filepath.Join(im.Scratch, "upper"), filepath.Join(im.Scratch, "work")
	// An overlay's root takes its mode from the upper directory.
	if err := errors.Join(os.Mkdir(upper, 0o755), os.Mkdir(work, 0o700)); err != nil {
		return err
	}
	// Options must fit in a page, hence relative names. This thread's working
	// directory is its own, as its mount namespace is.
	if err := unix.Chdir(filepath.Dir(im.Layers[0])); err != nil {
		return fmt.Errorf("image layers: %w", err)
	}
	escape := strings.NewReplacer(`\`, `\\`, ",", `\,`, ":", `\:`).Replace
	lower := make([]string, len(im.Layers))
	for i, layer := range im.Layers {
		lower[i] = escape(filepath.Base(layer))
	}
	// A root never outlives its task, so it is volatile: otherwise each stop would
	// wait for the whole disk to be synced.
	options := "volatile,index=off,upperdir=" + escape(upper) + ",workdir=" + escape(work) + ",lowerdir=" + strings.Join(lower, ":")
	if err := unix.Mount("overlay", root, "overlay", 0, options); err != nil {
		return fmt.Errorf("mount the image: %w: the kernel needs overlayfs, and data_dir a filesystem that can hold its upper layer, such as ext4 or xfs", err)
	}
	return clearEtc(root)
}

// clearEtc removes links and directories from where every task has a file mounted, as
// docker does: a link may lead where nothing can be. No task can race with this yet.
func clearEtc(root string) error {
	etc, err := securejoin.SecureJoin(root, "etc")
	if err != nil {
		return fmt.Errorf("the image's /etc: %w", err)
	}
	for _, name := range []string{"hostname", "hosts", "resolv.conf"} {
		path := filepath.Join(etc, name)
		if info, err := os.Lstat(path); err == nil && !info.Mode().IsRegular() {
			if err := os.RemoveAll(path); err != nil {
				return fmt.Errorf("replace the image's /etc/%s: %w", name, err)
			}
		}
	}
	return nil
}

// stageVolumes gives each VOLUME a mount of its own, which stays writable under a
// read-only root. One that is empty in the image is a plain directory, as in docker.
// One with content is that part of the overlay, where docker would copy it.
func (im *Image) stageVolumes(n *Namespace) error {
	for i, volume := range im.Volumes {
		tree, err := im.volume(n, volume, filepath.Join(im.Scratch, "volume"+strconv.Itoa(i)))
		if err != nil {
			return fmt.Errorf("volume %q: %w", volume, err)
		}
		if err := errors.Join(n.stage(tree, volume), tree.Close()); err != nil {
			return err
		}
	}
	return nil
}

func (im *Image) volume(n *Namespace, volume, plain string) (*os.File, error) {
	dir, err := n.Open(volume, fs.ModeDir)
	if errors.Is(err, fs.ErrNotExist) {
		return clone(plain, []string{CreateOption})
	} else if err != nil {
		return nil, err
	}
	defer dir.Close()
	if names, _ := dir.Readdirnames(1); len(names) > 0 {
		return cloneFile(dir, nil)
	}
	info, err := dir.Stat()
	if err == nil {
		err = mkdirLike(plain, info)
	}
	if err != nil {
		return nil, err
	}
	return clone(plain, nil)
}

func mkdirLike(path string, model fs.FileInfo) error {
	if err := os.Mkdir(path, 0o700); err != nil {
		return err
	}
	owner := model.Sys().(*syscall.Stat_t)
	return errors.Join(os.Chown(path, int(owner.Uid), int(owner.Gid)), os.Chmod(path, model.Mode()))
}

// Open reads a file of the given type from the root, resolving links as the task would.
func (n *Namespace) Open(path string, kind fs.FileMode) (*os.File, error) {
	how := unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_IN_ROOT | unix.RESOLVE_NO_MAGICLINKS}
	fd, err := -1, error(unix.EAGAIN)
	// EAGAIN: something was renamed or mounted, anywhere, while ".." was resolved.
	for try := 0; errors.Is(err, unix.EAGAIN) && try < 1000; try++ {
		fd, err = unix.Openat2(int(n.Root.Fd()), path, &how)
	}
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	handle := os.NewFile(uintptr(fd), path)
	defer handle.Close()
	return nofollow.Reopen(handle, kind, unix.O_RDONLY)
}
