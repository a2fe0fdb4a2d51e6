package container

import (
	"bytes"
	"errors"
	"io"
	"io/fs"
	"os"
	"slices"

	"github.com/moby/sys/user"
	"github.com/opencontainers/runtime-spec/specs-go"

	"podns/internal/final"
	"podns/shim/api"
	"podns/shim/rootfs"
)

// resolveUser fills in the process's ids and HOME as docker does.
func resolveUser(u api.User, root *rootfs.Namespace, process *specs.Process) error {
	passwd, err := readDatabase(root.Open, "/etc/passwd")
	if err != nil {
		return err
	}
	group, err := readDatabase(root.Open, "/etc/group")
	if err != nil {
		return err
	}
	found, err := user.GetExecUser(u.Name, nil, bytes.NewReader(passwd), bytes.NewReader(group))
	if err != nil {
		return final.Errorf("user %q is not in the image: %w: name one that is, or give a numeric uid:gid", u.Name, err)
	}
	added, err := user.GetAdditionalGroups(u.Groups, bytes.NewReader(group))
	if err != nil {
		return final.Errorf("group_add: %w: name a group that is in the image, or give a number", err)
	}
	process.User.UID, process.User.GID = uint32(found.Uid), uint32(found.Gid)
	for _, gid := range slices.Concat([]int{found.Gid}, found.Sgids, added) {
		if !slices.Contains(process.User.AdditionalGids, uint32(gid)) {
			process.User.AdditionalGids = append(process.User.AdditionalGids, uint32(gid))
		}
	}
	// A negative or huge id in the image's files would wrap, perhaps to root.
	const maxID = 1<<31 - 1
	if min(found.Uid, found.Gid) < 0 || max(found.Uid, found.Gid) > maxID {
		return final.Errorf("user %q has the ids %d:%d, which are out of range", u.Name, found.Uid, found.Gid)
	}
	process.Env = slices.DeleteFunc(process.Env, func(entry string) bool { return entry == "HOME=" })
	if lookupEnv(process.Env, "HOME") == "" {
		process.Env = append(process.Env, "HOME="+home(root, found.Uid))
	}
	return nil
}

// home is looked up as runc does it: by uid, and in any file that the job mounts over the image's.
func home(root *rootfs.Namespace, uid int) string {
	passwd, _ := readDatabase(root.OpenMounted, "/etc/passwd") // an unreadable one names no home
	users, _ := user.ParsePasswdFilter(bytes.NewReader(passwd), func(u user.User) bool { return u.Uid == uid })
	if len(users) == 0 {
		return "/"
	}
	return users[0].Home
}

func readDatabase(open func(string, fs.FileMode) (*os.File, error), path string) ([]byte, error) {
	const maxSize = 10 << 20
	file, err := open(path, 0)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, final.Mark(err)
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, maxSize+1))
	if len(data) > maxSize {
		return nil, final.Errorf("the image's %s is larger than 10 MiB", path)
	}
	return data, err
}
