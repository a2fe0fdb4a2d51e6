//go:build e2e

package docker

import (
	"fmt"
	"strings"
	"testing"

	"github.com/hashicorp/nomad/api"

	"podns/test/cluster"
	"podns/test/images"
)

// Capability sets, as /proc shows them.
const (
	noCaps      = "0000000000000000"
	defaultCaps = "00000000a80405fb"
	bindService = "0000000000000400"
)

// bindServiceXattr is what "setcap cap_net_bind_service=ep" writes.
const bindServiceXattr = "\x01\x00\x00\x02\x00\x04\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00"

// Without no_new_privs, the stage borrows SYS_ADMIN and SETPCAP to load the seccomp
// filter. Neither may be left in any set, from which a setuid program would take it.
func TestCommandHasItsOwnPrivilegesAndNoneThatWereBorrowed(t *testing.T) {
	node, registry := onNode(t)
	program := compile(t, "privileges.c")
	image := registry.Push(t, "privileges:1", images.Image{Layers: []images.Layer{images.Busybox(t), {
		"/plain":   {Content: program, Mode: 0o755},
		"/setuid":  {Content: program, Mode: 0o4755},
		"/filecap": {Content: program, Mode: 0o755, Xattrs: map[string]string{"security.capability": bindServiceXattr}},
	}}})

	has := func(euid int, caps, bounding string, noNewPrivs int) string {
		return fmt.Sprintf("euid %d CapInh: %s CapPrm: %s CapEff: %[3]s CapBnd: %s CapAmb: %[2]s NoNewPrivs: %[5]d Seccomp: 2 done",
			euid, noCaps, caps, bounding, noNewPrivs)
	}
	for name, tc := range map[string]struct {
		user, keys, share string
		want              map[string]string // by program
	}{
		"root": {want: map[string]string{"/plain": has(0, defaultCaps, defaultCaps, 0), "/setuid": has(0, defaultCaps, defaultCaps, 0)}},
		"root with nothing": {
			keys: `cap_drop = ["all"]`,
			want: map[string]string{"/plain": has(0, noCaps, noCaps, 0), "/setuid": has(0, noCaps, noCaps, 0)},
		},
		"user": {user: "nobody", want: map[string]string{
			"/plain":   has(65534, noCaps, defaultCaps, 0),
			"/setuid":  has(0, defaultCaps, defaultCaps, 0),
			"/filecap": has(65534, bindService, defaultCaps, 0),
		}},
		"user under init, with one capability": {
			user: "nobody", keys: "init = true\ncap_drop = [\"ALL\"]\ncap_add = [\"CAP_NET_BIND_SERVICE\"]",
			want: map[string]string{"/plain": has(65534, noCaps, bindService, 0), "/setuid": has(0, bindService, bindService, 0)},
		},
		"no-new-privileges": {
			user: "nobody", keys: `security_opt = ["no-new-privileges"]`,
			want: map[string]string{
				"/plain":   has(65534, noCaps, defaultCaps, 1),
				"/setuid":  has(65534, noCaps, defaultCaps, 1),
				"/filecap": has(65534, bindService, defaultCaps, 1),
			},
		},
		"behind the wall": {
			user: "nobody", share: "pid",
			want: map[string]string{
				"/plain":   has(65534, noCaps, defaultCaps, 1),
				"/setuid":  has(65534, noCaps, defaultCaps, 1),
				"/filecap": has(65534, noCaps, defaultCaps, 1),
			},
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			// Each program is a task's command, with no shell between it and the stage.
			group := cluster.Group{Meta: map[string]string{"podns_share": tc.share}, Tasks: []cluster.Task{task(image, idle, tc.keys)}}
			group.Tasks[0].User = tc.user
			for program := range tc.want {
				first := task(image, "", tc.keys, fmt.Sprintf("command = %q", program))
				first.Name, first.User, first.HCL = program[1:], tc.user, `lifecycle { hook = "prestart" }`
				group.Tasks = append(group.Tasks, first)
			}
			alloc := node.Run(t, group.Job()).WaitRunning(t, "main")
			for program, want := range tc.want {
				for how, output := range map[string]string{
					"as a task":          alloc.WaitLog(t, program[1:], "done"),
					"in an exec session": alloc.Exec(t, "main", program).Stdout,
				} {
					if got := strings.Join(strings.Fields(output), " "); got != want {
						t.Errorf("%s %s:\n got %s\nwant %s", program, how, got, want)
					}
				}
			}
		})
	}
}

// Docker in a task does this. On cgroup v1, a child of the cpuset that all tasks
// share would stay, and keep Nomad from reserving any core that it has.
func TestCgroupsThatAPrivilegedTaskMakesEndWithIt(t *testing.T) {
	node, registry := onNode(t)
	const script = "mkdir -p /sys/fs/cgroup/cpuset/made-by-a-task && echo made; " + idle
	alloc := run(t, node, task(registry.Push(t, "app:1", images.Shell(t)), script, "privileged = true"))
	alloc.WaitLog(t, "main", "made\n")
	alloc.Job.Stop(t)
	if left := node.Sh(t, "find /sys/fs/cgroup -name made-by-a-task 2>/dev/null || true"); left != "" { // other tasks' come and go
		t.Errorf("the task has left %s", left)
	}
}

func TestUserCannotExecuteWhatIsClosedToIt(t *testing.T) {
	node, registry := onNode(t)
	image := registry.Push(t, "closed:1", images.Shell(t, images.Layer{
		"/closed": {Content: compile(t, "privileges.c"), Mode: 0o4700},
	}))
	for _, keys := range []string{"", `security_opt = ["no-new-privileges"]`} {
		alloc := node.Run(t, cluster.Group{Tasks: []cluster.Task{
			{Name: "main", User: "1000", Config: fmt.Sprintf("image = %q\ncommand = \"/closed\"\n%s", image, keys)},
		}}.Job())
		alloc.WaitEvent(t, "main", api.TaskDriverFailure, "permission denied")
	}
}
