package cluster

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"podns/test/testenv"
)

// Docker is how Nomad's docker driver is set up on a node.
type Docker struct {
	// InfraImage holds a group's network namespace open, so its command must not end.
	// Nomad's default is in a public registry, which no node can reach.
	InfraImage string
	Plugin     string // more of the body of the driver's config block
}

const dockerSocket = "/run/docker.sock" // in the node's own /run

// The engine logs little, and does without its proxy process for each published port.
const daemonJSON = `{
  "hosts":          ["unix://` + dockerSocket + `"],
  "data-root":      "/opt/nomad/docker",
  "storage-driver": "overlay2",
  "userland-proxy": false,
  "default-cgroupns-mode": "private",
  "log-level":      "warn"
}`

const dockerHCL = `
client {
  options { "driver.denylist" = "java,qemu" }
}
plugin "docker" {
  config {
    endpoint    = "unix://` + dockerSocket + `"
    infra_image = %q
    %s
  }
}
`

// StartDocker runs Docker Engine on the node until the test ends or the node reboots,
// and restarts the agent with Nomad's docker driver. The engine is the one that
// scripts/deps has unpacked, or else the one on PATH.
func (n *Node) StartDocker(tb testing.TB, docker Docker) {
	tb.Helper()
	n.WriteFile(tb, "/etc/docker/daemon.json", daemonJSON)
	n.WriteFile(tb, ConfigDir+"/docker.hcl", fmt.Sprintf(dockerHCL, docker.InfraImage, docker.Plugin))

	root := filepath.Join(fromMake(tb, "PODNS_TOOLS"), "docker")
	n.Start(tb, "env", fmt.Sprintf("PATH=%s/usr/sbin:%[1]s/usr/bin:%s", root, os.Getenv("PATH")), "dockerd")
	n.StopAgent()
	// A driver that finds no engine looks again only half a minute later.
	testenv.Eventually(tb, func() error {
		return n.Command("curl", "--fail", "--max-time", "10", "--unix-socket", dockerSocket, "http://localhost/_ping").Run()
	})
	n.StartAgent(tb)
	testenv.Eventually(tb, func() error {
		if driver := n.Info(tb).Drivers["docker"]; driver == nil || !driver.Healthy {
			return fmt.Errorf("the docker driver of %s is %+v", n.Name, driver)
		}
		return nil
	})
}
