//go:build e2e

package docker

import (
	"fmt"
	"strings"
	"testing"

	"github.com/hashicorp/nomad/api"
	"github.com/opencontainers/cgroups"

	"podns/test/cluster"
	"podns/test/images"
	"podns/test/testenv"
)

// accounts hides the user "app" behind absolute links, which on the host lead elsewhere.
var accounts = images.Layer{
	"/etc/passwd":     {Link: "/opt/etc/passwd"},
	"/etc/group":      {Link: "/../../opt/etc/group"},
	"/opt/etc/passwd": {Content: "root:x:0:0::/root:/bin/sh\napp:x:1000:1001::/home/app:/bin/sh\n"},
	"/opt/etc/group":  {Content: "root:x:0:\napp:x:1001:\nvideo:x:44:app\naudio:x:29:other\n"},
}

func TestOddImagesLookAsUnderDocker(t *testing.T) {
	node, registry := onNode(t)
	for name, tc := range map[string]struct {
		layers          []images.Layer
		config          images.Config
		user, keys, hcl string
		want            cluster.Probe
	}{
		"user-by-name": {
			layers: []images.Layer{accounts},
			config: images.Config{User: "app"},
			want: cluster.Probe{
				"id -u; id -g": "1000 1001", status("Groups"): "44 1001", "echo $HOME": "/home/app",
				"touch /local/x /alloc/data/x /secrets/x /tmp/x": "",
			},
		},
		"user-and-group": {
			layers: []images.Layer{accounts}, config: images.Config{User: "app:audio"},
			want: cluster.Probe{"id -u; id -g": "1000 29", status("Groups"): "29"},
		},
		"task-overrides-user": {
			layers: []images.Layer{accounts}, config: images.Config{User: "ghost"}, user: "1000", keys: `group_add = ["audio", "77"]`,
			want: cluster.Probe{"id -u; id -g": "1000 1001", status("Groups"): "29 44 77 1001"},
		},
		"number-without-passwd": {
			layers: []images.Layer{{"/.wh.etc": {}}}, config: images.Config{User: "4242"},
			want: cluster.Probe{"id -u; id -g": "4242 0", "echo $HOME": "/", "ls /etc": "hostname hosts mtab resolv.conf"},
		},
		"whiteouts": {
			layers: []images.Layer{
				{"/a/gone": {}, "/a/kept": {}, "/b/old": {}, "/b/deep/old": {}, "/c/old": {}, "/d": {}},
				{"/a/.wh.gone": {}, "/b/.wh..wh..opq": {}, "/b/new": {}, "/c": {Content: "a file"}, "/d/new": {}},
			},
			want: cluster.Probe{"find /a /b /c /d | sort": "/a /a/kept /b /b/new /c /d /d/new", "stat -c '%a %u' /": "755 0"},
		},
		"dangling-links": {
			layers: []images.Layer{{
				"/etc/resolv.conf": {Link: "../run/systemd/resolve/stub-resolv.conf"},
				"/etc/app.conf":    {Link: "/opt/private/app.conf"},
				"/data":            {Link: "/mnt/data"},
			}},
			keys: `volumes = ["local/app.conf:/etc/app.conf", "local:/data"]`,
			hcl:  "template {\ndestination = \"local/app.conf\"\ndata = \"mounted\"\n}",
			want: cluster.Probe{
				"cat /etc/app.conf": "mounted", "cat /mnt/data/app.conf": "mounted", "ls /opt/private": "app.conf",
				"grep -c -m 1 nameserver /etc/resolv.conf": "1",
			},
		},
		"odd-files-of-etc": {
			layers: []images.Layer{{"/etc/resolv.conf": {Link: "/proc/net/pnp"}, "/etc/hosts/inside": {}, "/etc/hostname": {Link: "hostname"}}},
			want:   cluster.Probe{"cd /etc; stat -c %F resolv.conf hosts hostname | uniq": "regular file", "grep -c -m 1 localhost /etc/hosts": "1"},
		},
		"volume-that-is-a-mounted-file": {
			layers: []images.Layer{{"/app.conf": {Content: "default"}}},
			config: images.Config{Volumes: map[string]struct{}{"/app.conf": {}}},
			keys:   `volumes = ["/opt/granted/file:/app.conf"]`,
			want:   cluster.Probe{"cat /app.conf": "granted"},
		},
		"missing-workdir": {
			config: images.Config{WorkingDir: "/srv/app", User: "nobody"}, keys: "readonly_rootfs = true",
			want: cluster.Probe{"pwd": "/srv/app", "stat -c '%a %u' .": "755 0"},
		},
		"volumes": {
			layers: []images.Layer{{
				"/empty": {Dir: true, UID: 65534, Mode: 0o700}, "/full": {Dir: true, UID: 65534}, "/full/seed": {Content: "seed"},
				"/var/run": {Link: "/full"},
			}},
			config: images.Config{User: "nobody", Volumes: map[string]struct{}{"/empty": {}, "/var/run": {}, "/absent": {}, "/covered/": {}}},
			keys:   "readonly_rootfs = true\n" + `volumes = ["../alloc/data:/covered"]`,
			want: cluster.Probe{
				"touch /empty/x /full/x; ls /empty /full": "/empty: x /full: seed x", "stat -c '%a %u' /empty /absent": "700 65534 755 0",
				"touch /covered/x; ls /alloc/data": "x", fails("touch /tmp/x"): "Read-only file system",
			},
		},
		// Where a rename is refused, mv copies, and the file gets a new inode.
		"directory-renamed-in-a-volume": {
			layers: []images.Layer{{"/data/old/file": {}}},
			config: images.Config{Volumes: map[string]struct{}{"/data": {}}},
			want:   cluster.Probe{"cd /data; was=$(stat -c %i old/file); mv old new; echo $(( $(stat -c %i new/file) - was )); ls": "0 new"},
		},
		"environment": {
			config: images.Config{Env: []string{"PATH=/bin", "HOME=/srv", "KEPT=a=b", "REPLACED=image", "NO_VALUE"}},
			hcl:    `env { REPLACED = "job" }`,
			want:   cluster.Probe{"echo $PATH $HOME $KEPT $REPLACED $NOMAD_TASK_DIR": "/bin /srv a=b job /local"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			image := images.Shell(t, tc.layers...)
			image.Config = tc.config
			main := task(registry.Push(t, name+":1", image), tc.want.Script(), tc.keys)
			main.User, main.HCL = tc.user, tc.hcl
			tc.want.Check(t, run(t, node, main), "main")
			node.Sh(t, "test ! -e /opt/private/app.conf")
		})
	}
}

// Many images link their log files to these, and run as a user who must be able to open them.
func TestUserCanReopenItsOutput(t *testing.T) {
	node, registry := onNode(t)
	main := task(registry.Push(t, "app:1", images.Shell(t)), "echo to-out >/dev/stdout; echo to-err >/dev/stderr")
	main.User = "nobody"
	alloc := run(t, node, main)
	alloc.WaitLog(t, "main", "to-out")
	alloc.WaitLog(t, "main", "to-err")
}

func TestUnknownUserIsAnErrorAndNeverRoot(t *testing.T) {
	node, registry := onNode(t)
	image := images.Shell(t)
	image.Config.User = "daemon" // which the node has
	node.Sh(t, "id daemon")
	wantRefusal(t, run(t, node, task(registry.Push(t, "app:1", image), idle)), `user "daemon" is not in the image`)
}

func TestStopSignal(t *testing.T) {
	node, registry := onNode(t)
	image := images.Shell(t)
	plain := registry.Push(t, "plain:1", image)
	image.Config.StopSignal = "SIGUSR1"
	usr1 := registry.Push(t, "usr1:1", image)

	const script = `for signal in TERM INT USR1 USR2; do trap "echo got $signal; exit" $signal; done; echo ready; sleep 1000 & wait`
	tasks := map[string]cluster.Task{"TERM": task(plain, script), "USR1": task(usr1, script), "USR2": task(usr1, script)}
	var group cluster.Group
	for signal, task := range tasks {
		task.Name, task.HCL = signal, `kill_timeout = "30s"`
		if signal == "USR2" {
			task.HCL += "\nkill_signal = \"SIGUSR2\""
		}
		group.Tasks = append(group.Tasks, task)
	}
	alloc := node.Run(t, group.Job())
	for signal := range tasks {
		alloc.WaitLog(t, signal, "ready")
	}
	alloc.Job.Stop(t)
	for signal := range tasks {
		testenv.WantContains(t, alloc.WaitLog(t, signal, "got "), "got "+signal)
	}
}

func TestInitSystemThatInsistsOnBeingPID1(t *testing.T) {
	node, registry := onNode(t)
	insists := images.Script(`[ $$ = 1 ] && echo supervising && ` + idle)
	for program, layer := range map[string]images.Layer{
		"/init":                {"/init": insists, "/package/admin/s6-overlay": {Dir: true}},
		"/lib/systemd/systemd": {"/lib/systemd/systemd": insists},
	} {
		t.Run(strings.ReplaceAll(program[1:], "/", "-"), func(t *testing.T) {
			t.Parallel()
			image := images.Shell(t, layer)
			image.Config.Entrypoint = []string{program}
			name := registry.Push(t, fmt.Sprintf("app%s:1", program), image)
			sharing := func(keys string) *cluster.Alloc {
				return node.Run(t, cluster.Group{Meta: map[string]string{"podns_share": "all"}, Tasks: []cluster.Task{task(name, "", keys)}}.Job())
			}
			const remedy = `pid_mode = "private"`
			refused := sharing("")
			sharing(remedy).WaitLog(t, "main", "supervising")
			alone := run(t, node, task(name, ""))
			alone.WaitLog(t, "main", "supervising")
			if strings.HasSuffix(program, "systemd") && !cgroups.IsCgroup2UnifiedMode() {
				alone.WaitEvent(t, "main", api.TaskDriverMessage, "boots systemd", "cgroup v1", "privileged = true")
			}
			wantRefusal(t, refused, program, "PID 1", remedy)
		})
	}
}
