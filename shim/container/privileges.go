package container

import (
	"slices"
	"strings"

	"github.com/moby/sys/capability"
	"github.com/opencontainers/runc/libcontainer/configs"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"podns/shim/stage"
)

// KnownCapabilities lists every capability by its OCI name, such as CAP_KILL.
func KnownCapabilities() (names []string) {
	for _, c := range capability.ListKnown() {
		names = append(names, capName(c))
	}
	return names
}

// HeldCapabilities lists those that this process has, and so can give.
func HeldCapabilities() (names []string) {
	for _, c := range capability.ListKnown() {
		if held, _ := capability.GetBound(c); held {
			names = append(names, capName(c))
		}
	}
	return names
}

func capName(c capability.Cap) string { return "CAP_" + strings.ToUpper(c.String()) }

func capMask(names []string) (mask uint64) {
	for _, c := range capability.ListKnown() {
		if slices.Contains(names, capName(c)) {
			mask |= 1 << c
		}
	}
	return mask
}

// capabilities returns those that the stage starts with, and notes in plan those
// that the command does. Root has the bounding set; others only the ambient one.
//
// Without no_new_privs, loading a seccomp filter takes SYS_ADMIN. The stage then
// borrows that, and SETPCAP to give it back.
func capabilities(process *specs.Process, plan *stage.Plan) *configs.Capabilities {
	bounding, ambient := process.Capabilities.Bounding, process.Capabilities.Ambient
	permitted := ambient
	if process.User.UID == 0 {
		permitted, ambient = bounding, nil
	}
	var borrowed []string
	if len(plan.Filter) > 0 && !process.NoNewPrivileges {
		borrowed = []string{"CAP_SYS_ADMIN", "CAP_SETPCAP"}
	}
	plan.Borrowed = capMask(borrowed) &^ capMask(bounding)
	plan.Permitted, plan.Ambient = capMask(permitted), capMask(ambient)
	return &configs.Capabilities{
		Bounding:    slices.Concat(bounding, borrowed),
		Permitted:   slices.Concat(permitted, borrowed),
		Effective:   permitted,
		Inheritable: slices.Concat(ambient, borrowed),
		Ambient:     slices.Concat(ambient, borrowed),
	}
}

// Rlimits maps the OCI names of resource limits to their numbers.
func Rlimits() map[string]int {
	return map[string]int{
		"RLIMIT_AS": unix.RLIMIT_AS, "RLIMIT_CORE": unix.RLIMIT_CORE, "RLIMIT_CPU": unix.RLIMIT_CPU,
		"RLIMIT_DATA": unix.RLIMIT_DATA, "RLIMIT_FSIZE": unix.RLIMIT_FSIZE, "RLIMIT_LOCKS": unix.RLIMIT_LOCKS,
		"RLIMIT_MEMLOCK": unix.RLIMIT_MEMLOCK, "RLIMIT_MSGQUEUE": unix.RLIMIT_MSGQUEUE, "RLIMIT_NICE": unix.RLIMIT_NICE,
		"RLIMIT_NOFILE": unix.RLIMIT_NOFILE, "RLIMIT_NPROC": unix.RLIMIT_NPROC, "RLIMIT_RSS": unix.RLIMIT_RSS,
		"RLIMIT_RTPRIO": unix.RLIMIT_RTPRIO, "RLIMIT_RTTIME": unix.RLIMIT_RTTIME,
		"RLIMIT_SIGPENDING": unix.RLIMIT_SIGPENDING, "RLIMIT_STACK": unix.RLIMIT_STACK,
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
		if number, known := Rlimits()[limit.Type]; known {
			all = append(all, configs.Rlimit{Type: number, Soft: limit.Soft, Hard: limit.Hard})
		}
	}
	return all
}
