package translate

import (
	"maps"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"

	"podns/driver/config"
	"podns/driver/policy"
	"podns/sandbox/spec"
)

func (t *translation) namespaces() {
	k, task, share := t.keys, t.Task, t.Pod.Settings.Share
	task.PID = t.mode("pid_mode", "pid", k.PIDMode, share.PID)
	switch k.IPCMode {
	case "shareable":
	case "none":
		task.IPC, task.NoShm = spec.Private, true
	default:
		task.IPC = t.mode("ipc_mode", "ipc", k.IPCMode, share.IPC)
	}
	task.UTS = t.mode("uts_mode", "uts", k.UTSMode, share.UTS)
	task.CgroupNS = t.mode("cgroupns", "cgroup", k.Cgroupns, false)

	if task.ShmSize = k.ShmSize; k.ShmSize < 0 {
		t.failf("shm_size = %d: want a number of bytes", k.ShmSize)
	}
	if k.Hostname != "" && t.check("hostname", config.CheckHostname(k.Hostname, config.MaxHostname)) {
		if task.UTS == spec.OnHost {
			t.failf(`hostname cannot be set with uts_mode = "host": remove one of them`)
		}
		task.UTS, task.Hostname = spec.Private, k.Hostname
	}
}

func (t *translation) mode(key, kind, value string, shared bool) spec.Mode {
	switch {
	case value == "":
	case value == "private":
		return spec.Private
	case value == "host":
		t.need(key, policy.Grant{HostNamespaces: []string{kind}})
		return spec.OnHost
	case kind == "cgroup" || value != "pod" && !t.namesSibling(value):
		t.failf(`%s = %q is not supported: use "private" or "host"; tasks of one group share namespaces through podns_share`, key, value)
	case !shared:
		t.failf("%s = %q asks for a namespace that the pod does not share: add %s to podns_share in the group's meta", key, value, kind)
	}
	return spec.InPod
}

func (t *translation) sysctls() {
	onHost := map[specs.LinuxNamespaceType]bool{
		specs.NetworkNamespace: t.Task.Net == spec.OnHost,
		specs.IPCNamespace:     t.Task.IPC == spec.OnHost,
		specs.UTSNamespace:     t.Task.UTS == spec.OnHost,
	}
	t.Task.OCI.Linux.Sysctl = map[string]string{}
	for _, given := range slices.Sorted(maps.Keys(t.keys.Sysctl)) {
		key, value := strings.ReplaceAll(given, "/", "."), t.keys.Sysctl[given] // runc takes either
		t.Task.OCI.Linux.Sysctl[key] = value
		if t.check("sysctl", config.CheckSysctl(key, value)) {
			t.need("sysctl", policy.Grant{Sysctls: []string{key}})
		}
		if kind := spec.SysctlNamespace(key); onHost[kind] {
			t.failf("sysctl %s would change the host, whose %s namespace this task is in: remove it, or give the task a namespace of its own", key, kind)
		}
	}

	for _, key := range slices.Sorted(maps.Keys(t.Pod.Settings.Sysctl)) {
		t.need("podns_sysctl", policy.Grant{Sysctls: []string{key}})
		if kind := spec.SysctlNamespace(key); kind == specs.NetworkNamespace && onHost[kind] && t.Pod.GroupNetwork == "" {
			t.failf("podns_sysctl %s would change the host, whose network this task is on: %s", key, ownNetworkRemedy)
		}
	}
}
