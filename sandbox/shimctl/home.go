package shimctl

import (
	"fmt"
	"os"
	"time"

	"github.com/opencontainers/cgroups"
	"github.com/opencontainers/cgroups/manager"
	"github.com/opencontainers/cgroups/systemd"
)

// A home is where shims live among the cgroups. It is outside the agent's, which may be
// killed whole, and outside Nomad's tree, whose cgroups Nomad kills when their tasks end.
type home interface {
	// admit moves a shim there, unless it is there already.
	admit(podID string, pid int) error
}

func findHome(maxStop time.Duration) (home, error) {
	// An agent in a container may see the host's /run, but its pids mean nothing there.
	if first, _ := os.ReadFile("/proc/1/comm"); string(first) == "systemd\n" && systemd.IsRunningSystemd() {
		return newScopes(maxStop), nil
	}
	shared := sharedCgroup("/podns")
	if cgroups.IsCgroup2UnifiedMode() {
		shared = "/podns.slice"
	}
	const noProcess = -1
	return shared, shared.admit("", noProcess)
}

// sharedCgroup is the path of one cgroup for all shims.
type sharedCgroup string

func (path sharedCgroup) admit(_ string, pid int) error {
	group, err := manager.New(&cgroups.Cgroup{Path: string(path), Resources: &cgroups.Resources{}})
	if err == nil {
		err = group.Apply(pid)
	}
	if err != nil {
		return fmt.Errorf("use the cgroup %q: %w", path, err)
	}
	return nil
}
