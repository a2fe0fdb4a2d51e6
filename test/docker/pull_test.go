//go:build e2e

package docker

import (
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hashicorp/nomad/api"

	"podns/netns"
	"podns/test/cluster"
	"podns/test/images"
	"podns/test/testenv"
)

// saying is an image whose command prints a text.
func saying(t *testing.T, text string) images.Image {
	image := images.Shell(t, images.Layer{"/text": {Content: text + "\n"}})
	image.Config.Cmd = []string{"sh", "-c", "cat /text; " + idle}
	return image
}

// inFront serves a registry at another port of the node, where alter can change each answer.
func inFront(t *testing.T, node *cluster.Node, registry *images.Registry, alter func(*http.Response)) (host string) {
	t.Helper()
	proxy := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: registry.Host})
	proxy.Transport, proxy.FlushInterval = registry.Transport, -1
	proxy.ErrorLog = log.New(t.Output(), "", 0)
	proxy.ModifyResponse = func(response *http.Response) error {
		alter(response)
		return nil
	}
	server := &httptest.Server{Config: &http.Server{Handler: proxy}}
	testenv.Must(t, netns.Do(node.NetNS(), func() (err error) {
		server.Listener, err = net.Listen("tcp", "127.0.0.1:0")
		return err
	}))
	server.Start()
	t.Cleanup(server.Close)
	return server.Listener.Addr().String()
}

// A trickle gives a few bytes at a time, for as long as slow is set.
type trickle struct {
	io.ReadCloser
	slow *atomic.Bool
}

func (r trickle) Read(p []byte) (int, error) {
	if r.slow.Load() {
		time.Sleep(50 * time.Millisecond)
		p = p[:min(len(p), 256)]
	}
	return r.ReadCloser.Read(p)
}

// retrying runs a task that Nomad restarts if it may.
func retrying(t *testing.T, node *cluster.Node, main cluster.Task) *cluster.Alloc {
	return node.Run(t, cluster.Group{HCL: "restart {\nattempts = 1000\ninterval = \"1h\"\nmode = \"fail\"\n}", Tasks: []cluster.Task{main}}.Job())
}

func TestSlowPullReportsProgressAndHeedsItsTimeout(t *testing.T) {
	node, registry := onNode(t)
	// A layer of its own, or the node would have it from another test.
	unique := images.Layer{"/padding": {Content: t.Name() + strings.Repeat(".", 4<<20)}}
	image := saying(t, "pulled")
	image.Layers = append(image.Layers, unique)
	registry.Push(t, "slow:1", image)
	var slow atomic.Bool
	slow.Store(true)
	defer slow.Store(false)
	name := inFront(t, node, registry, func(r *http.Response) { r.Body = trickle{r.Body, &slow} }) + "/slow:1"

	patient, hasty := run(t, node, task(name, "")), retrying(t, node, task(name, "", `image_pull_timeout = "1s"`))
	patient.WaitEvent(t, "main", api.TaskDriverMessage, "Pulling image "+name+": ", "MiB, ", " of 3 layers")
	hasty.WaitEvent(t, "main", api.TaskDriverFailure, name, "raise image_pull_timeout")
	slow.Store(false)
	patient.WaitLog(t, "main", "pulled")
	hasty.WaitLog(t, "main", "pulled")
}

func TestOnlyAPassingFailureIsRecoverable(t *testing.T) {
	node, registry := onNode(t)
	registry.Push(t, "app:1", saying(t, "pulled"))
	var down atomic.Bool
	down.Store(true)
	flaky := inFront(t, node, registry, func(r *http.Response) {
		if down.Load() {
			r.StatusCode = http.StatusServiceUnavailable
		}
	}) + "/app:1"
	damaged := inFront(t, node, registry, func(r *http.Response) {
		if strings.Contains(r.Request.URL.Path, "/blobs/") {
			r.Body.Close()
			r.Body = http.NoBody
			r.Header.Del("Content-Length")
		}
	}) + "/app:1"
	late := registry.Host + "/app:2"
	passing, early, broken := retrying(t, node, task(flaky, "")), retrying(t, node, task(late, "")), retrying(t, node, task(damaged, ""))

	passing.WaitEvent(t, "main", api.TaskDriverFailure, flaky, "503")
	down.Store(false)
	passing.WaitLog(t, "main", "pulled")

	early.WaitEvent(t, "main", api.TaskDriverFailure, late, "manifest unknown")
	registry.Push(t, "app:2", saying(t, "pushed late"))
	early.WaitLog(t, "main", "pushed late")

	wantRefusal(t, broken, damaged, "damaged or forged")
	broken.WaitEvent(t, "main", api.TaskNotRestarting, "unrecoverable")
}

func TestImagePulledWithALoginIsNotLent(t *testing.T) {
	node, registry := onNode(t)
	registry.Push(t, "private:1", saying(t, "let in"))
	image := inFront(t, node, registry, func(r *http.Response) {
		if user, password, _ := r.Request.BasicAuth(); user != "ann" || password != "secret" {
			r.StatusCode = http.StatusUnauthorized
			r.Header.Set("WWW-Authenticate", `Basic realm="test"`)
		}
	}) + "/private:1"
	login := func(password string) string {
		return fmt.Sprintf("auth {\nusername = \"ann\"\npassword = %q\n}", password)
	}
	run(t, node, task(image, "", login("secret"))).WaitLog(t, "main", "let in")
	without, wrong := run(t, node, task(image, "")), run(t, node, task(image, "", login("guess")))
	wantRefusal(t, without, image, "401", "auth block")
	wantRefusal(t, wrong, image, "401", "check the login")
}

func TestMovedTagIsFollowedOnlyWithForcePull(t *testing.T) {
	node, registry := onNode(t)
	image := registry.Push(t, "app:1", saying(t, "old"))
	run(t, node, task(image, "")).WaitLog(t, "main", "old")
	registry.Push(t, "app:1", saying(t, "new"))
	testenv.WantContains(t, run(t, node, task(image, "")).WaitLog(t, "main", "\n"), "old")
	testenv.WantContains(t, run(t, node, task(image, "", "force_pull = true")).WaitLog(t, "main", "\n"), "new")
}

func TestLoadReadsAnArchiveAndPlantsNoTag(t *testing.T) {
	node, registry := onNode(t)
	source, image := registry.Push(t, "source:1", saying(t, "loaded")), registry.Push(t, "app:1", saying(t, "pulled"))
	for _, format := range []string{"docker-archive", "oci-archive"} {
		archive := "/opt/" + format + ".tar"
		node.Sh(t, fmt.Sprintf("skopeo copy --quiet --src-tls-verify=false docker://%s %s:%s:%s", source, format, archive, image))
		fetch := cluster.Task{
			Name: "fetch", Driver: "raw_exec", HCL: `lifecycle { hook = "prestart" }`,
			Script: "install -D " + archive + " ../main/local/app.tar",
		}
		testenv.WantContains(t, run(t, node, fetch, task(image, "", `load = "app.tar"`)).WaitLog(t, "main", "\n"), "loaded")
	}
	testenv.WantContains(t, run(t, node, task(image, "")).WaitLog(t, "main", "\n"), "pulled")
}

func TestUnusedImageGoesAfterGCDelayButNeverOneInUse(t *testing.T) {
	t.Parallel()
	node := cluster.NewNode(t, cluster.NodeConfig{Plugin: `images { gc_delay = "100ms" }`})
	registry := images.Serve(t, node)
	waitForTexts := func(count int) {
		t.Helper()
		testenv.Eventually(t, func() error {
			found, err := filepath.Glob(node.Path(cluster.DataDir + "/images/layers/*/text"))
			if len(found) != count {
				err = errors.Join(err, fmt.Errorf("the store has %q, want %d of them", found, count))
			}
			return err
		})
	}
	// The one in use is the older, and has its hold from an earlier driver.
	used := run(t, node, task(registry.Push(t, "used:1", saying(t, "used")), "")).WaitRunning(t)
	node.StopAgent()
	node.StartAgent(t)
	unused := run(t, node, task(registry.Push(t, "unused:1", saying(t, "unused")), "")).WaitRunning(t)
	waitForTexts(2)
	unused.Job.Stop(t)
	waitForTexts(1)
	if got := used.Sh(t, "main", "cat /text"); got != "used" {
		t.Errorf("the running task reads %q", got)
	}
	used.Job.Stop(t)
	waitForTexts(0)
}

func TestPluginSettingsForImages(t *testing.T) {
	t.Parallel()
	node := cluster.NewNode(t, defaultNode)
	registry := images.Serve(t, node)
	node.StopAgent()
	const origin = "127.0.0.1:1" // where nothing listens
	node.ConfigurePlugin(t, fmt.Sprintf(`images {
		auth_helper = "absent"
		max_size    = "8MiB"
		mirrors     = { %q = [%q] }
	}`, origin, registry.Host))
	node.StartAgent(t)
	registry.Push(t, "small:1", saying(t, "mirrored"))
	large := registry.Push(t, "large:1", images.Shell(t, images.Layer{"/large": {Content: strings.Repeat(".", 8<<20)}}))

	const soft = "auth_soft_fail = true"
	strict, tooLarge := run(t, node, task(large, "")), run(t, node, task(large, "", soft))
	run(t, node, task(origin+"/small:1", "", soft)).WaitLog(t, "main", "mirrored")
	wantRefusal(t, strict, "docker-credential-absent", "auth_soft_fail")
	wantRefusal(t, tooLarge, "max_size")
}
