package registry

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// Config is how the node reaches registries.
type Config struct {
	AuthFile   string              // a docker config file
	AuthHelper string              // docker-credential-<AuthHelper> is on PATH
	Insecure   []string            // hosts and CIDR ranges
	Mirrors    map[string][]string // by registry
	CertsDirs  []string            // the first that has a directory for a host counts
}

// Endpoint is a server to ask for an image: its registry, or a mirror of that.
type Endpoint struct {
	Host   string
	Mirror bool

	prefix    string // of repositories on a mirror that serves several registries
	plainHTTP bool   // the operator wrote "http://"
}

// Validate names the first setting that cannot work.
func (c Config) Validate() error {
	if c.AuthHelper != "" && !only(c.AuthHelper, lower+upper+digits+"_.-") {
		return fmt.Errorf(`auth_helper %q: want what follows "docker-credential-" in the program's name`, c.AuthHelper)
	}
	for _, entry := range c.Insecure {
		if _, err := netip.ParsePrefix(entry); err != nil && CheckHost(entry) != nil {
			return fmt.Errorf("insecure_registries: %q is not a host, a host:port or a CIDR range", withoutLogin(entry))
		}
	}
	for host, mirrors := range c.Mirrors {
		if err := CheckHost(host); err != nil {
			return fmt.Errorf("mirrors: %w", err)
		}
		for _, mirror := range mirrors {
			if _, err := parseMirror(mirror); err != nil {
				return fmt.Errorf("mirrors: %q: want [http[s]://]host[:port][/path]: %w", withoutLogin(mirror), err)
			}
		}
	}
	return nil
}

func parseMirror(s string) (Endpoint, error) {
	s, plainHTTP := strings.CutPrefix(strings.TrimPrefix(s, "https://"), "http://")
	host, prefix, _ := strings.Cut(strings.TrimSuffix(s, "/"), "/")
	err := CheckHost(host)
	if err == nil && prefix != "" {
		err = checkRepository(prefix)
	}
	return Endpoint{Host: canonicalHost(host), Mirror: true, prefix: prefix, plainHTTP: plainHTTP}, err
}

// Endpoints lists where to look for an image, in order. Its registry is last.
func (c Config) Endpoints(ref Ref) []Endpoint {
	var endpoints []Endpoint
	for _, host := range slices.Sorted(maps.Keys(c.Mirrors)) {
		if canonicalHost(host) != ref.Host {
			continue
		}
		for _, mirror := range c.Mirrors[host] {
			if endpoint, err := parseMirror(mirror); err == nil {
				endpoints = append(endpoints, endpoint)
			}
		}
	}
	return append(endpoints, Endpoint{Host: ref.Host})
}

// address is the IP address that host spells, or the zero Addr for a name.
func address(host string) netip.Addr {
	host, _ = splitPort(host)
	addr, _ := netip.ParseAddr(strings.Trim(host, "[]"))
	return addr
}

func isLoopback(host string) bool {
	name, _ := splitPort(host)
	return name == "localhost" || address(host).IsLoopback()
}

func (c Config) isInsecure(host string) bool {
	return slices.ContainsFunc(c.Insecure, func(entry string) bool {
		if prefix, err := netip.ParsePrefix(entry); err == nil {
			return prefix.Contains(address(host))
		}
		return canonicalHost(entry) == host
	})
}

// tlsConfig is read for each pull, so that new certificates need no restart.
func (c Config) tlsConfig(host string) (*tls.Config, error) {
	config := &tls.Config{
		MinVersion:         tls.VersionTLS12,
		InsecureSkipVerify: c.isInsecure(host),
	}
	for _, parent := range c.CertsDirs {
		dir := filepath.Join(parent, host)
		files, err := os.ReadDir(dir)
		if errors.Is(err, fs.ErrNotExist) {
			continue
		} else if err != nil {
			return nil, err
		}
		for _, file := range files {
			path := filepath.Join(dir, file.Name())
			if err := addCertificate(config, path); err != nil {
				return nil, fmt.Errorf("read certificate %q: %w", path, err)
			}
		}
		break
	}
	return config, nil
}

func addCertificate(config *tls.Config, path string) error {
	switch filepath.Ext(path) {
	case ".crt":
		pem, err := os.ReadFile(path)
		if err != nil {
			return err
		}
		if config.RootCAs == nil {
			if config.RootCAs, err = x509.SystemCertPool(); err != nil {
				return err
			}
		}
		if !config.RootCAs.AppendCertsFromPEM(pem) {
			return errors.New("it holds no certificate in PEM format")
		}
	case ".cert":
		pair, err := tls.LoadX509KeyPair(path, strings.TrimSuffix(path, ".cert")+".key")
		if err != nil {
			return err
		}
		config.Certificates = append(config.Certificates, pair)
	}
	return nil
}
