//go:build e2e

package docker

import (
	"fmt"
	"testing"

	"github.com/hashicorp/nomad/api"

	"podns/test/cluster"
	"podns/test/images"
	"podns/test/testenv"
)

func TestHostPathsAreCheckedWhereTheirLinksLead(t *testing.T) {
	node, registry := onNode(t)
	image := registry.Push(t, "app:1", images.Shell(t))
	node.Sh(t, "cd /opt; ln -sfn granted way-in; ln -sfn ../private granted/way-out; ln -sfn ../readable granted/to-readable")

	planted := func(keys string) *cluster.Alloc {
		first := task(image, "ln -s /opt/private /alloc/link")
		first.Name, first.HCL = "first", `lifecycle { hook = "prestart" }`
		return run(t, node, first, task(image, idle, keys))
	}
	with := func(keys string) *cluster.Alloc { return run(t, node, task(image, idle, keys)) }
	refused := map[*cluster.Alloc]string{
		with(`volumes = ["/opt/granted/way-out:/x"]`):       `host_paths = ["/opt/private"]`,
		with(`volumes = ["/opt/granted/to-readable:/x"]`):   `host_paths = ["/opt/readable"]`,
		with(`volumes = ["/opt/readable/to-create:/x:ro"]`): `host_paths = ["/opt/readable/to-create"]`,
		with(`volumes = ["../..:/x:ro"]`):                   `host_paths = ["` + cluster.NomadDir + `/alloc:ro"]`,
		with(`devices { host_path = "/dev/zero" }`):         `host_paths = ["/dev/zero"]`,
		planted(`volumes = ["../alloc/link:/x"]`):           "alloc/link is a symbolic link out of its directory",
		planted(`load = "../../alloc/link/file"`):           "alloc/link/file is a symbolic link out of its directory",

		with(`mounts = [{ type = "bind", source = "/opt/granted/absent", target = "/x" }]`): "no such file",
	}

	want := cluster.Probe{
		"cat /linked/file": "granted", "cat /readable": "readable", "echo written >/new/file": "",
		fails("echo >/readable"): "Read-only file system", fails("cat /linked/way-out/file"): "No such file or directory",
	}
	want.Check(t, run(t, node, task(image, want.Script(),
		`volumes = ["/opt/way-in:/linked", "/opt/granted/to-readable/file:/readable:ro", "/opt/granted/new/dir:/new"]`)), "main")
	testenv.WantContains(t, node.Sh(t, "cat /opt/granted/new/dir/file"), "written")
	for alloc, reason := range refused {
		wantRefusal(t, alloc, reason)
	}
}

func TestMountsOfTheHostPropagateOnlyOnRequest(t *testing.T) {
	node, registry := onNode(t)
	node.Sh(t, "d=/opt/granted/shared; mkdir -p $d; mount -t tmpfs none $d; mount --make-shared $d; mkdir $d/later")
	alloc := run(t, node, task(registry.Push(t, "app:1", images.Shell(t)), idle, `
		volumes = ["/opt/granted/shared:/private"]
		mount {
			type   = "bind"
			source = "/opt/granted/shared"
			target = "/slave"
			bind_options { propagation = "rslave" }
		}`)).WaitRunning(t)
	node.Sh(t, "d=/opt/granted/shared/later; mount -t tmpfs none $d; touch $d/file")
	if got := alloc.Sh(t, "main", "find /private /slave -type f"); got != "/slave/later/file" {
		t.Errorf("the task sees %q", got)
	}
}

func TestAttributesTellOfGrants(t *testing.T) {
	t.Parallel()
	for node, want := range map[*cluster.Node]string{cluster.SharedNode(t, grantingNode): "true", cluster.SharedNode(t, defaultNode): ""} {
		for _, name := range []string{"driver.podns.privileged.enabled", "driver.podns.volumes.enabled"} {
			if got := node.Info(t).Attributes[name]; got != want {
				t.Errorf("%s is %q on %s, want %q", name, got, node.Name, want)
			}
		}
	}
}

func TestKeysThatLoosenTheSandboxNeedGrants(t *testing.T) {
	t.Parallel()
	node := cluster.SharedNode(t, defaultNode)
	with := func(keys string) *cluster.Alloc { return run(t, node, task("127.0.0.1:1/app:1", idle, keys)) }
	for alloc, grant := range map[*cluster.Alloc]string{
		with(`privileged = true`):                     "privileged = true",
		with(`security_opt = ["seccomp=unconfined"]`): "privileged = true",
		with(`cap_add = ["sys_admin"]`):               `caps = ["sys_admin"]`,
		with(`pid_mode = "host"`):                     `host_namespaces = ["pid"]`,
		with(`volumes = ["/etc:/x:ro"]`):              `host_paths = ["/etc:ro"]`,
	} {
		wantRefusal(t, alloc, fmt.Sprintf("allow {\n  namespaces = [%q]\n  %s\n}", api.DefaultNamespace, grant))
	}
}
