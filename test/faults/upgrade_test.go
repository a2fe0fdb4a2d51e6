//go:build e2e

package faults

import (
	"fmt"
	"os"
	"testing"

	"podns/test/cluster"
	"podns/test/testenv"
)

func TestNewBinaryManagesRunningPods(t *testing.T) {
	t.Parallel()
	n := newNode(t, cluster.NodeConfig{})
	old := n.serve(t, webPod("cni/podns"))
	check := n.untouched(t, old)
	shim := n.shim(t, old)

	next := os.Getenv("PODNS_FAILPOINTS_BINARY") // any other build will do
	n.InstallPodns(t, next)
	n.StopAgent()
	n.StartAgent(t)
	check(t)

	n.Cluster.Nomad(t, "alloc", "restart", "-task", "web", old.ID)
	old.WaitRestarted(t, "web", 1)
	old.WaitHTTP(t, "http", "/")
	fresh := n.serve(t, webPod("cni/podns"))
	n.Sh(t, fmt.Sprintf("cmp /proc/%d/exe %s; cmp /proc/%d/exe %s", shim, testenv.ShimOf(os.Getenv("PODNS_BINARY")), n.shim(t, fresh), testenv.ShimOf(next)))
	n.stop(t, old, fresh)
}

func TestCreateNetworkChangesUnderRunningPods(t *testing.T) {
	t.Parallel()
	for _, from := range []bool{false, true} {
		t.Run(fmt.Sprintf("from %t", from), func(t *testing.T) {
			t.Parallel()
			n := newNode(t, cluster.NodeConfig{Plugin: createNetwork(from)})
			alloc := n.serve(t, webPod("bridge"))
			check := n.untouched(t, alloc)

			n.ConfigurePlugin(t, createNetwork(!from))
			n.StopAgent()
			n.StartAgent(t)
			check(t)

			n.Cluster.Nomad(t, "alloc", "restart", "-task", "web", alloc.ID)
			alloc.WaitRestarted(t, "web", 1)
			alloc.WaitHTTP(t, "http", "/")
			waitManaged(t, alloc)
			alloc.Sh(t, "side", "busybox wget -qO- http://127.0.0.1/")
			n.stop(t, alloc)
		})
	}
}
