//go:build e2e

package e2e

import (
	"strings"
	"testing"

	"podns/test/cluster"
)

func TestExecOfAMissingCommandSaysSo(t *testing.T) {
	alloc := onNode(t).Run(t, cluster.Group{Tasks: []cluster.Task{{Name: "app", Script: idle}}}.Job()).WaitRunning(t)
	if result := alloc.Exec(t, "app", "no-such-program"); result.Code != 127 || !strings.Contains(result.Stderr, `"no-such-program" was not found`) {
		t.Errorf("got %+v", result)
	}
}
