package spec

import (
	"maps"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
)

// NetSysctls picks a pod's network sysctls. As in docker, any user may bind low
// ports and ping, since the namespace is the pod's own.
func NetSysctls(stated map[string]string) map[string]string {
	all := map[string]string{
		"net.ipv4.ip_unprivileged_port_start": "0",
		"net.ipv4.ping_group_range":           "0 2147483647",
	}
	maps.Copy(all, stated)
	maps.DeleteFunc(all, func(key, _ string) bool { return !strings.HasPrefix(key, "net.") })
	return all
}

// taskSysctls adds to a task's own those of the pod that its namespaces have not
// had yet. The pod's network got its share when it was wired.
func taskSysctls(task *Task, settings *Settings) map[string]string {
	all := map[string]string{}
	for key, value := range settings.Sysctl {
		if kind := SysctlNamespace(key); kind == specs.IPCNamespace && task.IPC != OnHost || kind == specs.UTSNamespace && task.UTS != OnHost {
			all[key] = value
		}
	}
	if task.Net == Private {
		maps.Copy(all, NetSysctls(nil))
	}
	maps.Copy(all, task.OCI.Linux.Sysctl)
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
