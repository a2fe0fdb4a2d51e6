package sandbox

import (
	"cmp"
	"errors"
	"fmt"
	"os"

	"github.com/moby/sys/mountinfo"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"podns/internal/failpoint"
	"podns/netns"
)

// hostUTS is the uts namespace of those tasks that go by the host's name. In a group
// without a network, they can be siblings of tasks that go by the pod's.
const hostUTS = "uts-host"

// placement is where in its pod a task is to run.
type placement struct {
	namespaces []specs.LinuxNamespace // all but a shared pid namespace, which is the shim's to add
	hostname   string
	ownUTS     bool
	shm        []specs.Mount
}

// place pins those of the pod's namespaces that a task is the first to need.
func (p *pod) place(task *TaskSpec) (pl placement, err error) {
	settings := p.record.Settings
	join := func(kind specs.LinuxNamespaceType, path string) {
		pl.namespaces = append(pl.namespaces, specs.LinuxNamespace{Type: kind, Path: path})
	}
	switch task.Net {
	case InPod:
		join(specs.NetworkNamespace, p.net())
	case Private:
		join(specs.NetworkNamespace, "")
	}
	if task.PID != OnHost && !settings.SharesPIDs(task) {
		join(specs.PIDNamespace, "")
	}
	if task.CgroupNS != OnHost {
		join(specs.CgroupNamespace, "")
	}

	utsPath, err := p.placeUTS(task, &pl)
	if err != nil {
		return pl, err
	}
	if task.UTS != OnHost {
		join(specs.UTSNamespace, utsPath)
	}
	ipcPath, err := p.placeIPC(task, &pl)
	if task.IPC != OnHost {
		join(specs.IPCNamespace, ipcPath)
	}
	return pl, err
}

func (p *pod) placeUTS(task *TaskSpec, pl *placement) (path string, err error) {
	settings := p.record.Settings
	pl.hostname, path = cmp.Or(settings.Hostname, p.record.Hostname), p.inRun("uts")
	if task.UTS == OnHost || task.Net == OnHost && settings.Hostname == "" {
		if pl.hostname, err = os.Hostname(); err != nil {
			return "", err
		}
		path = p.inRun(hostUTS)
	}
	switch {
	case task.UTS == OnHost:
		return "", nil
	case task.UTS == Private || !settings.Share.UTS:
		pl.hostname, pl.ownUTS = cmp.Or(task.Hostname, pl.hostname), true
		return "", nil
	}
	return path, pin(netns.UTS, path, func() error { return unix.Sethostname([]byte(pl.hostname)) })
}

func (p *pod) placeIPC(task *TaskSpec, pl *placement) (path string, err error) {
	settings := p.record.Settings
	bind := func(source string) []specs.Mount {
		return []specs.Mount{{Type: "bind", Source: source, Destination: "/dev/shm", Options: []string{"rbind"}}}
	}
	switch {
	case task.NoShm:
		return "", nil
	case task.IPC == OnHost:
		pl.shm = bind("/dev/shm")
		return "", nil
	case task.IPC == Private || !settings.Share.IPC:
		pl.shm = []specs.Mount{{Type: "tmpfs", Source: "shm", Destination: "/dev/shm", Options: []string{
			"nosuid", "noexec", "nodev", "mode=1777", fmt.Sprint("size=", cmp.Or(task.ShmSize, settings.ShmSize)),
		}}}
		return "", nil
	}
	pl.shm, path = bind(p.inRun("shm")), p.inRun("ipc")
	if err := pin(netns.IPC, path, func() error { return nil }); err != nil {
		return "", err
	}
	return path, growShm(p.inRun("shm"), max(settings.ShmSize, task.ShmSize))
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
