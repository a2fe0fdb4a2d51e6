package container

import (
	"errors"
	"fmt"
	"path/filepath"
	"strings"

	"github.com/opencontainers/cgroups"

	"podns/shim/api"
)

// useNomadsCpuset takes cgroup v1's cpuset hierarchy away from libcontainer, if Nomad
// has a place there for the task. libcontainer has no setting for that, but hands out
// its own map of paths. Its processes then stay in the cpuset that they are born in.
func (c *Container) useNomadsCpuset() error {
	if !cgroups.PathExists(c.spec.Cpuset.Dir) {
		c.spec.Cpuset = api.Cpuset{}
		return nil
	}
	state, err := c.inner.State()
	if err == nil {
		delete(state.CgroupPaths, "cpuset")
	}
	return err
}

// joinCpuset moves the calling thread for good. A child inherits the thread's cpuset, and
// so is there before it makes its cgroup namespace, which shows that cpuset as the root.
func joinCpuset(c api.Cpuset) error {
	if c.Dir == "" {
		return nil
	}
	var err error
	if c.CPUs != "" {
		err = errors.Join(inheritMems(c), cgroups.WriteFile(c.Dir, "cpuset.cpus", c.CPUs))
	}
	if err := errors.Join(err, cgroups.WriteFile(c.Dir, "tasks", "0")); err != nil {
		return fmt.Errorf("join cpuset: %w", err)
	}
	return nil
}

func inheritMems(c api.Cpuset) error {
	if mems, err := cgroups.ReadFile(c.Dir, "cpuset.mems"); err != nil || strings.TrimSpace(mems) != "" {
		return err
	}
	mems, err := cgroups.ReadFile(filepath.Dir(c.Dir), "cpuset.mems")
	if err != nil {
		return err
	}
	return cgroups.WriteFile(c.Dir, "cpuset.mems", mems)
}
