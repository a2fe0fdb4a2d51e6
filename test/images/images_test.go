//go:build e2e

package images_test

import (
	"fmt"
	"os"
	"testing"

	"podns/test/cluster"
	"podns/test/images"
)

func TestMain(m *testing.M) { os.Exit(cluster.Main(m)) }

func TestProgramRunsFromAServedImage(t *testing.T) {
	node := cluster.NewNode(t, cluster.NodeConfig{})
	image := images.Serve(t, node).Push(t, "redis:1", images.Shell(t, images.Programs(t, "redis-server")))
	node.Run(t, cluster.Group{Tasks: []cluster.Task{
		{Name: "main", Script: "redis-server --version", Config: fmt.Sprintf("image = %q", image)},
	}}.Job()).WaitLog(t, "main", "Redis server v=")
}
