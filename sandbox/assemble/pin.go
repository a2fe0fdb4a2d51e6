package assemble

import (
	"errors"
	"fmt"
	"io/fs"
	"os"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"podns/internal/failpoint"
	"podns/netns"
	"podns/sandbox/spec"
	"podns/sandbox/store"
)

// pinAll makes those of a pod's namespaces that a task is the first to need.
func pinAll(files store.Pod, place spec.Place) error {
	if place.UTS != "" {
		if err := pin(netns.UTS, files.Pin(place.UTS), func() error { return unix.Sethostname([]byte(place.Hostname)) }); err != nil {
			return err
		}
	}
	if place.IPC == "" {
		return nil
	}
	if err := pin(netns.IPC, files.Pin(place.IPC), func() error { return nil }); err != nil {
		return err
	}
	return growShm(files.Pin(spec.ShmPin), place.ShmSize)
}

// Unpin removes all that [Node.Task] has mounted for a pod.
func Unpin(files store.Pod) (errs error) {
	for _, pin := range []spec.Pin{spec.IPCPin, spec.UTSPin, spec.HostUTSPin} {
		errs = errors.Join(errs, netns.Remove(files.Pin(pin)))
	}
	shm := files.Pin(spec.ShmPin)
	if err := unix.Unmount(shm, unix.MNT_DETACH); err != nil && !errors.Is(err, unix.EINVAL) && !errors.Is(err, unix.ENOENT) {
		errs = errors.Join(errs, &fs.PathError{Op: "unmount", Path: shm, Err: err})
	}
	return errs
}

// pin makes and prepares a namespace at path, unless one is there.
func pin(kind netns.Kind, path string, prepare func() error) error {
	if _, err := netns.Inode(path); !errors.Is(err, netns.ErrGone) {
		return err
	}
	if err := netns.Remove(path); err != nil {
		return err
	}
	defer failpoint.Hit("pod.pinned-" + string(kind))
	return netns.Unshare(kind, func() error {
		if err := prepare(); err != nil {
			return fmt.Errorf("prepare %s namespace: %w", kind, err)
		}
		return netns.Pin(kind.Current(), path)
	})
}

// growShm mounts the pod's /dev/shm, or enlarges it to size.
func growShm(dir string, size int64) error {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	mounted, err := mountinfo.Mounted(dir)
	if err != nil {
		return err
	}
	flags := uintptr(unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC)
	if mounted {
		var now unix.Statfs_t
		if err := unix.Statfs(dir, &now); err != nil || int64(now.Blocks)*now.Bsize >= size {
			return err
		}
		flags |= unix.MS_REMOUNT
	}
	if err := unix.Mount("shm", dir, "tmpfs", flags, fmt.Sprint("mode=1777,size=", size)); err != nil {
		return fmt.Errorf("mount the pod's /dev/shm: %w", err)
	}
	failpoint.Hit("pod.shm")
	return nil
}
