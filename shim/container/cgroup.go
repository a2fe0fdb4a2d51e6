package container

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"strings"

	"github.com/opencontainers/cgroups"
	"github.com/opencontainers/cgroups/manager"
	"golang.org/x/sys/unix"
)

// Cgroup is a task's cgroup, which need not exist. It is the one sure way to reach
// a task's processes, also when their parent is gone: it never holds a stranger.
type Cgroup struct{ manager cgroups.Manager }

// OpenCgroup takes a path below the root of each hierarchy.
func OpenCgroup(path string) (*Cgroup, error) {
	if !filepath.IsAbs(path) || filepath.Clean(path) == "/" {
		return nil, fmt.Errorf("open cgroup %q: not a task's", path)
	}
	m, err := manager.New(&cgroups.Cgroup{Path: path, Resources: &cgroups.Resources{SkipDevices: true}})
	if err != nil {
		return nil, fmt.Errorf("open cgroup %q: %w", path, err)
	}
	return &Cgroup{m}, nil
}

// Pids lists the processes in the cgroup.
func (c *Cgroup) Pids() ([]int, error) {
	pids, err := c.manager.GetAllPids()
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENODEV) {
		return nil, nil
	}
	return pids, err
}

// Kill sends SIGKILL to every process in the cgroup.
func (c *Cgroup) Kill() error {
	if pids, err := c.Pids(); len(pids) == 0 {
		return err
	}
	// Under cgroup v1, frozen processes die only once thawed.
	defer func() { _ = c.manager.Freeze(cgroups.Thawed) }()
	if dir := c.manager.Path(""); dir != "" && cgroups.WriteFile(dir, "cgroup.kill", "1") == nil {
		return nil
	}
	// Frozen, they can neither fork nor exit and leave their pid to another.
	_ = c.manager.Freeze(cgroups.Frozen)
	pids, err := c.Pids()
	for _, pid := range pids {
		if pid > 0 { // zero stands for a process outside this pid namespace
			_ = unix.Kill(pid, unix.SIGKILL)
		}
	}
	return err
}

// Remove kills what is in the cgroup and removes it. Already gone counts as done.
func (c *Cgroup) Remove() error {
	if err := errors.Join(c.Kill(), c.manager.Destroy()); err != nil {
		return fmt.Errorf("remove cgroup: %w", err)
	}
	return nil
}

// Stats reads CPU and memory use.
func (c *Cgroup) Stats() (*cgroups.Stats, error) {
	return c.manager.Stats(&cgroups.StatsOptions{Controllers: cgroups.CPU | cgroups.Memory})
}

func (c *Cgroup) sawOOMKill() bool {
	count, err := c.manager.OOMKillCount()
	return err == nil && count > 0
}

// Cpuset is where a task belongs in cgroup v1's cpuset hierarchy. Nomad keeps one
// cgroup there for all tasks without reserved cores, and adjusts it as reservations
// come and go. libcontainer knows only one path for all hierarchies, and would
// remove it with the task, so processes move here just before their command starts.
type Cpuset struct {
	Dir  string `json:"dir,omitempty"`
	CPUs string `json:"cpus,omitempty"` // the task's reserved cores, if any
}

func (c Cpuset) join(pid int) error {
	if c.Dir == "" || !cgroups.PathExists(c.Dir) {
		return nil
	}
	var err error
	if c.CPUs != "" {
		err = errors.Join(c.inheritMems(), cgroups.WriteFile(c.Dir, "cpuset.cpus", c.CPUs))
	}
	if err := errors.Join(err, cgroups.WriteCgroupProc(c.Dir, pid)); err != nil {
		return fmt.Errorf("join cpuset: %w", err)
	}
	return nil
}

func (c Cpuset) inheritMems() error {
	if mems, err := cgroups.ReadFile(c.Dir, "cpuset.mems"); err != nil || strings.TrimSpace(mems) != "" {
		return err
	}
	mems, err := cgroups.ReadFile(filepath.Dir(c.Dir), "cpuset.mems")
	if err != nil {
		return err
	}
	return cgroups.WriteFile(c.Dir, "cpuset.mems", mems)
}
