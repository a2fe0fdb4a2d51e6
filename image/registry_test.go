package image

import (
	"bytes"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"time"
)

// testRegistry serves whatever it is given, so it can also play a broken or lying one.
type testRegistry struct {
	*httptest.Server

	mu       sync.Mutex // guards the rest
	content  map[string][]byte
	requests []string
	hook     hook
}

// A hook sees each request first, and reports whether it has answered.
type hook func(http.ResponseWriter, *http.Request) bool

func unstartedRegistry(tb testing.TB) *testRegistry {
	r := &testRegistry{content: map[string][]byte{"/v2/": nil}}
	r.Server = httptest.NewUnstartedServer(r)
	tb.Cleanup(r.Close)
	return r
}

func newRegistry(tb testing.TB) *testRegistry {
	r := unstartedRegistry(tb)
	r.Start()
	return r
}

func (r *testRegistry) host() string { return r.Listener.Addr().String() }

func (r *testRegistry) ServeHTTP(w http.ResponseWriter, req *http.Request) {
	r.mu.Lock()
	r.requests = append(r.requests, req.Method+" "+req.URL.Path)
	data, found := r.content[req.URL.Path]
	intercept := r.hook
	r.mu.Unlock()
	switch {
	case intercept != nil && intercept(w, req):
	case !found:
		http.Error(w, `{"errors":[{"code":"MANIFEST_UNKNOWN","message":"manifest unknown"}]}`, http.StatusNotFound)
	default:
		w.Header().Set("Docker-Content-Digest", digestOf(data).String())
		http.ServeContent(w, req, "", time.Time{}, bytes.NewReader(data))
	}
}

func (r *testRegistry) intercept(h hook) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.hook = h
}

func (r *testRegistry) put(path string, data []byte) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.content["/v2/"+path] = data
}

// push serves an image as "repository:tag", and returns its full name.
func (r *testRegistry) push(name string, img testImage) string {
	repository, tag, _ := strings.Cut(name, ":")
	for _, b := range append([][]byte{img.configFile()}, img.blobs...) {
		r.put(repository+"/blobs/"+digestOf(b).String(), b)
	}
	r.put(repository+"/manifests/"+tag, img.manifest())
	r.put(repository+"/manifests/"+digestOf(img.manifest()).String(), img.manifest())
	return r.host() + "/" + name
}

// count returns how many requests had the method and a path that contains part.
func (r *testRegistry) count(method, part string) (n int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, request := range r.requests {
		if strings.HasPrefix(request, method) && strings.Contains(request, part) {
			n++
		}
	}
	return n
}

func (r *testRegistry) downloads(blob []byte) int { return r.count(http.MethodGet, digestOf(blob).Hex) }

func asksFor(req *http.Request, blob []byte) bool {
	return strings.HasSuffix(req.URL.Path, digestOf(blob).Hex)
}

// requireLogin lets each user into the repositories that start with the user's name.
// The password is the name with "-secret" added.
func requireLogin(w http.ResponseWriter, req *http.Request) bool {
	user, password, _ := req.BasicAuth()
	if password == user+"-secret" && strings.HasPrefix(req.URL.Path, "/v2/"+user) {
		return false
	}
	w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
	http.Error(w, fmt.Sprintf(`{"errors":[{"code":"UNAUTHORIZED","message":"no entry with %s"}]}`, password), http.StatusUnauthorized)
	return true
}

func loginOf(user string) *Auth { return &Auth{Username: user, Password: user + "-secret"} }
