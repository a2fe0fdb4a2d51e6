package container

import (
	"slices"

	"github.com/opencontainers/runc/libcontainer/configs"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"podns/internal/privilege"
	"podns/shim/stage"
)

// capabilities returns those that the stage starts with, and notes in plan those
// that the command is executed with. Root keeps the bounding set; others only the ambient one.
//
// Under no_new_privs, a file's capabilities count only as far as they are already permitted.
// So if lent is set, any user is permitted the bounding set up to that execve, as under
// docker. It is not effective, or the user could execute a file that is closed to it.
//
// Without no_new_privs, loading a seccomp filter takes SYS_ADMIN. The stage then
// borrows that, and SETPCAP to give it back.
func capabilities(process *specs.Process, lent bool, plan *stage.Plan) *configs.Capabilities {
	bounding, ambient := process.Capabilities.Bounding, process.Capabilities.Ambient
	effective, permitted, carried := ambient, ambient, ambient // the last, through the execve of the stage
	switch {
	case process.User.UID == 0:
		effective, permitted, carried, ambient = bounding, bounding, nil, nil
	case lent && process.NoNewPrivileges:
		permitted, carried = bounding, bounding
	}
	var borrowed []string
	if len(plan.Filter) > 0 && !process.NoNewPrivileges {
		borrowed = []string{"CAP_SYS_ADMIN", "CAP_SETPCAP"}
	}
	plan.Borrowed = privilege.Mask(borrowed) &^ privilege.Mask(bounding)
	plan.Effective, plan.Permitted, plan.Ambient = privilege.Mask(effective), privilege.Mask(permitted), privilege.Mask(ambient)
	return &configs.Capabilities{
		Bounding:    slices.Concat(bounding, borrowed),
		Permitted:   slices.Concat(permitted, borrowed),
		Effective:   effective,
		Inheritable: slices.Concat(carried, borrowed),
		Ambient:     slices.Concat(carried, borrowed),
	}
}

// inheritedMemlock is read before any start. On cgroup v2, the cgroups library lifts
// this process's limit to load a device filter, and later children would inherit that.
var inheritedMemlock = func() configs.Rlimit {
	var limit unix.Rlimit
	_ = unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) // fails only for an unknown limit
	return configs.Rlimit{Type: unix.RLIMIT_MEMLOCK, Soft: limit.Cur, Hard: limit.Max}
}()

func rlimits(limits []specs.POSIXRlimit) (all []configs.Rlimit) {
	if !slices.ContainsFunc(limits, func(limit specs.POSIXRlimit) bool { return limit.Type == "RLIMIT_MEMLOCK" }) {
		all = append(all, inheritedMemlock)
	}
	for _, limit := range limits {
		if number, known := privilege.Rlimits()[limit.Type]; known {
			all = append(all, configs.Rlimit{Type: number, Soft: limit.Soft, Hard: limit.Hard})
		}
	}
	return all
}
