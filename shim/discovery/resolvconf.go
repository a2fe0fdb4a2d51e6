package discovery

import (
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"
)

const (
	hostResolvConf = "/etc/resolv.conf"
	// systemdResolvConf lists the servers behind systemd-resolved's stub.
	systemdResolvConf = "/run/systemd/resolve/resolv.conf"

	maxListLength = 32
	maxWordLength = 253
)

// TaskDNS is what a job says about one task's DNS. An empty list means the host's.
type TaskDNS struct {
	Servers  []string `json:"servers,omitempty"`
	Searches []string `json:"searches,omitempty"`
	Options  []string `json:"options,omitempty"`
}

// ResolvConf returns the content of one task's /etc/resolv.conf. In a pod without
// a resolver, that is what [PlainResolvConf] returns.
//
// It leaves ndots alone, which decides what other names mean. The resolver knows the
// short names of services even when a client asks for them without searching.
func (p *Pod) ResolvConf(task TaskDNS) ([]byte, error) {
	if p.dns == nil {
		return PlainResolvConf(task, p.config.NetNS == "")
	}
	conf, err := task.parse()
	if err != nil {
		return nil, err
	}
	addr, err := p.dns.addrFor(conf.servers)
	if err != nil {
		return nil, err
	}
	conf.servers = []netip.Addr{addr}
	host := readHostResolvConf()
	// The host's timeout is for one of its servers. The resolver may have to try several.
	host.options = slices.DeleteFunc(host.options, func(option string) bool { return strings.HasPrefix(option, "timeout:") })
	conf.fillFrom(host)
	domain := strings.TrimSuffix(p.config.Domain, ".")
	conf.searches = append([]string{domain}, conf.searches...)
	// Nomad allows namespaces that are too long for a label, and one would end musl's search.
	if isName(p.config.Namespace, maxServiceName) {
		conf.searches = append([]string{p.config.Namespace + "." + domain}, conf.searches...)
	}
	return conf.format(), nil
}

// PlainResolvConf returns the content of /etc/resolv.conf for a task that does not
// use a pod's resolver. Unless the task is on the host's network, servers that only
// the host can reach give way to those behind systemd-resolved, if there are any.
func PlainResolvConf(task TaskDNS, hostNetwork bool) ([]byte, error) {
	conf, err := task.parse()
	if err != nil {
		return nil, err
	}
	host := readHostResolvConf()
	if !hostNetwork {
		host.servers = slices.DeleteFunc(host.servers, isHostOnly)
		if len(host.servers) == 0 {
			host.servers = slices.DeleteFunc(readResolvConf(systemdResolvConf).servers, isHostOnly)
		}
	}
	conf.fillFrom(host)
	return conf.format(), nil
}

func isHostOnly(server netip.Addr) bool {
	return server.IsLoopback() || server.IsUnspecified() || server.Zone() != ""
}

type resolvConf struct {
	servers           []netip.Addr
	searches, options []string
}

func (t TaskDNS) parse() (resolvConf, error) {
	for _, list := range []struct {
		what  string
		words []string
	}{{"server", t.Servers}, {"search domain", t.Searches}, {"option", t.Options}} {
		if len(list.words) > maxListLength {
			return resolvConf{}, fmt.Errorf("%d DNS %ss are more than the %d allowed", len(list.words), list.what, maxListLength)
		}
		if i := slices.IndexFunc(list.words, isNotWord); i >= 0 {
			return resolvConf{}, fmt.Errorf("DNS %s %.80q must be one word of printable ASCII, without blanks, # or ;: give each its own element of the list", list.what, list.words[i])
		}
	}
	conf := resolvConf{searches: slices.Clone(t.Searches), options: slices.Clone(t.Options)}
	for _, server := range t.Servers {
		addr, err := netip.ParseAddr(server)
		if err != nil {
			return resolvConf{}, fmt.Errorf("DNS server %q must be an IP address, without a port", server)
		}
		conf.servers = append(conf.servers, addr.Unmap())
	}
	return conf, nil
}

func isNotWord(s string) bool {
	return s == "" || len(s) > maxWordLength ||
		strings.ContainsFunc(s, func(r rune) bool { return r <= ' ' || r > '~' || r == '#' || r == ';' })
}

// readHostResolvConf spells out the search domain that glibc and Go take from the
// host's name when the file has none. A task has a name of its own.
func readHostResolvConf() resolvConf {
	conf := readResolvConf(hostResolvConf)
	hostname, _ := os.Hostname() // without one there is no domain
	if _, domain, _ := strings.Cut(hostname, "."); len(conf.searches) == 0 && !isNotWord(domain) {
		conf.searches = []string{domain}
	}
	return conf
}

// readResolvConf takes a file that cannot be read for an empty one, as the C library does.
func readResolvConf(path string) resolvConf {
	data, _ := os.ReadFile(path)
	return parseResolvConf(string(data))
}

func parseResolvConf(text string) (conf resolvConf) {
	for line := range strings.Lines(text) {
		if comment := strings.IndexAny(line, "#;"); comment >= 0 {
			line = line[:comment]
		}
		words := strings.Fields(line)
		if len(words) < 2 {
			continue
		}
		switch values := slices.DeleteFunc(words[1:], isNotWord); words[0] {
		case "nameserver":
			if addr, err := netip.ParseAddr(words[1]); err == nil {
				conf.servers = append(conf.servers, addr.Unmap())
			}
		case "search", "domain":
			conf.searches = values
		case "options":
			conf.options = append(conf.options, values...)
		}
	}
	return conf
}

func (c *resolvConf) fillFrom(host resolvConf) {
	if len(c.servers) == 0 {
		c.servers = host.servers
	}
	if len(c.searches) == 0 {
		c.searches = host.searches
	}
	if len(c.options) == 0 {
		c.options = host.options
	}
}

func (c *resolvConf) format() []byte {
	var b []byte
	if len(c.servers) == 0 {
		b = append(b, "# The host has no DNS server that this task can reach. Name one in the job.\n"...)
	}
	for _, server := range c.servers {
		b = fmt.Appendf(b, "nameserver %s\n", server)
	}
	// A lone dot is how docker and systemd-resolved spell "no search domains".
	if searches := slices.DeleteFunc(slices.Clone(c.searches), func(s string) bool { return s == "." }); len(searches) > 0 {
		b = fmt.Appendf(b, "search %s\n", strings.Join(searches, " "))
	}
	if len(c.options) > 0 {
		b = fmt.Appendf(b, "options %s\n", strings.Join(c.options, " "))
	}
	return b
}
