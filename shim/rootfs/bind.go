package rootfs

import (
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"podns/internal/nofollow"
	"podns/shim/api"
)

// clone returns a detached copy of the mounts at source.
func clone(source string, options []string) (tree *os.File, err error) {
	var file *os.File
	if slices.Contains(options, api.CreateOption) {
		file, err = nofollow.MkdirAll(source)
	} else {
		file, err = nofollow.Open(source, unix.O_PATH)
	}
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return cloneFile(file, options)
}

// cloneFile applies options to every mount of the copy: read-only means all of it.
func cloneFile(file *os.File, options []string) (*os.File, error) {
	flags := uint(unix.OPEN_TREE_CLONE | unix.OPEN_TREE_CLOEXEC | unix.AT_EMPTY_PATH | unix.AT_RECURSIVE)
	attr := unix.MountAttr{Propagation: unix.MS_PRIVATE}
	for _, option := range options {
		switch option {
		case "bind":
			flags &^= unix.AT_RECURSIVE
		case "ro":
			attr.Attr_set |= unix.MOUNT_ATTR_RDONLY
		case "nosuid":
			attr.Attr_set |= unix.MOUNT_ATTR_NOSUID
		case "nodev":
			attr.Attr_set |= unix.MOUNT_ATTR_NODEV
		case "noexec":
			attr.Attr_set |= unix.MOUNT_ATTR_NOEXEC
		case "slave", "rslave":
			attr.Propagation = unix.MS_SLAVE
		case "shared", "rshared":
			attr.Propagation = unix.MS_SHARED
		}
	}
	fd, err := unix.OpenTree(int(file.Fd()), "", flags)
	if err != nil {
		return nil, os.NewSyscallError("open_tree", err)
	}
	tree := os.NewFile(uintptr(fd), file.Name())
	if err := unix.MountSetattr(fd, "", unix.AT_EMPTY_PATH|unix.AT_RECURSIVE, &attr); err != nil {
		tree.Close()
		return nil, os.NewSyscallError("mount_setattr", err)
	}
	return tree, nil
}

// protect applies any [api.ProtectOption] to a tree that has been attached.
func protect(tree *os.File, options []string) error {
	for _, option := range options {
		name, ok := strings.CutPrefix(option, api.ProtectOption)
		if !ok {
			continue
		}
		dir, err := nofollow.OpenAt(tree, name, unix.O_PATH|unix.O_DIRECTORY, 0)
		if err != nil {
			return err
		}
		defer dir.Close()
		cover, err := cloneFile(dir, []string{"ro"})
		if err != nil {
			return err
		}
		defer cover.Close()
		if err := mountOver(cover, dir); err != nil {
			return err
		}
	}
	return nil
}

// mountOver mounts a tree on a file that is already open, so that no name is looked up.
func mountOver(tree, target *os.File) error {
	const flags = unix.MOVE_MOUNT_F_EMPTY_PATH | unix.MOVE_MOUNT_T_EMPTY_PATH
	return os.NewSyscallError("move_mount", unix.MoveMount(int(tree.Fd()), "", int(target.Fd()), "", flags))
}

// attach mounts a tree at target, a new name in a directory that only podns writes.
func attach(tree *os.File, target string) error {
	info, err := tree.Stat()
	if err != nil {
		return err
	}
	if info.IsDir() {
		err = unix.Mkdir(target, 0o755)
	} else {
		err = unix.Mknod(target, unix.S_IFREG|0o644, 0)
	}
	if err != nil {
		return &os.PathError{Op: "create", Path: target, Err: err}
	}
	return os.NewSyscallError("move_mount", unix.MoveMount(int(tree.Fd()), "", unix.AT_FDCWD, target, unix.MOVE_MOUNT_F_EMPTY_PATH))
}
