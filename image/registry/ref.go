package registry

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"strconv"
	"strings"

	"github.com/distribution/reference"
	v1 "github.com/google/go-containerregistry/pkg/v1"
)

const (
	dockerHub = "docker.io"
	// The library would ask index.docker.io, which firewalls made for docker need not allow.
	dockerHubServer = "registry-1.docker.io"

	digits = "0123456789"
	lower  = "abcdefghijklmnopqrstuvwxyz"
	upper  = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
)

var (
	errDigest = errors.New(`want "sha256:" and 64 hexadecimal digits after the "@"`)
	errTag    = errors.New(`a tag has 1 to 128 letters, digits, "_", "." or "-", and starts with neither of the last two`)
)

// Ref names an image. Exactly one of Tag and Digest is set.
type Ref struct {
	Host       string
	Repository string
	Tag        string
	Digest     v1.Hash
}

// ParseRef reads an image name by docker's rules: Docker Hub and "latest" are
// implied, and a digest beats a tag.
func ParseRef(s string) (Ref, error) {
	ref, err := parseRef(strings.TrimPrefix(s, "https://"))
	if err != nil {
		return Ref{}, fmt.Errorf("invalid image name %q: %w", withoutLogin(s), err)
	}
	return ref, nil
}

func parseRef(s string) (Ref, error) {
	if strings.Contains(s, "://") {
		return Ref{}, errors.New("want [registry/]name[:tag][@digest], with no scheme")
	}
	host, rest := cutHost(s)
	if canonicalHost(host) == dockerHub && !strings.Contains(rest, "/") {
		rest = "library/" + rest
	}
	repository := rest[:strings.IndexAny(rest+":", ":@")]
	named, err := reference.ParseDockerRef(standIn(repository) + rest[len(repository):])
	if err != nil {
		return Ref{}, whyMalformed(repository, rest)
	}
	ref := Ref{Host: canonicalHost(host), Repository: repository}
	switch named := named.(type) {
	case reference.Digested:
		if ref.Digest, err = v1.NewHash(named.Digest().String()); err != nil {
			return Ref{}, errDigest
		}
	case reference.Tagged:
		ref.Tag = named.Tag()
	}
	// Checked last, since in a name with a login this can be a part of the password.
	return ref, CheckHost(host)
}

// cutHost does not leave this to the library, which takes "Team/app" for a name on the
// host "Team", and refuses some hosts that the plugin's settings accept.
func cutHost(s string) (host, rest string) {
	if host, rest, ok := strings.Cut(s, "/"); ok && (host == "localhost" || strings.ContainsAny(host, ".:")) {
		return host, rest
	}
	return dockerHub, s
}

// standIn is what the library is shown for a repository. podns accepts any run of
// separators, as in "a._b", and the library only runs of dashes.
func standIn(repository string) string {
	return "localhost/" + strings.NewReplacer(".", "-", "_", "-").Replace(repository)
}

// whyMalformed stands in for the library's error, which is the same for every part of
// a name, or else quotes the name with its login.
func whyMalformed(repository, rest string) error {
	if _, digest, pinned := strings.Cut(rest, "@"); pinned {
		if _, err := v1.NewHash(digest); err != nil {
			return errDigest
		}
	}
	return cmp.Or(checkRepository(repository), errTag)
}

func checkRepository(name string) error {
	_, err := reference.WithName(standIn(name))
	switch {
	case errors.Is(err, reference.ErrNameTooLong):
		return fmt.Errorf("a name has at most %d characters", reference.RepositoryNameTotalLengthMax)
	case err != nil:
		return errors.New(`a name has lower-case letters and digits, with "/", ".", "_" or "-" between them`)
	}
	return nil
}

// CheckHost reports whether s is a host name or an address, with or without a port.
func CheckHost(s string) error {
	host, port := splitPort(s)
	valid := only(host, lower+upper+digits+".-") && strings.Trim(host, ".-") == host
	if strings.HasPrefix(host, "[") && strings.HasSuffix(host, "]") {
		addr, err := netip.ParseAddr(host[1 : len(host)-1])
		valid = err == nil && addr.Is6() && addr.Zone() == ""
	}
	if host != s {
		_, err := strconv.ParseUint(port, 10, 16)
		valid = valid && err == nil
	}
	if !valid {
		return fmt.Errorf("registry %q is not a host or host:port", withoutLogin(s))
	}
	return nil
}

func splitPort(s string) (host, port string) {
	if i := strings.LastIndexByte(s, ':'); i > strings.LastIndexByte(s, ']') {
		return s[:i], s[i+1:]
	}
	return s, ""
}

// canonicalHost reduces the ways to write a registry, URLs included, to one.
func canonicalHost(s string) string {
	s = strings.TrimPrefix(strings.TrimPrefix(s, "https://"), "http://")
	s, _, _ = strings.Cut(strings.ToLower(s), "/")
	if s == "index.docker.io" || s == dockerHubServer {
		return dockerHub
	}
	return s
}

// withoutLogin hides the "user:password@" that people put in front of a host.
func withoutLogin(s string) string {
	name, _, _ := strings.Cut(s, "@sha256:")
	i := strings.LastIndexByte(name, '@')
	if i < 0 || !strings.Contains(s[:i], ":") {
		return s
	}
	return "***" + s[i:]
}

// only reports whether s is not empty and has no characters but the allowed ones.
func only(s, allowed string) bool { return s != "" && strings.Trim(s, allowed) == "" }

// Version is the tag or the digest: what a registry finds the manifest by.
func (r Ref) Version() string {
	if r.Tag != "" {
		return r.Tag
	}
	return r.Digest.String()
}

// String spells out all that was implied.
func (r Ref) String() string {
	separator := "@"
	if r.Tag != "" {
		separator = ":"
	}
	return r.Host + "/" + r.Repository + separator + r.Version()
}
