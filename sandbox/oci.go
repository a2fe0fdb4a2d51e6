package sandbox

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
)

// DefaultCapabilities are docker's without NET_RAW, as in Nomad's own drivers.
func DefaultCapabilities() []string {
	return []string{
		"CAP_AUDIT_WRITE", "CAP_CHOWN", "CAP_DAC_OVERRIDE", "CAP_FOWNER", "CAP_FSETID", "CAP_KILL", "CAP_MKNOD",
		"CAP_NET_BIND_SERVICE", "CAP_SETFCAP", "CAP_SETGID", "CAP_SETPCAP", "CAP_SETUID", "CAP_SYS_CHROOT",
	}
}

// What docker hides, or keeps from being written, in /proc and /sys.
var (
	maskedPaths = []string{
		"/proc/acpi", "/proc/asound", "/proc/interrupts", "/proc/kcore", "/proc/keys", "/proc/latency_stats",
		"/proc/sched_debug", "/proc/scsi", "/proc/timer_list", "/proc/timer_stats",
		"/sys/devices/virtual/powercap", "/sys/firmware",
	}
	readonlyPaths = []string{"/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger"}
)

// ociSpec describes a task to libcontainer, as far as [api.Container] asks.
func ociSpec(task *TaskSpec, settings *Settings, pl placement) *specs.Spec {
	resources := task.Resources
	resources.Devices = []specs.LinuxDeviceCgroup{{Allow: task.Privileged, Access: "rwm"}}
	spec := &specs.Spec{
		Version: specs.Version,
		Root:    &specs.Root{Readonly: task.ReadonlyRoot},
		Mounts:  slices.Concat(systemMounts(task), pl.shm, task.Mounts),
		Process: &specs.Process{
			Args:            task.Args,
			Cwd:             cmp.Or(task.WorkDir, "/"),
			Capabilities:    &specs.LinuxCapabilities{Bounding: task.Capabilities, Ambient: task.Ambient},
			NoNewPrivileges: task.NoNewPrivileges || settings.walls(task),
			ApparmorProfile: task.AppArmorProfile,
			Rlimits:         task.Rlimits,
			OOMScoreAdj:     &task.OOMScoreAdj, // always, or the task inherits the agent's immunity
		},
		Linux: &specs.Linux{
			Namespaces:  pl.namespaces,
			CgroupsPath: task.Cgroup,
			Resources:   &resources,
			Sysctl:      taskSysctls(task, settings),
		},
	}
	if pl.ownUTS {
		spec.Hostname = pl.hostname
	}
	if !task.Unmasked {
		spec.Linux.MaskedPaths, spec.Linux.ReadonlyPaths = maskedPaths, readonlyPaths
	}
	for _, m := range task.Mounts {
		// Otherwise libcontainer makes every mount a slave.
		if slices.Contains(m.Options, "rshared") || slices.Contains(m.Options, "shared") {
			spec.Linux.RootfsPropagation = "rshared"
		}
	}
	return spec
}

func systemMounts(task *TaskSpec) []specs.Mount {
	access := "ro"
	if task.Privileged {
		access = "rw"
	}
	mount := func(kind, destination string, options ...string) specs.Mount {
		return specs.Mount{Type: kind, Source: kind, Destination: destination, Options: append(options, "nosuid")}
	}
	return []specs.Mount{
		mount("proc", "/proc", "noexec", "nodev"),
		mount("tmpfs", "/dev", "strictatime", "mode=755", "size=65536k"),
		mount("devpts", "/dev/pts", "noexec", "newinstance", "ptmxmode=0666", "mode=0620", "gid=5"),
		mount("mqueue", "/dev/mqueue", "noexec", "nodev"),
		mount("sysfs", "/sys", "noexec", "nodev", access),
		mount("cgroup", "/sys/fs/cgroup", "noexec", "nodev", access),
	}
}

// taskSysctls adds to a task's own those of the pod that its namespaces have not
// had yet. The pod's network got its share when it was wired.
func taskSysctls(task *TaskSpec, settings *Settings) map[string]string {
	all := map[string]string{}
	for key, value := range settings.Sysctl {
		if kind := SysctlNamespace(key); kind == specs.IPCNamespace && task.IPC != OnHost || kind == specs.UTSNamespace && task.UTS != OnHost {
			all[key] = value
		}
	}
	if task.Net == Private {
		maps.Copy(all, netSysctls(nil))
	}
	maps.Copy(all, task.Sysctl)
	return all
}

// SysctlNamespace returns the kind of namespace that confines a sysctl, or nothing
// if it is the whole node's.
func SysctlNamespace(key string) specs.LinuxNamespaceType {
	ipc := []string{"kernel.msgmax", "kernel.msgmnb", "kernel.msgmni", "kernel.sem", "kernel.shmall", "kernel.shmmax", "kernel.shmmni", "kernel.shm_rmid_forced"}
	switch {
	case strings.HasPrefix(key, "net."):
		return specs.NetworkNamespace
	case strings.HasPrefix(key, "fs.mqueue.") || slices.Contains(ipc, key):
		return specs.IPCNamespace
	case key == "kernel.domainname":
		return specs.UTSNamespace
	default:
		return ""
	}
}
