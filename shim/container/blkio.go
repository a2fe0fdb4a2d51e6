package container

import (
	"sync"

	"github.com/opencontainers/cgroups"
	"github.com/opencontainers/cgroups/fs"
)

// settleBlkio comes before any start. At its first Set, the manager of cgroup v1 notes the
// names of the blkio weight files in a global, without a lock, so two tasks would race for it.
// This Set has no cgroup and no limits, and podns sets no weight that the names would matter for.
var settleBlkio = sync.OnceFunc(func() {
	none := &cgroups.Resources{SkipDevices: true}
	if m, err := fs.NewManager(&cgroups.Cgroup{Resources: none}, map[string]string{}); err == nil {
		_ = m.Set(none)
	}
})
