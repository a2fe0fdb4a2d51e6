package translate

import (
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"podns/image"
	"podns/internal/paths"
	"podns/sandbox/spec"
)

// haltSignal is SIGRTMIN+3. At SIGTERM, systemd only executes itself anew.
const haltSignal = unix.Signal(37)

func namesInit(command string) bool {
	return path.Base(command) == "systemd" || slices.Contains([]string{"/sbin/init", "/usr/sbin/init", "/usr/local/sbin/init"}, command)
}

// bootsSystemd also knows an entrypoint that ends by executing its last argument, and a
// shell that ends by executing the last word of that.
func (p *Plan) bootsSystemd(im *image.Image) bool {
	args := p.Task.OCI.Process.Args
	var last string
	for word := range strings.FieldsSeq(args[len(args)-1]) {
		last = word
	}
	return (namesInit(args[0]) || path.IsAbs(last) && namesInit(last)) && holds(im, "usr/lib/systemd/systemd", "lib/systemd/systemd")
}

// serveSystemd gives systemd what it asks of a container manager, or says what is in the
// way: systemd itself exits without a word. A job that has found its own way is left alone.
func (p *Plan) serveSystemd(im *image.Image, unified bool) {
	task := p.Task
	if task.Privileged || !p.bootsSystemd(im) {
		return
	}
	mount := slices.IndexFunc(task.OCI.Mounts, func(m specs.Mount) bool { return paths.Covers([]string{cgroupRoot}, path.Join("/", m.Destination)) })
	var remedy string
	switch {
	case mount >= 0 && !slices.Contains(task.OCI.Mounts[mount].Options, "ro"):
		return
	case !unified:
		remedy = `this node has cgroup v1, where that takes privileged = true. To run without privileges, constrain the job to nodes whose ${attr.driver.podns.cgroups} is "v2"`
	case mount >= 0:
		remedy = "remove the job's mount at " + cgroupRoot
	case task.CgroupNS == spec.OnHost:
		remedy = `remove cgroupns = "host"`
	case task.Init || task.PID == spec.OnHost || p.Pod.Settings.SharesPIDs(task):
		remedy = `set pid_mode = "private" and init = false`
	}
	if remedy != "" {
		p.noticef("This image boots systemd, which exits at once unless it is PID 1 and can write to its cgroup: %s", remedy)
		return
	}

	task.Delegate = true
	if im.Config.StopSignal == "" {
		p.StopSignal = haltSignal
	}
	// By the first, systemd skips what only a machine needs. The second becomes the machine id.
	for name, value := range map[string]string{"container": "podns", "container_uuid": strings.ReplaceAll(p.Pod.ID, "-", "")} {
		_, inJob := p.env[name]
		if !inJob && !slices.ContainsFunc(im.Config.Env, func(entry string) bool { return strings.HasPrefix(entry, name+"=") }) {
			p.env[name] = value
		}
	}
	task.OCI.Mounts = append(p.systemdMounts(), task.OCI.Mounts...)
}

// systemdMounts are those that systemd would make itself, if it had the capability.
func (p *Plan) systemdMounts() []specs.Mount {
	tmpfs := func(target string, options ...string) specs.Mount {
		return specs.Mount{Type: "tmpfs", Source: "tmpfs", Destination: target, Options: append(options, "nosuid", "nodev")}
	}
	run := tmpfs("/run", "mode=755")
	// The journal takes a share of this size, which by default follows the node's memory
	// and not the task's. systemd does not reload with less than 16 MiB free.
	if limit := p.Task.OCI.Linux.Resources.Memory.Limit; limit != nil {
		run.Options = append(run.Options, fmt.Sprint("size=", max(*limit/2, 32<<20)))
	}
	mounts := []specs.Mount{run, tmpfs("/run/lock", "mode=1777", "noexec")}
	if p.Task.OCI.Root.Readonly {
		mounts = append(mounts, tmpfs("/tmp", "mode=1777"))
	}
	return mounts
}
