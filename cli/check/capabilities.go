package check

import (
	"cmp"
	"io/fs"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"podns/cli/command"
	"podns/driver/config"
	"podns/driver/schema"
	"podns/sandbox/spec"
)

// checkCapabilities looks for signs that a task relies on the exec driver's ambient
// capabilities. Most authors have never heard that their task has any.
func (p *pod) checkCapabilities(s *subject, t plannedTask) {
	user := accountOf(t.Task)
	if t.Task.Root.Host == nil || user.uid == 0 {
		return
	}
	lacks := func(capability string) bool {
		has := t.Task.OCI.Process.Capabilities
		return slices.Contains(has.Bounding, capability) && !slices.Contains(has.Ambient, capability)
	}
	warn := func(format string, args ...any) {
		s.notef(command.Warn, "exec gives any user 13 ambient capabilities and podns does not, so "+format, args...)
	}
	if lacks("CAP_NET_BIND_SERVICE") && t.Task.Net == spec.OnHost {
		for _, port := range p.lowPorts(t.task) {
			warn(`the task cannot listen on port %d of the host's network: set cap_add = ["net_bind_service"]`, port)
		}
	}
	if !lacks("CAP_DAC_OVERRIDE") {
		return
	}
	for _, template := range t.Templates {
		mode, err := strconv.ParseUint(template.Perms, 8, 12)
		// Nomad itself reads a template that sets variables.
		if err == nil && !template.Envvars && !user.may(read, fs.FileMode(mode), owner(template.UID), owner(template.GID)) {
			warn("the task cannot read the template %q, whose perms are %s: set uid = %d in the template", template.DestPath, template.Perms, user.uid)
		}
	}
	for _, m := range t.VolumeMounts {
		volume, verb, access := p.group.Volumes[m.Volume], "write to", write|search
		if m.ReadOnly || volume.ReadOnly {
			verb, access = "read", read|search
		}
		switch info, err := os.Stat(p.client.HostVolumes[volume.Source]); {
		case err == nil && volume.Type != "csi":
			if !info.IsDir() {
				access &^= search
			}
			if stat := info.Sys().(*syscall.Stat_t); !user.may(access, info.Mode(), int(stat.Uid), int(stat.Gid)) {
				warn("the task cannot %s volume %q, which belongs to uid %d: give it to uid %d, or set user", verb, m.Volume, stat.Uid, user.uid)
			}
		case t.Driver == exec && access&write != 0:
			// Only a guess, which is not held against a job that has already moved.
			warn("the task cannot write to volume %q if that belongs to root: give it to uid %d, or set user", m.Volume, user.uid)
		}
	}
}

// lowPorts lists those that a task is told to listen on, and that no sibling publishes.
func (p *pod) lowPorts(t *task) (low []int32) {
	const firstOpenPort = 1024
	var published []string
	for _, sibling := range p.tasks() {
		var keys config.Task
		_ = schema.Decode(sibling.Config, &keys) // the sibling's own findings have the errors
		if sibling.Name != t.Name {
			published = append(published, keys.Ports...)
		}
	}
	for _, network := range append([]network{p.group.network()}, t.Resources.Networks...) {
		for _, port := range network.ports() {
			if number := cmp.Or(max(port.To, 0), port.Value); number < firstOpenPort && !slices.Contains(published, port.Label) {
				low = append(low, number)
			}
		}
	}
	return low
}

// The bits of one class in a file's mode.
const (
	search fs.FileMode = 1 << iota
	write
	read
)

// account is the user of a task without an image, which the driver has resolved to numbers.
type account struct {
	uid    int
	groups []string
}

func accountOf(task *spec.Task) account {
	user, group, _ := strings.Cut(task.User.Name, ":")
	uid, _ := strconv.Atoi(user)
	return account{uid, append([]string{group}, task.User.Groups...)}
}

func (a account) may(access, mode fs.FileMode, uid, gid int) bool {
	switch {
	case uid == a.uid:
		mode >>= 6
	case slices.Contains(a.groups, strconv.Itoa(gid)):
		mode >>= 3
	}
	return mode&access == access
}

// owner is that of a template, which Nomad leaves to root unless the job names another.
func owner(id *int) int {
	if id == nil {
		return 0
	}
	return max(*id, 0)
}
