//go:build e2e

package security

import (
	"fmt"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/hashicorp/nomad/api"

	"podns/netns"
	"podns/test/cluster"
	"podns/test/images"
	"podns/test/testenv"
)

var canaries atomic.Int32

// canary makes a directory on the node that no job is granted, with a file named
// secret. The test fails if anything in it changes.
func canary(t *testing.T, node *cluster.Node) string {
	t.Helper()
	dir := fmt.Sprint("/opt/canary", canaries.Add(1))
	survey := "find " + dir + " -printf '%p %m %u %s %C@\n'"
	before := node.Sh(t, fmt.Sprintf("mkdir %[1]s; echo host:x:4242:4242::/:/bin/sh >%[1]s/secret; chmod 600 %[1]s/secret; %s", dir, survey))
	t.Cleanup(func() {
		if after := node.Sh(t, survey); after != before {
			t.Errorf("the host had\n%s\nand now has\n%s", before, after)
		}
	})
	return dir
}

func TestPlantedLinksAreNotFollowedAtARestart(t *testing.T) {
	t.Parallel()
	for _, tc := range []struct {
		name  string
		task  cluster.Task
		plant string // with the canary as $host
		want  string // in the failure of the restart; if empty, it succeeds
	}{
		{
			"volume in local", cluster.Task{Script: idle, Config: `volumes = ["local/d:/mnt"]`},
			"rmdir /local/d; ln -s $host /local/d", "symbolic link",
		},
		{
			"volume to be created in alloc", cluster.Task{Script: idle, Config: `volumes = ["../alloc/data/d/new:/mnt"]`},
			"mv /alloc/data/d /alloc/data/e; ln -s $host /alloc/data/d", "symbolic link",
		},
		{
			"volume at a dangling link", cluster.Task{Script: idle, Config: `volumes = ["local/d:/mnt"]`},
			"rmdir /local/d; ln -s $host/new /local/d", "symbolic link",
		},
		{
			"command to be made executable", cluster.Task{Config: `command = "/alloc/data/run"`},
			"ln -sf $host/secret /alloc/data/run", "was not found",
		},
		{
			"mount point", cluster.Task{Script: idle, Config: `volumes = ["local/d:/alloc/data/d/point"]`},
			"mv /alloc/data/d /alloc/data/e; ln -s $host /alloc/data/d", "",
		},
		{
			"working directory", cluster.Task{Script: idle, Config: `work_dir = "/local/d/work"`},
			"mv /local/d /local/e; ln -s $host /local/d", "mkdir /local/d",
		},
	} {
		t.Run(tc.name, func(t *testing.T) {
			node := onNode(t)
			host, group := canary(t, node), alone(tc.task)
			group.Tasks = append(group.Tasks, cluster.Task{
				Name: "setup", HCL: `lifecycle { hook = "prestart" }`,
				Script: `printf '#!/bin/sh\nexec sleep 1000' >/alloc/data/run`,
			})
			alloc := node.Run(t, group.Job()).WaitRunning(t, "main")
			alloc.Sh(t, "main", "host="+host+"; "+tc.plant)
			restart(t, alloc)
			if tc.want == "" {
				alloc.WaitRestarted(t, "main", 1)
			} else {
				alloc.WaitEvent(t, "main", api.TaskDriverFailure, tc.want)
			}
		})
	}
}

func TestLinksInARootLeadNowhereOnTheHost(t *testing.T) {
	node := onNode(t)
	host := canary(t, node)
	up := strings.Repeat("../", 10) + host
	image := images.Shell(t, images.Layer{
		"/etc/passwd": {Link: host + "/secret"}, "/etc/hosts": {Link: up + "/secret"},
		"/etc/resolv.conf": {Link: host + "/resolv.conf"}, "/local": {Link: up + "/local"},
		"/data": {Link: host + "/data"}, "/work": {Link: host + "/data"},
	})
	image.Config.Volumes, image.Config.WorkingDir = map[string]struct{}{"/data": {}}, "/work"
	config := fmt.Sprintf("image = %q", images.Serve(t, node).Push(t, "links:1", image))

	alloc := node.Run(t, alone(cluster.Task{Script: idle, Config: config}).Job()).WaitRunning(t)
	if got := alloc.Sh(t, "main", "test ! -e "+host+"/secret; cat /etc/hosts"); !strings.HasPrefix(got, "127.0.0.1") {
		t.Errorf("the link at /etc/hosts leads to %q", got)
	}
	alloc.Sh(t, "main", "ln -s "+host+" /planted; ln -sf "+host+"/secret /etc/group")
	restart(t, alloc)
	alloc.WaitRestarted(t, "main", 1)
	alloc.Sh(t, "main", "test ! -L /planted; test ! -L /etc/group")

	// The host's file would have this user.
	testenv.WantContains(t, refusal(t, node.Run(t, alone(cluster.Task{User: "host", Script: idle, Config: config}).Job())), "not in the image")
}

// podns removes a link that an image has at /etc/hosts, to mount its own file there.
func TestLinkedEtcIsNotClearedOnTheHost(t *testing.T) {
	node := onNode(t)
	const host = "/opt/other-etc"
	node.Sh(t, "mkdir -p "+host+"; ln -sfn elsewhere "+host+"/hosts")
	image := images.Shell(t, images.Layer{"/etc": {Link: host}, host: {Dir: true}})
	config := fmt.Sprintf("image = %q", images.Serve(t, node).Push(t, "etc:1", image))
	node.Run(t, alone(cluster.Task{Script: idle, Config: config}).Job()).WaitRunning(t)
	if got := node.Sh(t, "find "+host+" -mindepth 1 -printf '%f %l'"); got != "hosts elsewhere" {
		t.Errorf("the host's directory now has %q", got)
	}
}

// A start checks its paths, then pulls its image, then mounts. Holding up the pull
// lets a sibling win the race every time.
func TestRacingSiblingCannotRedirectAMount(t *testing.T) {
	t.Parallel()
	for name, source := range map[string]string{"source": "d", "parent of the source": "d/secret", "parent of a new source": "d/new"} {
		t.Run(name, func(t *testing.T) {
			node := onNode(t)
			host, registry := canary(t, node), images.Serve(t, node)
			registry.Push(t, "app:1", images.Shell(t))
			gate := newGate(t, node, registry)
			alloc := node.Run(t, cluster.Group{Tasks: []cluster.Task{
				{Name: "main", Script: idle, Config: fmt.Sprintf(`
					image      = "%s/app:1"
					force_pull = true
					volumes    = ["../alloc/data/%s:/mnt"]`, gate.host, source)},
				{Name: "sibling", Script: idle},
			}}.Job()).WaitRunning(t)

			open := gate.close(t)
			restart(t, alloc)
			testenv.Eventually(t, gate.holdsARequest)
			alloc.Sh(t, "sibling", "mv /alloc/data/d /alloc/data/e; ln -s "+host+" /alloc/data/d")
			open()
			alloc.WaitEvent(t, "main", api.TaskDriverFailure, "a symbolic link is in the way")
		})
	}
}

// A gate passes requests on to a registry, unless it is closed.
type gate struct {
	host    string
	closed  sync.RWMutex
	waiting atomic.Int32
}

func newGate(t *testing.T, node *cluster.Node, registry *images.Registry) *gate {
	t.Helper()
	var listener net.Listener
	testenv.Must(t, netns.Do(node.NetNS(), func() (err error) {
		listener, err = net.Listen("tcp", "127.0.0.1:0")
		return err
	}))
	g := &gate{host: listener.Addr().String()}
	proxy := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: registry.Host})
	proxy.Transport = registry.Transport
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		g.waiting.Add(1)
		g.closed.RLock()
		defer g.closed.RUnlock()
		g.waiting.Add(-1)
		proxy.ServeHTTP(w, r)
	})}
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(func() { server.Close() })
	return g
}

func (g *gate) close(t *testing.T) (open func()) {
	g.closed.Lock()
	open = sync.OnceFunc(g.closed.Unlock)
	t.Cleanup(open)
	return open
}

func (g *gate) holdsARequest() error {
	if g.waiting.Load() == 0 {
		return fmt.Errorf("nobody has asked %s", g.host)
	}
	return nil
}

// Nomad's logmon is root, and opens the names that it expects there.
func TestLogsAreReadOnlyByAnyName(t *testing.T) {
	node := onNode(t)
	// The tmpfs hides the link once /alloc is mounted, so that /alloc/logs leads elsewhere.
	astray := images.Shell(t, images.Layer{"/alloc": {Link: "/hop/link"}, "/hop/link": {Link: "/real"}, "/real": {Dir: true}})
	a := attempts{
		"touch /real/data/x /shared/data/x":      "",
		"touch /real/logs/x":                     readOnly,
		"touch /shared/logs/x":                   readOnly,
		"touch /logs/x":                          readOnly,
		"touch /all/alloc/logs/x":                readOnly,
		"cd /shared; mv logs old && mv old logs": "busy",
	}
	a.check(t, node.Run(t, alone(cluster.Task{Script: a.script(), Config: fmt.Sprintf(`
		image   = %q
		volumes = ["../alloc:/shared", "../alloc/logs:/logs", "..:/all:ro"]
		mount {
			type   = "tmpfs"
			target = "/hop"
		}`, images.Serve(t, node).Push(t, "astray:1", astray))}).Job()))

	whole := alone(cluster.Task{Script: idle, Config: `volumes = ["..:/all"]`})
	testenv.WantContains(t, refusal(t, node.Run(t, whole.Job())), "host_paths")
}

func TestHostPathGrantCoversNothingElse(t *testing.T) {
	node := onNode(t)
	host := canary(t, node)
	node.Sh(t, "mkdir -p /opt/granted /opt/granted-not /opt/shown/sub; mount -t tmpfs tmpfs /opt/shown/sub; ln -sfn "+host+" /opt/granted/link")
	a := attempts{"touch /granted/x": "", "touch /shown/x": readOnly, "touch /shown/sub/x": readOnly}
	a.check(t, runTrusted(t, node, alone(cluster.Task{User: "root", Script: a.script(), Config: `volumes = ["/opt/granted:/granted", "/opt/shown:/shown:ro"]`})))

	got := refusal(t, runTrusted(t, node, alone(cluster.Task{Script: idle, Config: `volumes = [
		"/opt/granted/link:/a", "/opt/granted/../cni:/b", "/opt/granted-not:/c", "/opt/shown:/d", "../../../plugins:/e",
	]`})))
	testenv.WantContains(t, got, fmt.Sprintf(`host_paths = [%q, "/opt/cni", "/opt/granted-not", %q, "/opt/shown"]`, host, cluster.PluginDir))
}
