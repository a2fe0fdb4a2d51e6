//go:build e2e

package e2e

import (
	"testing"

	"podns/test/cluster"
)

// systemd does this.
func TestTaskMayLetGoOfItsTerminalAndComeBack(t *testing.T) {
	alloc := onNode(t).Run(t, cluster.Group{Meta: map[string]string{"podns_share": "all"}, Tasks: []cluster.Task{{
		Name: "app", Config: "tty = true", Script: "exec </dev/null >/dev/null 2>&1; sleep 1; echo after >/dev/console; " + idle,
	}}}.Job())
	alloc.WaitLog(t, "app", "after")
	alloc.WaitRunning(t)
}
