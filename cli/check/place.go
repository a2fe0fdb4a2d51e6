package check

import (
	"cmp"
	"maps"
	"path"
	"slices"
	"strconv"
	"strings"

	"podns/driver/proto"
)

// The made-up placement. Nothing is at these paths, as on a node that has yet to see the job.
const (
	allocID     = "00000000-0000-0000-0000-000000000000"
	allocDir    = "/nonexistent/alloc/" + allocID
	csiDir      = "/nonexistent/client/csi"
	dynamicPort = 20000
)

// place returns what Nomad would tell the driver of a task, but for its config block.
func place(j *job, g *group, t *task) *proto.TaskConfig {
	network := g.network()
	nomad := &proto.TaskConfig{
		Name: t.Name, User: t.User, AllocId: allocID, AllocDir: allocDir,
		Namespace: j.Namespace, JobId: j.ID, JobName: j.Name, TaskGroupName: g.Name, Mounts: mounts(g, t),
		Resources: &proto.Resources{
			LinuxResources: &proto.LinuxResources{CpuShares: t.Resources.CPU},
			AllocatedResources: &proto.AllocatedResources{
				Memory: &proto.AllocatedMemory{MemoryMb: cmp.Or(t.Resources.MemoryMB, 300), MemoryMaxMb: t.Resources.MemoryMaxMB},
			},
		},
	}
	if network.isolated() {
		nomad.NetworkIsolationSpec = &proto.NetworkIsolationSpec{Mode: proto.NetMode_NET_MODE_GROUP, Path: "/var/run/netns/" + allocID}
	}
	if dns := network.DNS; dns != nil {
		nomad.Dns = &proto.DNSConfig{Servers: dns.Servers, Searches: dns.Searches, Options: dns.Options}
	}
	for _, p := range network.ports() {
		nomad.Resources.Ports = append(nomad.Resources.Ports, &proto.PortMapping{Label: p.Label, Value: p.Value, To: p.To})
	}
	for _, old := range t.Resources.Networks {
		resource := &proto.NetworkResource{}
		for _, p := range old.ports() {
			resource.DynamicPorts = append(resource.DynamicPorts, &proto.NetworkPort{Label: p.Label, Value: p.Value})
		}
		nomad.Resources.AllocatedResources.Networks = append(nomad.Resources.AllocatedResources.Networks, resource)
	}
	for _, device := range t.Resources.Devices {
		if strings.Contains(device.Name, "gpu") || strings.HasPrefix(device.Name, "nvidia") {
			nomad.DeviceEnv = map[string]string{"NVIDIA_VISIBLE_DEVICES": "0"}
		}
	}
	nomad.Env = environment(j, g, t)
	nomad.User = interpolate(t.User, nomad.Env)
	return nomad
}

// mounts lists those that Nomad adds, at paths that it builds from the job's names.
func mounts(g *group, t *task) (all []*proto.Mount) {
	for _, m := range t.VolumeMounts {
		source := "/nonexistent/volume"
		if volume := g.Volumes[m.Volume]; volume.Type == "csi" {
			source = path.Join(csiDir, "node/plugin/per-alloc", allocID, volume.Source, "rw-file-system-single-node-writer")
		}
		all = append(all, &proto.Mount{HostPath: source, TaskPath: m.Destination, Readonly: m.ReadOnly, PropagationMode: m.PropagationMode})
	}
	if plugin := t.CSIPluginConfig; plugin != nil {
		const both = "bidirectional"
		all = append(all,
			&proto.Mount{HostPath: path.Join(csiDir, "plugins", allocID), TaskPath: cmp.Or(plugin.MountDir, "/csi"), PropagationMode: both},
			&proto.Mount{HostPath: path.Join(csiDir, plugin.Type, plugin.ID), TaskPath: cmp.Or(plugin.StagePublishBaseDir, "/local/csi"), PropagationMode: both},
			&proto.Mount{HostPath: "/dev", TaskPath: "/dev"},
		)
	}
	return all
}

// ports gives each dynamic port a number.
func (n network) ports() []port {
	all := slices.Concat(n.ReservedPorts, n.DynamicPorts)
	for i := range all {
		all[i].Value = cmp.Or(all[i].Value, dynamicPort+int32(i))
	}
	return all
}

// environment has those of Nomad's variables that do not depend on the node.
func environment(j *job, g *group, t *task) map[string]string {
	env := map[string]string{
		"NOMAD_ALLOC_DIR": "/alloc", "NOMAD_TASK_DIR": "/local", "NOMAD_SECRETS_DIR": "/secrets",
		"NOMAD_ALLOC_ID": allocID, "NOMAD_SHORT_ALLOC_ID": allocID[:8], "NOMAD_ALLOC_INDEX": "0",
		"NOMAD_JOB_ID": j.ID, "NOMAD_JOB_NAME": cmp.Or(j.Name, j.ID), "NOMAD_GROUP_NAME": g.Name, "NOMAD_TASK_NAME": t.Name,
		"NOMAD_NAMESPACE": j.Namespace,
	}
	for _, p := range g.network().ports() {
		env["NOMAD_HOST_PORT_"+p.Label] = strconv.Itoa(int(p.Value))
		env["NOMAD_PORT_"+p.Label] = strconv.Itoa(int(cmp.Or(max(p.To, 0), p.Value)))
	}
	for _, meta := range []map[string]string{j.Meta, g.Meta, t.Meta} {
		for key, value := range meta {
			key, value = strings.ReplaceAll(key, "-", "_"), interpolate(value, env)
			env["NOMAD_META_"+key], env["NOMAD_META_"+strings.ToUpper(key)] = value, value
		}
	}
	nomads := maps.Clone(env)
	for key, value := range t.Env {
		env[key] = interpolate(value, nomads)
	}
	return env
}

// unknown begins what [interpolate] has had to leave, such as ${attr.cpu.arch}.
const unknown = "${"

func interpolate(text string, env map[string]string) string {
	before, rest, opened := strings.Cut(text, unknown)
	name, after, closed := strings.Cut(rest, "}")
	if !opened || !closed {
		return text
	}
	value, known := env[name]
	if !known {
		value = unknown + name + "}"
	}
	return before + value + interpolate(after, env)
}

// interpolateAll copies a config block, or any value in it, with its strings interpolated.
func interpolateAll(value any, env map[string]string) any {
	switch v := value.(type) {
	case string:
		return interpolate(v, env)
	case []any:
		list := make([]any, len(v))
		for i, item := range v {
			list[i] = interpolateAll(item, env)
		}
		return list
	case map[string]any:
		return interpolateBlock(v, env)
	default:
		return value
	}
}

func interpolateBlock(block map[string]any, env map[string]string) map[string]any {
	copied := map[string]any{}
	for key, item := range block {
		copied[key] = interpolateAll(item, env)
	}
	return copied
}
