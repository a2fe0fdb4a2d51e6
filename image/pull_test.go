package image

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os/exec"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"podns/image/registry"
	"podns/internal/final"
	"podns/test/testenv"
)

func TestPullReturnsConfigAndProgress(t *testing.T) {
	s, r := newStore(t, Options{}), newRegistry(t)
	served := imageOf(tarOf(file("a", "1")), tarOf(file("b", "2")))
	served.config = `{"User":"app","Env":["A=1"],"Entrypoint":"/init","Cmd":["a b"],"WorkingDir":"/w","StopSignal":"SIGUSR1",
		"Volumes":{"/z":{},"/a":{}},"Labels":{"k":"v"},"Healthcheck":{"Test":["CMD","true"]},"ExposedPorts":7}`
	var last Progress
	ref := r.push("app:1", served)
	img := acquire(t, s, "h", Request{Ref: "https://" + ref, Progress: func(p Progress) { last = p }})

	equal(t, "image", img, &Image{
		ID: digestOf(served.configFile()).String(), Ref: ref,
		Layers: []string{s.layerDir(served.diffIDs[1].String()), s.layerDir(served.diffIDs[0].String())},
		Config: Config{
			User: "app", Env: []string{"A=1"}, Entrypoint: []string{"/init"}, Cmd: []string{"a b"}, WorkingDir: "/w",
			StopSignal: "SIGUSR1", Volumes: []string{"/a", "/z"}, Labels: map[string]string{"k": "v"}, HasHealthcheck: true,
		},
	})
	total := int64(len(served.blobs[0]) + len(served.blobs[1]))
	equal(t, "progress", last, Progress{Done: total, Total: total, LayersDone: 2, Layers: 2})

	r.Close()
	equal(t, "stored image", acquire(t, s, "h2", Request{Ref: ref}), img)
}

func TestWhenTheRegistryIsAsked(t *testing.T) {
	s, r := newStore(t, Options{}), newRegistry(t)
	tagged, latest := r.push("a:1", saying("old")), r.push("a:latest", saying("old"))
	pinned := latest + "@" + digestOf(saying("old").manifest()).String()
	says := func(req Request) string { return fileOf(t, acquire(t, s, "", req), "f") }
	for _, ref := range []string{tagged, latest, latest, pinned} {
		equal(t, ref, says(Request{Ref: ref}), "old")
	}
	equal(t, "downloads of an unchanged manifest", r.count("GET", "manifests/latest"), 1)

	r.push("a:1", saying("new"))
	r.push("a:latest", saying("new"))
	equal(t, "tag", says(Request{Ref: tagged}), "old")
	equal(t, "no tag", says(Request{Ref: r.host() + "/a"}), "new")
	equal(t, "forced", says(Request{Ref: tagged, ForcePull: true}), "new")

	r.Close()
	equal(t, "digest", says(Request{Ref: pinned}), "old")
	equal(t, "latest is final", final.Is(refusal(t, s, Request{Ref: latest}, latest)), false)
	wantRefusal(t, s, Request{Ref: tagged, ForcePull: true}, "connection refused")
}

func TestCompressions(t *testing.T) {
	for _, program := range []string{"cat", "gzip", "zstd", "bzip2", "xz"} {
		t.Run(program, func(t *testing.T) {
			s, r := newStore(t, Options{}), newRegistry(t)
			compress := func(data []byte) []byte {
				cmd := exec.Command(program)
				cmd.Stdin = bytes.NewReader(data)
				return must(cmd.Output())
			}
			img := saying("pulled")
			img.blobs[0] = compress(tarOf(file("f", "pulled")))
			equal(t, "layer", fileOf(t, acquire(t, s, "", Request{Ref: r.push("a:1", img)}), "f"), "pulled")

			archive := archiveFile(t, compress(saying("loaded").savedAs("a:1")))
			equal(t, "archive", fileOf(t, acquire(t, s, "", Request{Ref: "a:1", Archive: archive}), "f"), "loaded")
		})
	}
}

func TestIndexGivesThisPlatform(t *testing.T) {
	s, r := newStore(t, Options{}), newRegistry(t)
	index := func(tag string, platforms ...string) Request {
		m := v1.IndexManifest{SchemaVersion: 2}
		for _, platform := range platforms {
			r.push("a:part", saying(platform))
			d := describe(types.OCIManifestSchema1, saying(platform).manifest())
			d.Platform = must(v1.ParsePlatform(platform))
			m.Manifests = append(m.Manifests, d)
		}
		r.put("a/manifests/"+tag, must(json.Marshal(m)))
		return Request{Ref: r.host() + "/a:" + tag}
	}
	ours := "linux/" + runtime.GOARCH
	img := acquire(t, s, "", index("all", "unknown/unknown", "windows/"+runtime.GOARCH, ours+"/v9", ours, "linux/s390x"))
	equal(t, "chosen", fileOf(t, img, "f"), ours)
	wantRefusal(t, s, index("other", "linux/s390x"), "not built for "+ours, "linux/s390x")
}

func TestEveryDigestIsVerified(t *testing.T) {
	good, other := saying("good"), saying("evil")
	manifestDigest := digestOf(good.manifest()).String()
	restamped := slices.Clone(good.blobs[0])
	restamped[4]++ // the time in the gzip header: same content, other digest
	for name, c := range map[string]struct {
		path    string
		data    []byte
		version string
		want    string
	}{
		"manifest":          {"manifests/" + manifestDigest, other.manifest(), "@" + manifestDigest, "forged"},
		"manifest in index": {"manifests/" + manifestDigest, other.manifest(), ":index", "forged"},
		"config":            {"blobs/" + digestOf(good.configFile()).String(), other.configFile(), ":1", "forged"},
		"layer":             {"blobs/" + digestOf(good.blobs[0]).String(), restamped, ":1", "forged"},
		"endless layer":     {"blobs/" + digestOf(good.blobs[0]).String(), make([]byte, 1<<20), ":1", "longer than"},
		"huge manifest":     {"manifests/1", make([]byte, maxDocumentSize+1), ":1", "larger than"},
		"schema 1":          {"manifests/1", []byte(`{"schemaVersion":1}`), ":1", "push it again"},
		"chart":             {"manifests/1", []byte(`{"schemaVersion":2,"config":{"mediaType":"application/x-chart"}}`), ":1", "not a container image"},
	} {
		t.Run(name, func(t *testing.T) {
			s, r := newStore(t, Options{}), newRegistry(t)
			r.push("a:1", good)
			r.push("a:2", other)
			r.put("a/manifests/index", fmt.Appendf(nil, `{"schemaVersion":2,"manifests":[{"digest":%q}]}`, manifestDigest))
			r.put("a/"+c.path, c.data)
			equal(t, "final", final.Is(refusal(t, s, Request{Ref: r.host() + "/a" + c.version}, c.want)), true)
			wantEmpty(t, s)
		})
	}
}

func TestUnknownImageNamesTheReason(t *testing.T) {
	s, r := newStore(t, Options{}), newRegistry(t)
	ref := r.host() + "/nope:1"
	equal(t, "final", final.Is(refusal(t, s, Request{Ref: ref}, ref, "manifest unknown", "check the image's name")), false)
	equal(t, "attempts", r.count("GET", "manifests"), 1)

	r.intercept(func(w http.ResponseWriter, _ *http.Request) bool {
		http.Error(w, "an internal page", http.StatusBadRequest)
		return true
	})
	if err := refusal(t, s, Request{Ref: ref}, "400"); strings.Contains(err.Error(), "internal page") {
		t.Errorf("the error quotes a server that is no registry: %v", err)
	}
}

// Registries differ in how they deny an image that they do not have yet.
func TestImageThatIsPushedLaterIsWorthARestart(t *testing.T) {
	img := saying("x")
	for name, c := range map[string]struct {
		suffix    string
		status    int
		temporary bool
	}{
		"unknown tag":               {"manifests/1", http.StatusNotFound, true},
		"unknown layer":             {digestOf(img.blobs[0]).Hex, http.StatusNotFound, true},
		"forbidden repository":      {"manifests/1", http.StatusForbidden, true},
		"no token for a repository": {"/token", http.StatusForbidden, true},
		"token that opens nothing":  {"manifests/1", http.StatusUnauthorized, true},
		"refused login":             {"/token", http.StatusUnauthorized, false},
		"bad request":               {"manifests/1", http.StatusBadRequest, false},
	} {
		t.Run(name, func(t *testing.T) {
			s, r := newStore(t, Options{}), newRegistry(t)
			r.intercept(func(w http.ResponseWriter, req *http.Request) bool {
				w.Header().Set("WWW-Authenticate", fmt.Sprintf(`Bearer realm="%s/token"`, r.URL))
				switch {
				case strings.HasSuffix(req.URL.Path, c.suffix):
					w.WriteHeader(c.status)
				case req.URL.Path == "/token":
					must(fmt.Fprint(w, `{"token":"granted"}`))
				case req.URL.Path == "/v2/":
					w.WriteHeader(http.StatusUnauthorized)
				default:
					return false
				}
				return true
			})
			req := Request{Ref: r.push("a:1", img)}
			equal(t, "final", final.Is(refusal(t, s, req, strconv.Itoa(c.status))), !c.temporary)
			r.intercept(nil)
			acquire(t, s, "", req)
		})
	}
	equal(t, "a bad name is final", final.Is(refusal(t, newStore(t, Options{}), Request{Ref: "a b"})), true)
}

func TestPassingFailuresAreRetried(t *testing.T) {
	img := saying("x")
	for name, fail := range map[string]func(http.ResponseWriter){
		"503":   func(w http.ResponseWriter) { w.WriteHeader(http.StatusServiceUnavailable) },
		"429":   func(w http.ResponseWriter) { w.WriteHeader(http.StatusTooManyRequests) },
		"reset": func(http.ResponseWriter) { panic(http.ErrAbortHandler) },
	} {
		for step, suffix := range map[string]string{"ping": "/v2/", "manifest": "manifests/1", "layer": digestOf(img.blobs[0]).Hex} {
			t.Run(name+" at "+step, func(t *testing.T) {
				s, r := newStore(t, Options{}), newRegistry(t)
				var failures atomic.Int32
				r.intercept(func(w http.ResponseWriter, req *http.Request) bool {
					failing := strings.HasSuffix(req.URL.Path, suffix) && failures.Add(-1) >= 0
					if failing {
						fail(w)
					}
					return failing
				})
				req := Request{Ref: r.push("a:1", img)}
				failures.Store(1000)
				if err := refusal(t, s, req, req.Ref); final.Is(err) {
					t.Errorf("final: %v", err)
				}
				failures.Store(3)
				acquire(t, s, "", req)
			})
		}
	}
}

func TestBrokenDownloadResumes(t *testing.T) {
	for _, ranges := range []bool{true, false} {
		t.Run(fmt.Sprint("ranges=", ranges), func(t *testing.T) {
			s, r := newStore(t, Options{}), newRegistry(t)
			img := saying("whole")
			blob, half := img.blobs[0], len(img.blobs[0])/2
			r.intercept(func(w http.ResponseWriter, req *http.Request) bool {
				if asksFor(req, blob) && r.downloads(blob) == 1 {
					w.Header().Set("Content-Length", strconv.Itoa(len(blob)))
					must(w.Write(blob[:half]))
					return true
				} else if asksFor(req, blob) {
					equal(t, "range", req.Header.Get("Range"), fmt.Sprintf("bytes=%d-", half))
				}
				if !ranges {
					req.Header.Del("Range")
				}
				return false
			})
			equal(t, "content", fileOf(t, acquire(t, s, "", Request{Ref: r.push("a:1", img)}), "f"), "whole")
		})
	}
}

func TestDownloadThatFallsSilentResumes(t *testing.T) {
	defer func(usual time.Duration) { registry.MaxSilence = usual }(registry.MaxSilence)
	registry.MaxSilence = time.Second
	s, r := newStore(t, Options{}), newRegistry(t)
	img := saying("whole")
	blob := img.blobs[0]
	r.intercept(func(w http.ResponseWriter, req *http.Request) bool {
		first := asksFor(req, blob) && r.downloads(blob) == 1
		if first {
			must(w.Write(blob[:len(blob)/2]))
			w.(http.Flusher).Flush()
			<-req.Context().Done()
		}
		return first
	})
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
	defer cancel()
	pulled, err := s.Acquire(ctx, "", Request{Ref: r.push("a:1", img)})
	check(t, err)
	equal(t, "content", fileOf(t, pulled, "f"), "whole")
}

// stall holds up downloads of a blob until the returned function is called.
func stall(t *testing.T, r *testRegistry, blob []byte) (resume func()) {
	gate := make(chan struct{})
	r.intercept(func(_ http.ResponseWriter, req *http.Request) bool {
		if asksFor(req, blob) {
			<-gate
		}
		return false
	})
	resume = sync.OnceFunc(func() { close(gate) })
	t.Cleanup(resume)
	return resume
}

func await(t *testing.T, what string, happened func() bool) {
	t.Helper()
	testenv.Eventually(t, func() error {
		if !happened() {
			return errors.New("waiting for " + what)
		}
		return nil
	})
}

// start acquires an image in the background.
func start(ctx context.Context, s *Store, holder, ref string) <-chan error {
	done := make(chan error, 1)
	go func() {
		_, err := s.Acquire(ctx, holder, Request{Ref: ref})
		done <- err
	}()
	return done
}

func stored(s *Store, diffID v1.Hash) func() bool {
	return func() bool {
		_, err := s.readLayer(diffID.String())
		return err == nil
	}
}

func TestSimultaneousPullsFetchASharedLayerOnce(t *testing.T) {
	s, r := newStore(t, Options{}), newRegistry(t)
	base := tarOf(file("base", "x"))
	resume := stall(t, r, gzipped(base))
	var pulls []<-chan error
	for _, name := range []string{"a", "b", "c", "d"} {
		img := imageOf(base, tarOf(file(name, "")))
		pulls = append(pulls, start(t.Context(), must(Open(s.dir, Options{})), name, r.push(name+":1", img)))
		await(t, "the pull's own layer", stored(s, img.diffIDs[1]))
	}
	resume()
	for _, done := range pulls {
		check(t, <-done)
	}
	equal(t, "downloads", r.downloads(gzipped(base)), 1)
}

func TestCancelledPullKeepsFinishedLayersAndFreesWaiters(t *testing.T) {
	s, r := newStore(t, Options{}), newRegistry(t)
	img := imageOf(tarOf(file("quick", "")), tarOf(file("slow", "")))
	ref, resume := r.push("a:1", img), stall(t, r, img.blobs[1])
	ctx, cancel := context.WithCancel(t.Context())
	first := start(ctx, s, "first", ref)
	await(t, "the quick layer", stored(s, img.diffIDs[0]))
	await(t, "the slow request", func() bool { return r.downloads(img.blobs[1]) == 1 })
	second := start(t.Context(), s, "second", ref)

	cancel()
	if err := <-first; !errors.Is(err, context.Canceled) {
		t.Errorf("got %v, want a cancellation", err)
	}
	resume()
	check(t, <-second)
	equal(t, "holders", must(s.Holders()), []string{"second"})
	equal(t, "downloads of the finished layer", r.downloads(img.blobs[0]), 1)
}

func TestMirrors(t *testing.T) {
	origin, broken, mirror := newRegistry(t), newRegistry(t), newRegistry(t)
	broken.Close()
	s := newStore(t, Options{Mirrors: map[string][]string{
		origin.host(): {broken.host(), mirror.URL + "/cache/"},
		"docker.io":   {mirror.host()},
	}})
	mirror.intercept(func(_ http.ResponseWriter, req *http.Request) bool {
		equal(t, "login shown to the mirror", req.Header.Get("Authorization"), "")
		return false
	})
	mirror.push("cache/a:1", saying("mirror"))
	mirror.push("library/redis:7", saying("hub"))
	for ref, want := range map[string]string{
		origin.push("a:1", saying("origin")): "mirror",
		origin.push("b:1", saying("origin")): "origin",
		"redis:7":                            "hub",
	} {
		equal(t, ref, fileOf(t, acquire(t, s, "", Request{Ref: ref, Auth: loginOf("a")}), "f"), want)
	}
	wantRefusal(t, s, Request{Ref: origin.host() + "/c:1"}, "manifest unknown", "mirror "+broken.host())
	origin.put("c/manifests/1", []byte(`{"schemaVersion":1}`))
	err := refusal(t, s, Request{Ref: origin.host() + "/c:1"}, "schema 1", "mirror "+broken.host())
	equal(t, "final, though only a mirror is down", final.Is(err), true)
}
