package doctor

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/docker/go-units"
	"github.com/opencontainers/cgroups"
	"golang.org/x/sys/unix"

	"podns/cli/command"
	"podns/driver"
	"podns/internal/privilege"
)

func (e *exam) kernel() string {
	e.fail(driver.CheckProcess())
	if mode, err := os.ReadFile("/proc/self/status"); err == nil && !strings.Contains(string(mode), "\nSeccomp:") {
		e.notef(command.Fail, "this kernel has no seccomp: boot one with CONFIG_SECCOMP_FILTER")
	}
	if _, err := os.Stat("/proc/thread-self/children"); err != nil {
		e.notef(command.Warn, "this kernel does not list a thread's children, so a start that hangs cannot be killed: boot one with CONFIG_PROC_CHILDREN")
	}
	var name unix.Utsname
	e.fail(unix.Uname(&name))
	return "Linux " + unix.ByteSliceToString(name.Release[:])
}

func (e *exam) cgroups() string {
	const root = "/sys/fs/cgroup"
	version, needed := "v1", []string{"cpu", "cpuset", "memory", "pids", "devices", "freezer"}
	mount := func(controller string) string { return filepath.Join(root, controller) }
	has := func(controller string) bool { return cgroups.PathExists(mount(controller) + "/cgroup.procs") }
	if cgroups.IsCgroup2UnifiedMode() {
		listed, _ := os.ReadFile(root + "/cgroup.controllers")
		version, needed = "v2", needed[:4]
		mount = func(string) string { return root }
		has = func(controller string) bool { return slices.Contains(strings.Fields(string(listed)), controller) }
	}
	for _, controller := range needed {
		if !has(controller) {
			e.notef(command.Fail, "cgroup %s has no %s controller in %s: mount it, or enable it on the kernel's command line (cgroup_enable=%[2]s)", version, controller, root)
		} else if errors.Is(unix.Access(mount(controller), unix.W_OK), unix.EROFS) {
			e.notef(command.Fail, "%s is read-only: remount it for writing", mount(controller))
			break
		}
	}
	return version + ", with " + strings.Join(needed, ", ")
}

func (e *exam) landlock() string {
	if !privilege.WallSupported() {
		level := command.Warn
		if e.plugin.Share.PID {
			level = command.Fail
		}
		e.notef(level, "without Landlock ABI 2, pods can share pids only with podns_trace: boot Linux 5.19 or later, with landlock in lsm= if its command line has that")
	}
	return "tasks that share pids can be walled off"
}

func (e *exam) overlayfs() string {
	// This loads the module, as the first task would, and mounts nothing.
	if fd, err := unix.Fsopen("overlay", unix.FSOPEN_CLOEXEC); err != nil {
		e.notef(command.Fail, `tasks with an image need overlayfs: %v: run "modprobe overlay", or boot a kernel that has it`, err)
	} else {
		unix.Close(fd)
	}
	return "available"
}

func (e *exam) dataDir() string {
	const noSpace, lowSpace = 1 << 20, 256 << 20
	dir := e.plugin.DataDir
	var stat unix.Statfs_t
	err := unix.Statfs(dir, &stat)
	for parent := dir; errors.Is(err, fs.ErrNotExist); err = unix.Statfs(parent, &stat) { // the driver makes it
		parent = filepath.Dir(parent)
	}
	if err != nil {
		e.notef(command.Fail, "%s: %v: set the plugin's data_dir to a directory", dir, err)
		return ""
	}
	const remedy = "set the plugin's data_dir to a directory elsewhere"
	unfit := map[int64]string{
		unix.OVERLAYFS_SUPER_MAGIC: "overlayfs", unix.NFS_SUPER_MAGIC: "NFS", unix.FUSE_SUPER_MAGIC: "FUSE",
		unix.ECRYPTFS_SUPER_MAGIC: "eCryptfs", unix.SMB2_SUPER_MAGIC: "SMB", unix.V9FS_MAGIC: "9p",
	}
	if kind := unfit[stat.Type]; kind != "" {
		e.notef(command.Fail, "%s is on %s, which cannot hold the writable layer of an image: %s, such as on ext4 or XFS", dir, kind, remedy)
	}
	if stat.Flags&unix.ST_RDONLY != 0 {
		e.notef(command.Fail, "%s is on a read-only mount: remount it, or %s", dir, remedy)
	}
	if stat.Flags&unix.ST_NOEXEC != 0 {
		e.notef(command.Fail, "%s is on a noexec mount, and shims run from it: remount it with exec, or %s", dir, remedy)
	}
	free := float64(stat.Bavail) * float64(stat.Bsize)
	// Root may use the reserved blocks, and some file systems count no inodes.
	if float64(stat.Bfree)*float64(stat.Bsize) < noSpace || stat.Files > 0 && stat.Ffree == 0 {
		e.notef(command.Fail, `%s is full, with %s and %d inodes free: run "podns prune", or enlarge it`, dir, units.BytesSize(free), stat.Ffree)
	} else if free < lowSpace {
		e.notef(command.Warn, `%s has only %s free: run "podns prune", or enlarge it`, dir, units.BytesSize(free))
	}
	return fmt.Sprintf("%s, %s free", dir, units.BytesSize(free))
}
