//go:build e2e

package e2e

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	"podns/test/cluster"
	"podns/test/testenv"
)

func TestHelloExampleNeedsNoWall(t *testing.T) {
	alloc := onNode(t).Run(t, cluster.Example(t, "hello.nomad.hcl")).WaitRunning(t)
	testenv.Eventually(t, func() error {
		if seen := alloc.Stdout("watcher"); !regexp.MustCompile(`\d\d:\d\d:\d\d`).MatchString(seen) {
			return fmt.Errorf("the watcher sees %q", seen)
		}
		return nil
	})
	if seen := alloc.Sh(t, "watcher", "cat /proc/1/comm"); strings.Contains(seen, "podns-pause") {
		t.Error("the README's first job shares pids, which not every supported kernel can")
	}
}

func TestPidsExampleSeesItsSibling(t *testing.T) {
	alloc := onNode(t).Run(t, cluster.Example(t, "pids.nomad.hcl")).WaitRunning(t)
	// The watcher's own sleep has always ended by the time that it looks.
	testenv.Eventually(t, func() error {
		if seen := alloc.Stdout("watcher"); !strings.Contains(seen, "podns-pause\n") || !strings.Contains(seen, "sleep\n") {
			return fmt.Errorf("the watcher sees %q", seen)
		}
		return nil
	})
}
