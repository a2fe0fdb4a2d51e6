//go:build e2e

package e2e

import (
	"fmt"
	"strings"
	"testing"

	"podns/test/cluster"
	"podns/test/testenv"
)

func TestHelloExampleSeesItsSibling(t *testing.T) {
	alloc := onNode(t).Run(t, cluster.Example(t, "hello.nomad.hcl")).WaitRunning(t)
	// The watcher's own sleep has always ended by the time that it looks.
	testenv.Eventually(t, func() error {
		if seen := alloc.Stdout("watcher"); !strings.Contains(seen, "podns-pause\n") || !strings.Contains(seen, "sleep\n") {
			return fmt.Errorf("the watcher sees %q", seen)
		}
		return nil
	})
}
