//go:build e2e

package e2e

import (
	"fmt"
	"strings"
	"testing"

	"podns/test/cluster"
	"podns/test/testenv"
)

func TestFingerprintDescribesTheNode(t *testing.T) {
	node := onNode(t)
	info := node.Info(t)
	if driver := info.Drivers["podns"]; driver == nil || !driver.Healthy {
		t.Fatalf("the driver is not healthy: %+v", driver)
	}
	if info.Attributes["driver.podns.version"] == "" {
		t.Error("driver.podns.version is not set")
	}
	for name, want := range map[string]string{
		"driver.podns.cgroups": node.Sh(t, "test -e /sys/fs/cgroup/cgroup.controllers && echo v2 || echo v1"),
		"driver.podns.wall":    "true",
	} {
		if got := info.Attributes[name]; got != want {
			t.Errorf("%s is %q, want %q", name, got, want)
		}
	}
}

func TestDriverWithoutRootIsUnhealthy(t *testing.T) {
	t.Parallel()
	node := cluster.NewNode(t, cluster.NodeConfig{NoCNI: true})
	node.StopAgent()
	const plugin, public = cluster.PluginDir + "/podns", "/opt/podns-for-all"
	node.Sh(t, "mv "+plugin+" "+public)
	node.WriteFile(t, plugin, "#!/bin/sh\nexec setpriv --reuid 65534 --regid 65534 --clear-groups "+public+"\n")
	node.Sh(t, "chmod +x "+plugin)
	node.StartAgent(t)

	testenv.Eventually(t, func() error {
		if driver := node.Info(t).Drivers["podns"]; driver == nil || driver.Healthy || !strings.Contains(driver.HealthDescription, "root") {
			return fmt.Errorf("the driver reports %+v", driver)
		}
		return nil
	})
}
