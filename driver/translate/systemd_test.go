package translate

import (
	"os"
	"slices"
	"strings"
	"testing"

	"podns/driver/config"
	"podns/driver/policy"
	"podns/image"
	"podns/test/testenv"
)

func TestSystemdIsServedOrToldWhatIsInTheWay(t *testing.T) {
	layer := tempDir(t)
	testenv.Must(t, os.MkdirAll(layer+"/usr/lib/systemd/systemd", 0o755))
	for name, c := range map[string]struct {
		keys                config.Task
		v1, other, delegate bool
		notice              string
	}{
		"init":                {delegate: true},
		"behind a script":     {keys: config.Task{Entrypoint: []string{"/prepare"}, Command: "/lib/systemd/systemd"}, delegate: true},
		"behind a shell":      {keys: config.Task{Command: "sh", Args: []string{"-c", "/prepare && exec /sbin/init\n"}}, delegate: true},
		"an empty argument":   {keys: config.Task{Command: "sh", Args: []string{""}}},
		"another command":     {keys: config.Task{Command: "journalctl", Args: []string{"-t", "systemd"}}},
		"another init":        {other: true},
		"another init, v1":    {other: true, v1: true},
		"v1":                  {v1: true, notice: "privileged = true"},
		"privileged":          {keys: config.Task{Privileged: true}},
		"privileged, v1":      {keys: config.Task{Privileged: true}, v1: true},
		"its own cgroups, v1": {keys: config.Task{Volumes: []string{"local:/sys/fs/cgroup/systemd"}}, v1: true},
		"read-only cgroups":   {keys: config.Task{Volumes: []string{"local:/sys/fs/cgroup/:ro"}}, notice: "remove the job's mount"},
		"the host's cgroups":  {keys: config.Task{Cgroupns: "host"}, notice: "remove cgroupns"},
		"not PID 1":           {keys: config.Task{Init: true}, notice: "init = false"},
	} {
		t.Run(name, func(t *testing.T) {
			c.keys.Image = "app:1"
			plan := newRequest(t, c.keys).grant(policy.Grant{Privileged: true, HostNamespaces: []string{"*"}}).plan(t)
			im := &image.Image{Layers: []string{tempDir(t), layer}, Config: image.Config{Cmd: []string{"/sbin/init"}}}
			if c.other {
				im.Layers = im.Layers[:1]
			}
			mounts := len(plan.Task.OCI.Mounts)
			plan.Task.OCI.Process.Args = plan.argv(im.Config)
			plan.serveSystemd(im, !c.v1)

			served := []bool{plan.Task.Delegate, plan.StopSignal == haltSignal, plan.env["container"] != "", len(plan.Task.OCI.Mounts) > mounts}
			equal(t, "cgroup, signal, variable and mounts", served, slices.Repeat([]bool{c.delegate}, len(served)))
			notices := strings.Join(plan.Notices, "\n")
			if (notices == "") != (c.notice == "") || !strings.Contains(notices, c.notice) {
				t.Errorf("got the notices %q, want %q", notices, c.notice)
			}
		})
	}
}
