//go:build e2e

package cli

import (
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"

	"podns/test/cluster"
	"podns/test/images"
	"podns/test/testenv"
)

type storedImage struct{ Refs, Holders []string }

func debugSh(t *testing.T, alloc *cluster.Alloc, script string, flags ...string) outcome {
	t.Helper()
	return podns(t, alloc.Node, append(append([]string{"debug", alloc.ID[:8]}, flags...), "--", "sh", "-ec", script)...)
}

// onTerminal runs a command line of podns's with a terminal, on which input is typed.
func onTerminal(t *testing.T, node *cluster.Node, args, input string) outcome {
	t.Helper()
	cmd := node.Command("env", "TERM=xterm", "script", "-qec", "stty rows 30 cols 111; "+installed+" "+args, "/dev/null")
	keyboard, err := cmd.StdinPipe()
	testenv.Must(t, err)
	_, err = fmt.Fprint(keyboard, input)
	testenv.Must(t, err)
	return run(t, cmd)
}

func TestDebugAPodWithoutAShell(t *testing.T) {
	t.Parallel()
	node := cluster.NewNode(t, cluster.NodeConfig{})
	registry := images.Serve(t, node)
	bare := registry.Push(t, "bare:1", images.Image{
		Layers: []images.Layer{images.Programs(t, "sleep"), {"/etc/app.conf": {Content: "the workload's file"}}},
		Config: images.Config{Cmd: []string{"/usr/bin/sleep", "1002"}, User: "1234"},
	})
	tools := registry.Push(t, "tools:1", images.Shell(t, images.Layer{"/marker": {Content: "the tools' file"}}))
	empty := node.Inventory(t)
	alloc := node.Run(t, cluster.Group{Tasks: []cluster.Task{{Name: "app", Config: "image = " + cluster.Quote(bare)}}}.Job()).WaitRunning(t)
	address := decode[pod](t, podns(t, node, "inspect", "--json", alloc.ID)).Interfaces[0].Addrs[0]
	running := node.Inventory(t)

	held := func() (holders []string) {
		for _, image := range decode[[]storedImage](t, podns(t, node, "images", "--json")) {
			holders = append(holders, image.Holders...)
		}
		return holders
	}
	wantLeft := func(holds int) {
		t.Helper()
		testenv.Eventually(t, func() error {
			if scratch, _ := os.ReadDir(node.Path(cluster.DataDir + "/debug")); len(scratch) > 0 || len(held()) != holds {
				return fmt.Errorf("left: %v, and the holds %q", scratch, held())
			}
			return nil
		})
	}

	const look = "cat /proc/1/root/etc/app.conf /proc/1/cmdline; ip address show eth0; touch /tmp/x /alloc/data/x; "
	debugSh(t, alloc, look+"echo oops >&2; exit 7").want(t, 7, "the workload's file", "1002", address, "oops")
	debugSh(t, alloc, look+"cat /marker; touch /new", "--image", tools).want(t, 0, "the workload's file", address, "the tools' file")
	debugSh(t, alloc, "touch /usr/x").want(t, 1, "Read-only")
	onTerminal(t, node, "debug "+alloc.ID, "stty size; tty; exit 9\n").want(t, 9, "30 111", "/dev/pts/0")
	podns(t, node, "debug", alloc.ID, "--", "no-such-program").want(t, 125, "no-such-program")
	podns(t, node, "debug", alloc.ID, "--task", "other").want(t, 125, `task "other" is not running`)
	piped := node.Command(installed, "debug", alloc.ID, "--", "tr", "a-z", "A-Z")
	piped.Stdin = strings.NewReader("through")
	run(t, piped).want(t, 0, "THROUGH")
	node.WaitClean(t, running)
	wantLeft(1)

	start := func() *cluster.Process {
		process := node.Start(t, installed, "debug", alloc.ID, "--image", tools, "--", "sleep", "1003")
		node.PID(t, "sleep 1003")
		return process
	}
	// A session outlives the driver, and its image is safe from prune.
	session := start()
	pid := node.PID(t, "sleep 1003")
	node.StopAgent()
	podns(t, node, "prune").want(t, 0, "0 images removed")
	node.StartAgent(t)
	if node.PID(t, "sleep 1003") != pid {
		t.Error("the debug task did not survive the agent's restart")
	}
	session.Stop(syscall.SIGTERM)
	wantLeft(1)

	start().Stop(syscall.SIGKILL)
	wantFinding(t, node, finding{"leftovers", "warn", "1 debug task"})
	podns(t, node, "prune").want(t, 0, "removed "+tools)
	wantLeft(1)

	// One is killed and one still runs when the pod ends.
	start().Stop(syscall.SIGKILL)
	node.WaitClean(t, running)
	start()
	alloc.Job.Stop(t)
	wantLeft(0)
	node.WaitClean(t, empty)
}

func TestDebugSeesThroughTheWallAndLeavesItUp(t *testing.T) {
	node := onSharedNode(t)
	alloc := node.Run(t, cluster.Group{Mode: "cni/podns", Meta: map[string]string{"podns_share": "all"}, Tasks: []cluster.Task{
		{Name: "a", Script: "exec sleep 1004", HCL: `env { SECRET = "of-task-a" }`},
		{Name: "b", Script: idle},
		{Name: "private", Script: "exec sleep 1005", Config: `pid_mode = "private"`},
	}}.Job()).WaitRunning(t)
	node.PID(t, "sleep 1004")
	node.PID(t, "sleep 1005")

	const read = `cat /proc/$(pgrep -f '^sleep 1004')/environ`
	debugSh(t, alloc, read+"; hostname").want(t, 0, "SECRET=of-task-a", "app-"+alloc.ID[:8])
	debugSh(t, alloc, "cat /proc/1/cmdline", "--task", "private").want(t, 0, "1005")
	testenv.WantContains(t, alloc.Exec(t, "b", "sh", "-c", read).Stderr, "Permission denied")
	debugSh(t, alloc, "touch /alloc/logs/x").want(t, 1, "Read-only")
}

func TestDebugOnTheHostsNetwork(t *testing.T) {
	node := onSharedNode(t)
	alloc := node.Run(t, cluster.Group{Tasks: []cluster.Task{{Name: "a", Script: "exec sleep 1006"}, {Name: "b", Script: idle}}}.Job()).WaitRunning(t)
	node.PID(t, "sleep 1006")
	debugSh(t, alloc, "cat /proc/1/cmdline; ip address; ip link add x type bridge").want(t, 2, "1006", node.Addr, "not permitted", "--task can name b")
}
