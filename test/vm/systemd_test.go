//go:build e2e

package vm

import (
	"fmt"
	"maps"
	"os"
	"strings"
	"testing"

	"github.com/hashicorp/nomad/api"
	"github.com/opencontainers/cgroups"

	"podns/internal/paths"
	"podns/test/cluster"
	"podns/test/images"
	"podns/test/testenv"
)

// serviceScript is a service's. It reports what it sees, and then does its worst with
// the cgroup that it was given.
const serviceScript = `
cd /sys/fs/cgroup
echo "cgroup: $(cat /proc/self/cgroup)"
echo "own limit: $(cat system.slice/probe.service/memory.max)"
echo "task's limit: $(cat memory.max)"
grep CapBnd /proc/1/status
echo "machine: $(cat /etc/machine-id)"
mknod /tmp/other c 10 237 && (: </tmp/other) 2>&1
for limit in memory.max pids.max cgroup.max.depth; do echo max >$limit; done
path=; for level in 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16; do path="$path$level/"; done
mkdir -p $path 2>&1 | grep -o 'Resource temporarily unavailable'
name=$(printf %02250d 0)
mkdir -p threads/of $name && echo threaded >threads/of/cgroup.type && cd -P $name && mkdir $name && echo "long names: made"
echo probed
exec sleep 1004`

func systemdImage(t *testing.T) images.Image {
	const units = "/etc/systemd/system/"
	systemd := images.Programs(t, "systemctl")
	// Before version 255 there is no executor.
	for _, name := range []string{"systemd", "systemd-shutdown", "systemd-executor"} {
		if path := "/lib/systemd/" + name; !paths.Missing(path) {
			maps.Copy(systemd, images.Programs(t, path))
			systemd[path], systemd["/usr"+path] = images.File{Link: "/usr/bin/" + name}, images.File{Link: "/usr/bin/" + name}
		}
	}
	image := images.Shell(t, systemd, images.Layer{
		"/sbin/init":             {Link: "/lib/systemd/systemd"},
		"/etc/os-release":        {Content: "ID=test\n"},
		"/etc/machine-id":        {},
		"/probe":                 images.Script(serviceScript),
		units + "default.target": {Content: "[Unit]\nWants=probe.service\nAllowIsolate=yes\n"},
		units + "halt.target":    {Content: "[Unit]\nDefaultDependencies=no\nConflicts=probe.service\nAfter=probe.service\nWants=end.service\nAllowIsolate=yes\n"},
		units + "end.service":    {Content: "[Unit]\nDefaultDependencies=no\nAfter=probe.service\nSuccessAction=exit-force\n[Service]\nType=oneshot\nStandardOutput=null\nExecStart=/bin/true\n"},
		units + "probe.service": {Content: "[Unit]\nDefaultDependencies=no\n[Service]\nMemoryMax=32M\n" +
			"StandardOutput=append:/alloc/probe\nExecStart=/probe\nExecStop=/bin/echo stopped in order\n"},
	})
	image.Config = images.Config{Cmd: []string{"/sbin/init"}, Volumes: map[string]struct{}{"/sys/fs/cgroup": {}, "/run": {}}}
	return image
}

func TestSystemdImage(t *testing.T) {
	if !cgroups.IsCgroup2UnifiedMode() {
		t.Skip("needs cgroup v2: run make test-vm")
	}
	node := cluster.SharedNode(t, nodeConfig)
	const name = "127.0.0.1:1/systemd:1"
	systemdImage(t).Save(t, node.Path("/opt/systemd.tar"), name)
	node.Sh(t, cluster.PluginDir+"/podns load /opt/systemd.tar")
	alloc := node.Run(t, cluster.Group{Tasks: []cluster.Task{{
		Name: "init", Config: fmt.Sprintf("image = %q\ntty = true\nnetwork_mode = \"none\"\npids_limit = 100", name),
		HCL: "kill_timeout = \"30s\"\nresources { memory = 128 }",
	}}}.Job()).WaitRunning(t)
	waitReport := func(last string) (report string) {
		t.Helper()
		testenv.Eventually(t, func() error {
			text, err := os.ReadFile(alloc.Path("alloc/probe"))
			if report = string(text); !strings.Contains(report, last) {
				return fmt.Errorf("the service has not said %q: %q, %w", last, report, err)
			}
			return nil
		})
		return report
	}
	testenv.WantContains(t, waitReport("probed"),
		"cgroup: 0::/system.slice/probe.service", fmt.Sprint("own limit: ", 32<<20), fmt.Sprint("task's limit: ", 128<<20),
		"CapBnd:\t00000000a80405fb", "machine: "+strings.ReplaceAll(alloc.ID, "-", ""), "/tmp/other: Operation not permitted",
		"Resource temporarily unavailable", "long names: made")

	scope := "/sys/fs/cgroup/nomad.slice/share.slice/" + alloc.ID + ".init.scope"
	if got, want := cgroupOf(t, node, "sleep 1004"), scope+"/delegated/system.slice/probe.service"; got != want {
		t.Errorf("the service is in %s, want %s", got, want)
	}
	for file, want := range map[string]string{"memory.max": fmt.Sprint(128 << 20), "memory.swap.max": "0", "pids.max": "100", "cgroup.max.descendants": "512"} {
		if got := read(t, node, scope+"/"+file); got != want {
			t.Errorf("%s is %q, want %q", file, got, want)
		}
	}
	if got := alloc.Sh(t, "init", "systemctl is-active probe"); got != "active" {
		t.Errorf("an exec session finds the service %q", got)
	}
	testenv.WantContains(t, node.Sh(t, cluster.PluginDir+"/podns inspect "+alloc.ID), "sleep 1004")

	alloc.Job.Stop(t)
	if event := alloc.WaitEvent(t, "init", api.TaskTerminated); event.ExitCode != 0 {
		t.Errorf("systemd ended with %v", event.Details)
	}
	waitReport("stopped in order")
	testenv.Eventually(t, func() error {
		if _, err := os.Stat(node.Path(scope)); err == nil {
			return fmt.Errorf("%s is left", scope)
		}
		return nil
	})
}
