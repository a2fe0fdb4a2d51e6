//go:build e2e

package faults

import (
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"strings"
	"testing"

	"github.com/hashicorp/nomad/api"

	"podns/netns"
	"podns/test/cluster"
	"podns/test/images"
	"podns/test/testenv"
)

// A slowRegistry holds back an image's blobs until it is opened.
type slowRegistry struct {
	image string
	asked chan struct{} // hears of each request that is held
	open  chan struct{}
}

func newSlowRegistry(t *testing.T, n *cluster.Node) *slowRegistry {
	t.Helper()
	registry := images.Serve(t, n)
	registry.Push(t, "shell:1", images.Shell(t))
	proxy := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: registry.Host})
	proxy.Transport = registry.Transport

	var listener net.Listener
	testenv.Must(t, netns.Do(n.NetNS(), func() (err error) {
		listener, err = net.Listen("tcp", "127.0.0.1:0")
		return err
	}))
	r := &slowRegistry{image: listener.Addr().String() + "/shell:1", asked: make(chan struct{}, 100), open: make(chan struct{})}
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		if strings.Contains(req.URL.Path, "/blobs/") {
			r.asked <- struct{}{}
			select {
			case <-r.open:
			case <-req.Context().Done():
				return
			}
		}
		proxy.ServeHTTP(w, req)
	})}
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(func() { server.Close() })
	return r
}

// pulling runs a pod on a new node, and returns in the middle of its pull.
func pulling(t *testing.T, config string) (*node, *slowRegistry, *cluster.Alloc) {
	t.Helper()
	t.Parallel()
	machine := cluster.NewNode(t, cluster.NodeConfig{})
	registry := newSlowRegistry(t, machine)
	n := takeStock(t, machine)
	group := webPod("host")
	group.Tasks[0].Config += fmt.Sprintf("\nimage = %q\n%s", registry.image, config)
	alloc := n.Run(t, group.Job())
	testenv.Eventually(t, func() error {
		if len(registry.asked) == 0 {
			return errors.New("the pull has not begun")
		}
		return nil
	})
	return n, registry, alloc
}

func TestStopDuringAPullLeavesNothing(t *testing.T) {
	n, registry, alloc := pulling(t, "")
	alloc.WaitRunning(t, "side")
	n.Cluster.Nomad(t, "job", "stop", "-detach", alloc.Job.ID)
	alloc.WaitEvent(t, "side", api.TaskKilled)
	close(registry.open)
	n.stop(t, alloc)
	n.wantNoHolds(t)
}

func TestStopDuringAPullThatNeverEndsLeavesNothing(t *testing.T) {
	n, _, alloc := pulling(t, `image_pull_timeout = "3s"`)
	n.stop(t, alloc)
	alloc.WaitEvent(t, "web", api.TaskDriverFailure, "image_pull_timeout")
	n.wantNoHolds(t)
}

func TestPullOutlastsAKilledDriverAndItsHoldARestart(t *testing.T) {
	n, registry, alloc := pulling(t, "")
	n.killDriver(t)
	close(registry.open)
	alloc.WaitRunning(t).WaitHTTP(t, "http", "/")
	alloc.WaitEvent(t, "web", api.TaskDriverMessage, "Starting afresh: podns was interrupted")

	check := n.untouched(t, alloc)
	n.killDriver(t)
	check(t)
	if holds := n.holds(t); len(holds) != 1 {
		t.Errorf("the running task's image has the holds %q", holds)
	}
	n.stop(t, alloc)
	n.wantNoHolds(t)
}
