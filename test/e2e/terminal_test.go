//go:build e2e

package e2e

import (
	"io"
	"strings"
	"testing"

	"github.com/hashicorp/nomad/api"

	"podns/test/cluster"
	"podns/test/testenv"
)

// The size comes in a frame of its own, after the command, and here after input too.
func TestExecKnowsItsTerminalsSizeFromTheStart(t *testing.T) {
	node := onNode(t)
	alloc := node.Run(t, cluster.Group{Tasks: []cluster.Task{{Name: "app", Script: idle}}}.Job()).WaitRunning(t)
	alloc.Sh(t, "app", "true")
	for range 10 {
		stdin, keyboard := io.Pipe()
		sizes := make(chan api.TerminalSize, 1)
		go func() {
			_, _ = io.WriteString(keyboard, "typed ")
			_, _ = io.WriteString(keyboard, "early\n")
			sizes <- api.TerminalSize{Height: 31, Width: 97}
		}()
		var screen strings.Builder
		command := []string{"sh", "-c", `stty size; read line; echo "read $line"`}
		_, err := node.Cluster.API.Allocations().Exec(t.Context(), alloc.Info(t), "app", true, command, stdin, &screen, &screen, sizes, nil)
		testenv.Must(t, err)
		testenv.Must(t, keyboard.Close())
		testenv.WantContains(t, screen.String(), "31 97", "read typed early")
	}
}

// systemd does this.
func TestTaskMayLetGoOfItsTerminalAndComeBack(t *testing.T) {
	alloc := onNode(t).Run(t, cluster.Group{Meta: map[string]string{"podns_share": "all"}, Tasks: []cluster.Task{{
		Name: "app", Config: "tty = true", Script: "exec </dev/null >/dev/null 2>&1; sleep 1; echo after >/dev/console; " + idle,
	}}}.Job())
	alloc.WaitLog(t, "app", "after")
	alloc.WaitRunning(t)
}
