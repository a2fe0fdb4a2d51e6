package registry

import (
	"net/url"
	"path"
	"strings"
	"testing"
)

const digest = "sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef"

// names maps what users write to what it means, or to "" if it is invalid.
var names = map[string]string{
	"redis":                         "docker.io/library/redis:latest",
	"redis:7_A.b-c":                 "docker.io/library/redis:7_A.b-c",
	"index.docker.io/redis":         "docker.io/library/redis:latest",
	"team/app":                      "docker.io/team/app:latest",
	"https://Registry.test/a/b/c:1": "registry.test/a/b/c:1",
	"localhost/a":                   "localhost/a:latest",
	"localhost:5000":                "docker.io/library/localhost:5000",
	"host:5000/a":                   "host:5000/a:latest",
	"[::1]:5000/a":                  "[::1]:5000/a:latest",
	"redis:7@" + digest:             "docker.io/library/redis@" + digest,

	// Docker reads these otherwise, or not at all. Stored names depend on them.
	"Registry-1.Docker.io/redis":          "docker.io/library/redis:latest",
	"a..b/c_-d___e:_1":                    "a..b/c_-d___e:_1",
	"[::ffff:127.0.0.1]/a":                "[::ffff:127.0.0.1]/a:latest",
	digest[len("sha256:"):]:               "docker.io/library/" + digest[len("sha256:"):] + ":latest",
	"Team/app":                            "",
	"a_b.test/c":                          "",
	"a@sha384:" + strings.Repeat("0", 96): "",

	"": "", "Redis": "", "redis:": "", "redis:-1": "", "redis@sha256:12": "", "re dis": "", "a//b": "",
	"http://registry.test/a": "", "registry.test/../a": "", "registry.test/a?b": "", "host:99999/a": "",
	"[::1/a": "", "../a": "", "a:" + strings.Repeat("1", 129): "", strings.Repeat("a", 256): "",
}

func TestParseRef(t *testing.T) {
	for name, want := range names {
		ref, err := ParseRef(name)
		if want == "" && err == nil || want != "" && (err != nil || ref.String() != want) {
			t.Errorf("ParseRef(%q) = %v, %v; want %q", name, ref, err, want)
		}
	}
}

func TestRefusalNamesThePartAndItsRule(t *testing.T) {
	for name, want := range map[string]string{
		"":                        "a name has lower-case letters",
		"Redis:7":                 "a name has lower-case letters",
		"Team/app":                "a name has lower-case letters",
		"a_/b@" + digest:          "a name has lower-case letters",
		strings.Repeat("a", 248):  "a name has at most 255 characters",
		"redis:":                  "a tag has 1 to 128",
		"redis:-1@" + digest:      "a tag has 1 to 128",
		"redis:7@sha256:12":       "64 hexadecimal digits",
		"host:99999/a":            `registry "host:99999" is not a host`,
		"docker://registry.test/": "with no scheme",
	} {
		if _, err := ParseRef(name); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("ParseRef(%q): %v; want %q", name, err, want)
		}
	}
}

func TestParseRefHidesALogin(t *testing.T) {
	for _, name := range []string{"ann:hunter2@registry.test/a", "ann:hunter2/x@registry.test/a", "https://ann:hunter2@shared.test/a@" + digest} {
		if _, err := ParseRef(name); err == nil || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("ParseRef(%q): %v", name, err)
		}
	}
}

func FuzzParseRef(f *testing.F) {
	for name := range names {
		f.Add(name)
	}
	f.Fuzz(func(t *testing.T, name string) {
		ref, err := ParseRef(name)
		if err != nil {
			return
		}
		if again, err := ParseRef(ref.String()); err != nil || again != ref {
			t.Errorf("%q became %v and then %v, %v", name, ref, again, err)
		}
		resource := "/v2/" + ref.Repository + "/manifests/" + ref.Version()
		if u, err := url.Parse("https://" + ref.Host + resource); err != nil || u.Host != ref.Host || path.Clean(u.Path) != resource {
			t.Errorf("%q leads to %v, %v", name, u, err)
		}
	})
}
