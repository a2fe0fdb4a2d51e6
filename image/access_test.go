package image

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"encoding/pem"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"podns/internal/final"
	"podns/test/testenv"
)

func TestNodeLogins(t *testing.T) {
	r := newRegistry(t)
	r.intercept(requireLogin)
	ref := r.push("ann/app:1", saying("x"))
	bin := t.TempDir()
	t.Setenv("PATH", bin+":"+os.Getenv("PATH"))
	for name, script := range map[string]string{
		"good":   `[ "$1 $(cat)" = "get ` + r.host() + `" ] && echo '{"Username":"ann","Secret":"ann-secret"}'`,
		"empty":  `echo credentials not found in native keychain; exit 1`,
		"broken": `echo ann-secret; echo ann-secret >&2; exit 3`,
		"chatty": `echo ann-secret`,
	} {
		writeFile(t, bin+"/docker-credential-"+name, []byte("#!/bin/sh\n"+script), 0o755)
	}
	encoded := base64.StdEncoding.EncodeToString([]byte("ann:ann-secret"))
	for name, c := range map[string]struct{ config, helper, refusal string }{
		"encoded":                         {config: `{"auths":{"HOST":{"auth":"` + encoded + `"}}}`},
		"plain, under a URL":              {config: `{"auths":{"https://HOST/v1/":{"username":"ann","password":"ann-secret"}}}`},
		"credHelpers":                     {config: `{"credHelpers":{"HOST":"good"},"credsStore":"broken"}`},
		"credsStore":                      {config: `{"auths":{"HOST":{}},"credsStore":"good"}`},
		"auths before the file's helpers": {config: `{"auths":{"HOST":{"auth":"` + encoded + `"}},"credHelpers":{"HOST":"broken"},"credsStore":"broken"}`},
		"credsStore after credHelpers":    {config: `{"credHelpers":{"HOST":"empty"},"credsStore":"good"}`},
		"helper for a damaged entry":      {config: `{"auths":{"HOST":{"auth":"!"}},"credsStore":"good"}`},
		"file before helper":              {config: `{"auths":{"HOST":{"auth":"` + encoded + `"}}}`, helper: "broken"},
		"helper after file":               {config: `{"auths":{}}`, helper: "good"},
		"another host's":                  {config: `{"auths":{"other.test":{"auth":"` + encoded + `"}}}`, refusal: "log in with"},
		"wrong password":                  {config: `{"auths":{"HOST":{"username":"bob","password":"ann-secret"}}}`, refusal: "check the login"},
		"damaged file":                    {config: `{"auths":{"HOST":{"auth":"ann-secret"}}}`, refusal: "not a valid docker config"},
		"helper knows none":               {helper: "empty", refusal: "log in with"},
		"helper fails":                    {helper: "broken", refusal: "exit status 3"},
		"helper talks":                    {helper: "chatty", refusal: "not JSON"},
		"helper is not there":             {helper: "absent", refusal: "auth_soft_fail"},
	} {
		t.Run(name, func(t *testing.T) {
			opts := Options{AuthHelper: c.helper}
			if c.config != "" {
				opts.AuthConfig = writeFile(t, t.TempDir()+"/config.json", []byte(strings.ReplaceAll(c.config, "HOST", r.host())), 0o600)
			}
			s := newStore(t, opts)
			if c.refusal == "" {
				acquire(t, s, "", Request{Ref: ref})
			} else if err := refusal(t, s, Request{Ref: ref}, ref, c.refusal); strings.Contains(err.Error(), "ann-secret") || !final.Is(err) {
				t.Errorf("the error has the password, or is not final: %v", err)
			}
		})
	}
	t.Run("the job's login comes first", func(t *testing.T) {
		acquire(t, newStore(t, Options{AuthHelper: "broken"}), "", Request{Ref: ref, Auth: loginOf("ann")})
	})
	t.Run("soft failure", func(t *testing.T) {
		s, open := newStore(t, Options{AuthHelper: "broken"}), newRegistry(t).push("a:1", saying("x"))
		wantRefusal(t, s, Request{Ref: open}, "auth_soft_fail")
		acquire(t, s, "", Request{Ref: open, AuthSoftFail: true})
	})
}

func TestDockerConfigFromWindows(t *testing.T) {
	r := newRegistry(t)
	r.intercept(requireLogin)
	ref := r.push("ann/app:1", saying("x"))
	for _, config := range testenv.AsOnWindows(t, `{"auths":{"`+r.host()+`":{"username":"ann","password":"ann-secret"}}}`+"\r\n") {
		path := writeFile(t, t.TempDir()+"/config.json", []byte(config), 0o600)
		acquire(t, newStore(t, Options{AuthConfig: path}), "", Request{Ref: ref})
	}
}

func TestDockerConfigWithoutALogin(t *testing.T) {
	ref := newRegistry(t).push("a:1", saying("x"))
	for _, config := range []string{"", " \n", "{}", `{"auths":null}`, `{"auths":{"other.test":{"auth":"!"}}}`} {
		t.Run(config, func(t *testing.T) {
			path := writeFile(t, t.TempDir()+"/config.json", []byte(config), 0o600)
			acquire(t, newStore(t, Options{AuthConfig: path}), "", Request{Ref: ref})
		})
	}
}

func TestUnreadableDockerConfigIsNamedWithTheReason(t *testing.T) {
	r, dir := newRegistry(t), t.TempDir()
	ref := r.push("a:1", saying("x"))
	config := func(name, text string) string {
		return writeFile(t, filepath.Join(dir, name), []byte(strings.ReplaceAll(text, "HOST", r.host())), 0o600)
	}
	for path, reason := range map[string]string{
		dir:             "is a directory",
		dir + "/absent": "no such file",
		config("syntax", "{\n\"auths\": ~secret}"):           "JSON breaks off at line 2, column 10",
		config("cut", `{"auths":{"secret`):                   "JSON breaks off at line 1, column 17",
		config("list", `["secret"]`):                         "unexpected array",
		config("type", `{"auths":"secret"}`):                 `unexpected string in "auths"`,
		config("field", `{"auths":{"HOST":{"password":1}}}`): `unexpected number in "password"`,
		config("auth", `{"auths":{"HOST":{"auth":"~"}}}`):    r.host() + `: "auth" is not`,
	} {
		err := refusal(t, newStore(t, Options{AuthConfig: path}), Request{Ref: ref}, path, reason)
		if text := err.Error(); strings.Contains(text, "secret") || strings.Contains(text, "~") {
			t.Errorf("the error quotes the file: %v", err)
		}
	}
}

func TestTokenLoginAndRedirectedBlobs(t *testing.T) {
	s, r, storage := newStore(t, Options{}), newRegistry(t), newRegistry(t)
	storage.push("a:1", saying("x"))
	storage.intercept(func(_ http.ResponseWriter, req *http.Request) bool {
		equal(t, "login shown to the storage", req.Header.Get("Authorization"), "")
		return false
	})
	r.intercept(func(w http.ResponseWriter, req *http.Request) bool {
		_, password, _ := req.BasicAuth()
		switch {
		case req.URL.Path == "/token" && password == "ann-secret" && req.FormValue("scope") == "repository:a:pull":
			must(io.WriteString(w, `{"token":"granted"}`))
		case req.Header.Get("Authorization") != "Bearer granted":
			w.Header().Set("WWW-Authenticate", fmt.Sprintf(`Bearer realm="%s/token"`, r.URL))
			w.WriteHeader(http.StatusUnauthorized)
		case strings.Contains(req.URL.Path, "/blobs/"):
			http.Redirect(w, req, storage.URL+req.URL.Path+"?signature=signed", http.StatusTemporaryRedirect)
		default:
			return false
		}
		return true
	})
	ref := r.push("a:1", saying("x"))
	wantRefusal(t, s, Request{Ref: ref, Auth: loginOf("bob")}, "401", "check the login")
	acquire(t, s, "", Request{Ref: ref, Auth: loginOf("ann")})

	storage.Close()
	if err := refusal(t, s, Request{Ref: r.push("a:2", saying("y")), Auth: loginOf("ann")}, "refused"); strings.Contains(err.Error(), "signed") {
		t.Errorf("the error has a signed URL: %v", err)
	}
}

func TestTokenIsFetchedWheneverTheRegistryFirstAsks(t *testing.T) {
	for _, guarded := range []string{"/v2/a/", "/v2/a/blobs/", "/blobs/" + digestOf(saying("x").blobs[0]).String()} {
		r := newRegistry(t)
		r.intercept(func(w http.ResponseWriter, req *http.Request) bool {
			user, _, _ := req.BasicAuth()
			switch {
			case req.URL.Path == "/token" && user != "bob" && req.FormValue("scope") == "repository:a:pull" && req.FormValue("service") == "test":
				must(io.WriteString(w, `{"token":"granted"}`))
			case req.URL.Path == "/token" || strings.Contains(req.URL.Path, guarded) && req.Header.Get("Authorization") != "Bearer granted":
				w.Header().Set("WWW-Authenticate", fmt.Sprintf(`Bearer realm="%s/token",service="test"`, r.URL))
				w.WriteHeader(http.StatusUnauthorized)
			default:
				return false
			}
			return true
		})
		ref := r.push("a:1", saying("x"))
		for _, auth := range []*Auth{nil, loginOf("ann")} {
			equal(t, "content", fileOf(t, acquire(t, newStore(t, Options{}), "", Request{Ref: ref, Auth: auth}), "f"), "x")
		}
		equal(t, "tokens fetched", r.count("", "/token"), 2)
		equal(t, "final", final.Is(refusal(t, newStore(t, Options{}), Request{Ref: ref, Auth: loginOf("bob")}, "401", "check the login")), true)
	}
}

func TestLateChallengeSendsTheLoginNowhereElse(t *testing.T) {
	r, other := newRegistry(t), newRegistry(t)
	challenge := func(w http.ResponseWriter, _ *http.Request) bool {
		w.Header().Set("WWW-Authenticate", fmt.Sprintf(`Bearer realm="%s/token"`, other.URL))
		w.WriteHeader(http.StatusUnauthorized)
		return true
	}
	req := Request{Ref: r.push("a:1", saying("x")), Auth: loginOf("ann")}
	r.intercept(func(w http.ResponseWriter, req *http.Request) bool {
		return req.URL.Path != "/v2/" && challenge(w, req)
	})
	wantRefusal(t, newStore(t, Options{}), req, "invalid realm")

	other.intercept(challenge)
	r.intercept(func(w http.ResponseWriter, req *http.Request) bool {
		if req.URL.Path != "/v2/" {
			http.Redirect(w, req, other.URL+req.URL.Path, http.StatusTemporaryRedirect)
		}
		return req.URL.Path != "/v2/"
	})
	wantRefusal(t, newStore(t, Options{}), req, "401")
	equal(t, "tokens asked of the other host", other.count("", "/token"), 0)
}

func tlsRegistry(t *testing.T, clients tls.ClientAuthType) *testRegistry {
	r := unstartedRegistry(t)
	r.TLS = &tls.Config{ClientAuth: clients, MaxVersion: tls.VersionTLS12}
	r.Config.ErrorLog = log.New(io.Discard, "", 0)
	r.StartTLS()
	return r
}

func writePEM(t *testing.T, path, kind string, der []byte) {
	writeFile(t, path, pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}), 0o600)
}

func TestPrivateCAAndClientCertificate(t *testing.T) {
	certs := t.TempDir()
	s, r := newStore(t, Options{CertsDir: certs}), tlsRegistry(t, tls.RequireAnyClientCert)
	req, dir := Request{Ref: r.push("a:1", saying("x"))}, filepath.Join(certs, r.host())
	writePEM(t, certs+"/other.test/ca.crt", "CERTIFICATE", r.Certificate().Raw)
	equal(t, "final", final.Is(refusal(t, s, req, "unknown authority", dir)), true)

	writeFile(t, dir+"/ca.crt", []byte("junk"), 0o600)
	wantRefusal(t, s, req, "ca.crt", "PEM")

	writePEM(t, dir+"/ca.crt", "CERTIFICATE", r.Certificate().Raw)
	equal(t, "final", final.Is(refusal(t, s, req, "client certificate", dir)), true)

	writePEM(t, dir+"/client.cert", "CERTIFICATE", r.Certificate().Raw)
	writePEM(t, dir+"/client.key", "PRIVATE KEY", must(x509.MarshalPKCS8PrivateKey(r.TLS.Certificates[0].PrivateKey)))
	acquire(t, s, "", req)
}

// proxyTo makes a proxy the way to all hosts, and r the server behind it.
func proxyTo(t *testing.T, r *testRegistry) {
	proxy := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		if req.Method != http.MethodConnect {
			r.ServeHTTP(w, req)
			return
		}
		server := must(net.Dial("tcp", r.host()))
		client, _, err := http.NewResponseController(w).Hijack()
		must(0, err)
		_, _ = io.WriteString(client, "HTTP/1.1 200 OK\r\n\r\n")
		go func() {
			_, _ = io.Copy(server, client)
			_ = server.Close()
		}()
		_, _ = io.Copy(client, server)
		_ = client.Close()
	}))
	t.Cleanup(proxy.Close)
	for _, name := range []string{"HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"} {
		t.Setenv(name, proxy.URL)
	}
	t.Setenv("NO_PROXY", "")
	t.Setenv("no_proxy", "")
}

func TestProxyAndUnverifiedTLS(t *testing.T) {
	r := tlsRegistry(t, tls.NoClientCert)
	r.push("a:1", saying("x"))
	proxyTo(t, r)
	req := Request{Ref: "registry.test/a:1"}
	wantRefusal(t, newStore(t, Options{InsecureRegistries: []string{"other.test"}}), req, "certificate")
	acquire(t, newStore(t, Options{InsecureRegistries: []string{"registry.test"}}), "", req)
}

func TestPlainHTTPNeedsPermission(t *testing.T) {
	for host, permission := range map[string]string{"registry.test:5000": "registry.test:5000", "10.1.2.3:5000": "10.0.0.0/8"} {
		t.Run(host, func(t *testing.T) {
			r := newRegistry(t)
			r.push("a:1", saying("x"))
			proxyTo(t, r)
			req := Request{Ref: host + "/a:1", Auth: loginOf("ann")}
			equal(t, "final", final.Is(refusal(t, newStore(t, Options{}), req, "insecure_registries")), true)
			equal(t, "requests in the clear", r.count("", ""), 0)
			acquire(t, newStore(t, Options{InsecureRegistries: []string{permission}}), "", req)
		})
	}
}

func TestValidate(t *testing.T) {
	check(t, Options{InsecureRegistries: []string{"[::1]:5000", "fd00::/8"}, Mirrors: map[string][]string{"docker.io": {"https://m.test/a/b"}}}.Validate())
	for want, opts := range map[string]Options{
		"gc_delay":            {GCDelay: -1},
		"max_size":            {MaxSize: -1},
		"auth_config":         {AuthConfig: "config.json"},
		"auth_helper":         {AuthHelper: "/bin/sh"},
		"insecure_registries": {InsecureRegistries: []string{"http://a.test"}},
		`mirrors: registry`:   {Mirrors: map[string][]string{"a b": nil}},
		`"***@m.test"`:        {Mirrors: map[string][]string{"docker.io": {"https://user:password@m.test"}}},
	} {
		wantError(t, opts.Validate(), want)
	}
}

// Firewalls and proxies list the hosts that docker asks.
func TestDockerHubIsAskedWhereDockerAsks(t *testing.T) {
	r := tlsRegistry(t, tls.NoClientCert)
	r.push("library/redis:7", saying("x"))
	r.intercept(func(_ http.ResponseWriter, req *http.Request) bool {
		equal(t, "host", req.Host, "registry-1.docker.io")
		return false
	})
	proxyTo(t, r)
	acquire(t, newStore(t, Options{InsecureRegistries: []string{"docker.io"}}), "", Request{Ref: "redis:7"})
}

func TestRefusalByTheProxyIsNamed(t *testing.T) {
	for status, temporary := range map[int]bool{http.StatusServiceUnavailable: true, http.StatusForbidden: false} {
		proxy := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(status) }))
		t.Cleanup(proxy.Close)
		t.Setenv("HTTPS_PROXY", proxy.URL)
		t.Setenv("NO_PROXY", "other.test")
		err := refusal(t, newStore(t, Options{}), Request{Ref: "registry.test/a:1"}, fmt.Sprint("the proxy answered ", status), "registry.test:443")
		equal(t, fmt.Sprint(status, " is final"), final.Is(err), !temporary)
	}
}

// A job chooses the registry, and the registry chooses where the token comes from.
func TestAnswerWithoutATokenIsNotQuoted(t *testing.T) {
	r := newRegistry(t)
	r.intercept(func(w http.ResponseWriter, req *http.Request) bool {
		if req.URL.Path == "/page" {
			must(io.WriteString(w, `{"note":"not for jobs"}`))
		} else {
			w.Header().Set("WWW-Authenticate", fmt.Sprintf(`Bearer realm="%s/page"`, r.URL))
			w.WriteHeader(http.StatusUnauthorized)
		}
		return true
	})
	if err := refusal(t, newStore(t, Options{}), Request{Ref: r.host() + "/a:1"}, "no token"); strings.Contains(err.Error(), "not for jobs") {
		t.Errorf("the error quotes the page: %v", err)
	}
}
