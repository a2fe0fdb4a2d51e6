//go:build e2e

package e2e

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/nomad/api"

	"podns/test/cluster"
	"podns/test/testenv"
)

func TestNomadAllocCommands(t *testing.T) {
	onBothNodes(t, func(t *testing.T, node *cluster.Node) {
		alloc := node.Run(t, pod(cluster.Task{Name: "web", Script: `
			trap 'echo got SIGUSR1' USR1
			ballast=$(head -c 8M /dev/zero | tr '\0' x)
			echo opened stdout as $(id -un) >/dev/stdout
			echo opened stderr as $(id -un) >/dev/stderr
			while :; do sleep 1000 & wait; done`,
		}).Job()).WaitRunning(t)
		alloc.WaitLog(t, "web", "opened stdout")
		alloc.WaitLog(t, "web", "opened stderr")
		c := node.Cluster

		if got := c.Nomad(t, "alloc", "logs", "-stdout", alloc.ID); got != "opened stdout as nobody\n" {
			t.Errorf("logs: got %q", got)
		}
		if got := c.Nomad(t, "alloc", "logs", "-stderr", alloc.ID); got != "opened stderr as nobody\n" {
			t.Errorf("logs -stderr: got %q", got)
		}

		var stdout, stderr strings.Builder
		cmd := c.Command("alloc", "exec", alloc.ID, "sh", "-c", "tr a-z A-Z; echo $NOMAD_TASK_NAME >/dev/stderr; exit 5")
		cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader("input\n"), &stdout, &stderr
		err := cmd.Run()
		if status, ok := errors.AsType[*exec.ExitError](err); !ok || status.ExitCode() != 5 || stdout.String() != "INPUT\n" || stderr.String() != "web\n" {
			t.Errorf("exec: got %v, stdout %q, stderr %q", err, &stdout, &stderr)
		}

		c.Nomad(t, "alloc", "signal", "-s", "SIGUSR1", alloc.ID)
		alloc.WaitLog(t, "web", "got SIGUSR1")

		testenv.Eventually(t, func() error {
			stats, err := c.API.Allocations().Stats(alloc.Info(t), nil)
			if err != nil {
				return err
			}
			memory := stats.ResourceUsage.MemoryStats
			if used := max(memory.RSS, memory.Usage); used < 8<<20 || used > 100<<20 {
				return fmt.Errorf("a task that holds 8 MiB is said to use %d bytes", used)
			}
			return nil
		})
		testenv.WantContains(t, c.Nomad(t, "alloc", "status", "-stats", alloc.ID), "Memory Stats", "CPU Stats", "MiB/300 MiB")

		c.Nomad(t, "alloc", "restart", alloc.ID)
		alloc.WaitRestarted(t, "web", 1)
		alloc.WaitLog(t, "web", "got SIGUSR1\nopened stdout")
	})
}

func TestExecWithATerminal(t *testing.T) {
	node := onNode(t)
	alloc := node.Run(t, pod(cluster.Task{Name: "web", Script: idle}).Job()).WaitRunning(t)
	const script = `
		await() { until [ "$(stty size)" = "$1" ]; do sleep 0.05; done; echo "size $1"; }
		echo "terminal $(tty)" >/dev/tty
		await '24 80'
		await '50 132'
		read line
		trap 'exit 3' INT
		echo "read $line"
		while :; do sleep 0.05; done`

	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	stdin, keyboard := io.Pipe()
	defer keyboard.Close()
	screen, stdout := io.Pipe()
	sizes := make(chan api.TerminalSize, 2)
	info := alloc.Info(t)
	var code int
	go func() {
		var err error
		code, err = node.Cluster.API.Allocations().Exec(ctx, info, "web", true, []string{"sh", "-c", script}, stdin, stdout, stdout, sizes, nil)
		stdout.CloseWithError(err)
	}()
	lines := bufio.NewScanner(screen)
	expect := func(text string) {
		t.Helper()
		for lines.Scan() {
			if t.Log(lines.Text()); strings.Contains(lines.Text(), text) {
				return
			}
		}
		t.Fatalf("the session ended before %q: %v", text, lines.Err())
	}

	expect("terminal /dev/pts/")
	sizes <- api.TerminalSize{Height: 24, Width: 80}
	expect("size 24 80")
	sizes <- api.TerminalSize{Height: 50, Width: 132}
	expect("size 50 132")
	fmt.Fprint(keyboard, "typed\r")
	expect("read typed")
	fmt.Fprint(keyboard, "\x03") // Ctrl-C
	_, err := io.Copy(io.Discard, screen)
	if err != nil || code != 3 {
		t.Errorf("after Ctrl-C: exit code %d, error %v; want 3", code, err)
	}
}

// A template's change_script is the one use of ExecTask that needs no Consul.
func TestChangeScriptRunsInTheTask(t *testing.T) {
	node := onNode(t)
	path := fmt.Sprint("change-script/", time.Now().UnixNano())
	set := func(value string) {
		t.Helper()
		_, _, err := node.Cluster.API.Variables().Create(&api.Variable{Path: path, Items: api.VariableItems{"value": value}}, nil)
		testenv.Must(t, err)
	}
	set("old")
	alloc := node.Run(t, pod(cluster.Task{Name: "web", Script: idle, HCL: `
		template {
			destination = "local/value"
			data        = "{{ with nomadVar \"` + path + `\" }}{{ .value }}{{ end }}"
			change_mode = "script"
			splay       = "1ms"
			wait {
				min = "10ms"
				max = "20ms"
			}
			change_script {
				command = "/bin/sh"
				args    = ["-c", "cp /local/value /tmp/seen; exit 4"]
				timeout = "30s"
			}
		}`}).Job()).WaitRunning(t)

	set("new")
	alloc.WaitEvent(t, "web", "Task hook failed", "exit", "4")
	cluster.Probe{"cat /tmp/seen": "new"}.Exec(t, alloc, "web")
}
