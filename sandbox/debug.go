package sandbox

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"podns/cni"
	"podns/internal/cgroup"
	"podns/internal/rmtree"
	"podns/netns"
	"podns/sandbox/shimctl"
	"podns/shim/api"
)

// Debug is a throwaway task that an operator's process, not the pod's manager, runs in a pod.
//
// Its record is its scratch directory, <Data>/debug/<pod id>.<random>, which that
// process keeps locked. Once the lock is free, [Dirs.SweepDebug] removes the rest.
type Debug struct {
	pod  *pod
	name string
	lock *os.File
}

// DebugSpec describes a debug task. It runs as root, and has the pod's /alloc.
type DebugSpec struct {
	Root      api.Root
	Args, Env []string
	Terminal  bool
	// Task is the one whose pid namespace to join. Without it, that is the pod's if
	// the pod shares pids, and otherwise a new one.
	Task string
}

func (d Dirs) debugDir() string { return filepath.Join(d.Data, "debug") }

// ReserveDebug records a debug task. From then on, the caller may acquire things
// under [Debug.Holder]. It needs the Dirs, Domain, CatalogSocket and Release of opts.
func ReserveDebug(opts Options, podID string) (*Debug, error) {
	p, err := view(opts, podID)
	if err != nil {
		return nil, err
	}
	if p.record.Settings == nil || !p.shim.Running() {
		return nil, fmt.Errorf("pod %q has no running shim: wait until one of its tasks has started", podID)
	}
	if err := os.MkdirAll(opts.debugDir(), 0o700); err != nil {
		return nil, err
	}
	// Until the new directory is locked, a sweep would take it for abandoned.
	parent, err := flock(opts.debugDir(), unix.LOCK_SH)
	if err != nil {
		return nil, err
	}
	defer parent.Close()
	d := &Debug{pod: p, name: podID + "." + strings.ToLower(rand.Text()[:8])}
	if err := os.Mkdir(d.scratch(), 0o700); err != nil {
		return nil, err
	}
	if d.lock, err = flock(d.scratch(), unix.LOCK_EX); err != nil {
		return nil, err
	}
	return d, nil
}

// Holder names the task to those who keep something for it. See [Options.Release].
func (d *Debug) Holder() string { return "debug/" + d.name }

func (d *Debug) scratch() string { return filepath.Join(d.pod.m.debugDir(), d.name) }

// key has a dot, which no other task's has.
func (d *Debug) key() string { return "debug" + filepath.Ext(d.name) }

// cgroup is not beneath the shims', which holds processes and so on cgroup v2 can have no children.
func (d *Debug) cgroup() string { return "/podns-" + d.key() }

// Run starts the task, which is killed if ctx ends or this process does.
func (d *Debug) Run(ctx context.Context, debug DebugSpec) (*shimctl.Session, error) {
	p := d.pod
	p.record.Settings.Trace = true // in this view alone: the pod's tasks keep their walls
	spec, interfaces, err := d.taskSpec(debug)
	if err != nil {
		return nil, err
	}
	task, err := p.describe(d.key(), spec, interfaces)
	if err != nil {
		return nil, err
	}
	if image := task.Container.Root.Image; image != nil {
		image.Scratch = d.scratch()
	}
	if debug.Task != "" {
		namespace, err := p.openPIDNamespace(debug.Task)
		if err != nil {
			return nil, err
		}
		defer namespace.Close()
		linux, path := task.Container.OCI.Linux, fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), namespace.Fd())
		linux.Namespaces = append(linux.Namespaces, specs.LinuxNamespace{Type: specs.PIDNamespace, Path: path})
	}
	return p.shim.Run(ctx, d.key(), task)
}

func (d *Debug) taskSpec(debug DebugSpec) (spec *TaskSpec, interfaces []cni.Interface, err error) {
	p := d.pod
	spec = &TaskSpec{
		Root: debug.Root, ReadonlyRoot: debug.Root.Image == nil,
		Args: debug.Args, Env: debug.Env, Terminal: debug.Terminal,
		Security: Security{Capabilities: append(DefaultCapabilities(), "CAP_NET_RAW", "CAP_SYS_PTRACE"), NoNewPrivileges: true},
		Cgroup:   d.cgroup(),
		Net:      OnHost,
		Mounts: []specs.Mount{
			{Type: "bind", Source: filepath.Join(p.record.AllocDir, "alloc"), Destination: "/alloc", Options: []string{"rbind", api.ProtectOption + "logs"}},
		},
	}
	if spec.ReadonlyRoot {
		spec.Mounts = append(spec.Mounts, specs.Mount{Type: "tmpfs", Source: "tmpfs", Destination: "/tmp", Options: []string{"nosuid", "nodev", "mode=1777"}})
	}
	if debug.Task != "" {
		spec.PID = OnHost // which asks for no namespace, so that Run can name one
	}
	if p.wired() {
		spec.Net, spec.Capabilities = InPod, append(spec.Capabilities, "CAP_NET_ADMIN")
		if interfaces, err = cni.Interfaces(p.net()); err != nil {
			return nil, nil, err
		}
	}
	// Only the pod's manager may pin a namespace, so one that no task has needed stays private.
	uts := "uts"
	if spec.Net == OnHost && p.record.Settings.Hostname == "" {
		uts = hostUTS
	}
	for name, mode := range map[string]*Mode{"ipc": &spec.IPC, uts: &spec.UTS} {
		if _, err := netns.Inode(p.inRun(name)); err != nil {
			*mode = Private
		}
	}
	return spec, interfaces, nil
}

func (p *pod) openPIDNamespace(name string) (*os.File, error) {
	if t := p.tasks[key(name)]; t != nil {
		// Looking in the cgroup afterwards shows that the pid was not a stranger's by now.
		if namespace, err := os.Open(fmt.Sprintf("/proc/%d/ns/pid", t.record.Pid)); err == nil {
			if pids, _ := t.pids(); slices.Contains(pids, t.record.Pid) {
				return namespace, nil
			}
			namespace.Close()
		}
	}
	return nil, fmt.Errorf("task %q is not running in pod %q: \"podns ps\" lists those that are", name, p.id)
}

// Close ends the task and releases all that it had. If it fails, a sweep tries again.
func (d *Debug) Close() error {
	defer d.lock.Close()
	// Without an answer from the shim, the cgroup is still the sure way to its processes.
	_ = d.pod.shim.Remove(d.key())
	group, err := cgroup.Open(d.cgroup())
	if err == nil {
		err = group.Remove()
	}
	if err == nil {
		err = d.pod.m.Release(d.Holder())
	}
	if err == nil {
		err = rmtree.Remove(d.scratch())
	}
	if err != nil {
		return fmt.Errorf("remove debug task %q: %w", d.name, err)
	}
	return nil
}

// SweepDebug removes what is left of debug tasks whose operator's process was killed.
func (d Dirs) SweepDebug(release func(holder string) error) error {
	abandoned, err := lockAbandoned(&Manager{Options: Options{Dirs: d, Release: release}})
	for _, debug := range abandoned {
		err = errors.Join(err, debug.Close())
	}
	return err
}

// DebugHolders returns the [Debug.Holder] of each debug task: those that are in use,
// and those that await a sweep.
func (d Dirs) DebugHolders() (live, abandoned []string, err error) {
	names, err := list(d.debugDir())
	for _, name := range names {
		holder := (&Debug{name: name}).Holder()
		if lock, err := flock(filepath.Join(d.debugDir(), name), unix.LOCK_SH|unix.LOCK_NB); err != nil {
			live = append(live, holder)
		} else {
			abandoned = append(abandoned, holder)
			lock.Close()
		}
	}
	return live, abandoned, err
}

func lockAbandoned(m *Manager) (abandoned []*Debug, err error) {
	names, err := list(m.debugDir())
	if len(names) == 0 {
		return nil, err
	}
	parent, err := flock(m.debugDir(), unix.LOCK_EX)
	if err != nil {
		return nil, err
	}
	defer parent.Close()
	for _, name := range names {
		podID, _, _ := strings.Cut(name, ".")
		d := &Debug{pod: newPod(m, podID), name: name}
		if d.lock, err = flock(d.scratch(), unix.LOCK_EX|unix.LOCK_NB); err == nil {
			abandoned = append(abandoned, d)
		}
	}
	return abandoned, nil
}

func flock(dir string, how int) (*os.File, error) {
	file, err := os.Open(dir)
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(file.Fd()), how); err != nil {
		file.Close()
		return nil, fmt.Errorf("lock %q: %w", dir, err)
	}
	return file, nil
}
