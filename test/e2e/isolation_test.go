//go:build e2e

package e2e

import (
	"fmt"
	"testing"

	"podns/test/cluster"
	"podns/test/testenv"
)

func TestWall(t *testing.T) {
	t.Parallel()
	for _, user := range []string{"nobody", "root"} {
		for _, trace := range []bool{false, true} {
			t.Run(fmt.Sprintf("%s/trace=%t", user, trace), func(t *testing.T) {
				onBothNodes(t, func(t *testing.T, node *cluster.Node) { testWall(t, node, user, trace) })
			})
		}
	}
}

// testWall probes from the sidecar's own process: an exec session has a wall of its
// own, and would prove nothing about the task's.
func testWall(t *testing.T, node *cluster.Node, user string, trace bool) {
	const outcome = " 2>&1 | grep -ao -e hunter2 -e 'Permission denied'"
	want := "Permission denied"
	if trace {
		want = "hunter2"
	}
	p := cluster.Probe{
		"id -un":                           user,
		"ps -o user= -p $pid":              user,
		"cat /proc/$pid/environ" + outcome: want,
		"cat /proc/$pid/root/secrets/token" + outcome: want,
		"test -e /secrets/token || echo absent":       "absent",
	}
	group := pod(
		cluster.Task{Name: "web", User: user, Script: "exec sleep 4242", HCL: `
			template {
				destination = "secrets/token"
				data        = "TOKEN=hunter2"
				env         = true
			}`},
		cluster.Task{Name: "side", User: user, Script: "until pid=$(pgrep -xf 'sleep 4242'); do sleep 0.1; done\n" + p.Script() + idle},
	)
	if trace {
		group.Meta["podns_trace"] = "true"
	}
	p.Check(t, node.Run(t, group.Job()), "side")
}

func TestTaskAndExecSessionAreConfined(t *testing.T) {
	t.Parallel()
	const defaultCaps = "00000000a80405fb" // docker's, less NET_RAW
	for _, tc := range []struct{ name, user, share, id, effective string }{
		{"default user", "", "all", "nobody", "0000000000000000"},
		{"root behind the wall", "root", "all", "root", defaultCaps},
		{"root with its own pids", "root", "none", "root", defaultCaps},
	} {
		t.Run(tc.name, func(t *testing.T) {
			p := cluster.Probe{
				"id -un":                            tc.id,
				"grep CapBnd /proc/self/status":     "CapBnd: " + defaultCaps,
				"grep CapEff /proc/self/status":     "CapEff: " + tc.effective,
				"grep NoNewPrivs /proc/self/status": "NoNewPrivs: 1",
				"grep Seccomp: /proc/self/status":   "Seccomp: 2",
				"grep SigIgn /proc/self/status":     "SigIgn: 0000000000000000",

				// The kernel allows this to anyone; only seccomp forbids it.
				"unshare --user true": "unshare: unshare failed: Operation not permitted",

				"cat /proc/keys /proc/timer_list 2>/dev/null | wc -c": "0",
				"ls /sys/firmware 2>/dev/null | wc -l":                "0",
				"test -e /etc/shadow || echo absent":                  "absent",
				"test -e " + cluster.NomadDir + " || echo absent":     "absent",
				"env | grep -c -e AGENT_SECRET -e PLUGIN":             "0",
				"ls /proc/self/fd":                                    "0 1 2 3",

				"for f in / /usr /etc /proc/sys/kernel/hostname /sys/kernel /alloc/logs; do test -w $f && echo $f; done": "",
				"for d in /alloc/data /local /secrets /tmp /dev/shm; do touch $d/file; done":                             "",
			}
			group := pod(cluster.Task{Name: "web", User: tc.user, Script: p.Script() + idle})
			group.Meta["podns_share"] = tc.share
			alloc := onNode(t).Run(t, group.Job())
			p.Check(t, alloc, "web")
			p.Exec(t, alloc.WaitRunning(t), "web")
		})
	}
}

func TestTaskGetsItsDirectoriesAndEnvironment(t *testing.T) {
	alloc := onNode(t).Run(t, pod(
		cluster.Task{Name: "web", Config: "command = \"local/run\"\nwork_dir = \"/alloc/data\"", HCL: `
			env { GREETING = "hello there" }
			template {
				destination = "local/run"
				perms       = "755"
				data        = "#!/bin/sh\ntouch here /local/mine /tmp/mine\necho $GREETING from $(pwd)\nexec sleep 1000"
			}`},
		cluster.Task{Name: "side", Script: idle},
	).Job()).WaitRunning(t)
	alloc.WaitLog(t, "web", "hello there from /alloc/data")
	cluster.Probe{
		"ls /alloc/data":           "here",
		"find /local /tmp -type f": "",
		"echo $GREETING":           "",
		"echo $NOMAD_ALLOC_DIR $NOMAD_TASK_DIR $NOMAD_SECRETS_DIR": "/alloc /local /secrets",
	}.Exec(t, alloc, "side")
	alloc.Node.Sh(t, "test -e "+cluster.NomadDir+"/alloc/"+alloc.ID+"/web/local/mine")
}

func TestHostVolumes(t *testing.T) {
	node := onNode(t)
	group := pod(cluster.Task{Name: "web", User: "root", Script: idle, HCL: `
		volume_mount {
			volume      = "data"
			destination = "/srv/rw"
		}
		volume_mount {
			volume      = "data"
			destination = "/srv/ro"
			read_only   = true
		}`})
	group.HCL = `volume "data" {
		type   = "host"
		source = "data"
	}`
	alloc := node.Run(t, group.Job()).WaitRunning(t)
	cluster.Probe{
		"cat /srv/ro/greeting":                     "hello",
		"echo written >/srv/rw/$NOMAD_ALLOC_ID":    "",
		"touch /srv/ro/x 2>&1 | grep -o Read-only": "Read-only",
	}.Exec(t, alloc, "web")
	testenv.WantContains(t, node.Sh(t, "cat /opt/volume/"+alloc.ID), "written")
}
