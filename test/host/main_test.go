//go:build e2e

package host

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"podns/test/cluster"
	"podns/test/testenv"
)

// neighbour is the host at the other end of eth0: see lan.service.
const neighbour = "http://198.18.0.1/"

// guest gates a test, and returns the machine. Only scripts/test-vm boots one with this unit.
func guest(t *testing.T) *cluster.Node {
	t.Helper()
	if parameters, _ := os.ReadFile("/proc/cmdline"); !strings.Contains(string(parameters), "podns-test.service") {
		t.Skip("takes over the machine: run make test-vm")
	}
	return cluster.ThisMachine(t, "podns-vm", "/var/log")
}

func sh(t *testing.T, script string) string {
	t.Helper()
	return strings.TrimSpace(testenv.Run(t, "sh", "-ec", script))
}

// waitSh waits until a script succeeds.
func waitSh(t *testing.T, script string) {
	t.Helper()
	testenv.Eventually(t, func() error {
		if out, err := exec.Command("sh", "-ec", script).CombinedOutput(); err != nil {
			return fmt.Errorf("%s: %w: %s", script, err, out)
		}
		return nil
	})
}

// install does what the README tells an operator to.
func install(t *testing.T, node *cluster.Node) {
	t.Helper()
	testenv.Run(t, "cp", "-r", "testdata/root/.", "/")
	sh(t, `ln -s "$(command -v nomad)" /usr/bin/nomad; mkdir -m 777 /var/lib/volume`)
	packages, _ := filepath.Glob(filepath.Join(os.Getenv("PODNS_DIST"), "*.deb"))
	testenv.Run(t, "dpkg", append([]string{"--install"}, packages...)...)
	sh(t, "podns install; systemctl enable --now lan.service srv-volume.mount; systemctl enable --now nomad")
	waitReady(t, node)
}

func waitReady(t *testing.T, node *cluster.Node) {
	t.Helper()
	testenv.Eventually(t, func() error {
		nodes, _, err := node.Cluster.API.Nodes().List(nil)
		if err != nil {
			return err
		}
		if len(nodes) == 0 || nodes[0].Status != "ready" || nodes[0].Drivers["podns"] == nil || !nodes[0].Drivers["podns"].Healthy {
			return errors.New("no node is ready for podns")
		}
		return nil
	})
}

func TestBeforeReboot(t *testing.T) {
	node := guest(t)
	install(t, node)
	pod := startDatabase(t, node)
	t.Run("scope", func(t *testing.T) { testScope(t, pod) })
	t.Run("repair", func(t *testing.T) { testFlushedBridgeIsRepaired(t, pod) })
	t.Run("networkd", func(t *testing.T) { testNetworkdIsSurvivedAndThenKeptAway(t, pod) })
	t.Run("NetworkManager", func(t *testing.T) { testNetworkManagerLeavesOurLinksAlone(t, pod) })
	t.Run("firewalld", func(t *testing.T) { testFirewalldLetsPodsThrough(t, pod) })
	t.Run("restarts", func(t *testing.T) { testRestartsDisturbNothing(t, pod) })
}

func TestAfterReboot(t *testing.T) {
	node := guest(t)
	waitReady(t, node)
	pod := node.Cluster.Job(databaseJob).Allocs(t, 1)[0]
	t.Run("shutdown", func(t *testing.T) { testShutdownWasOrderly(t, pod) })
	t.Run("return", func(t *testing.T) { testPodCameBack(t, pod) })
	// The suites that follow need the emulator's time.
	sh(t, "systemctl stop nomad; systemctl kill nomad || true")
	t.Run("stop", testStoppingTheSliceStopsThePods)
}
