package discovery

import (
	"net/netip"
	"slices"
	"strings"

	"podns/internal/resolvconf"
	"podns/shim/api"
)

// ResolvConf returns the content of one task's /etc/resolv.conf. In a pod without
// a resolver, that is what [resolvconf.Plain] returns.
//
// It leaves ndots alone, which decides what other names mean. The resolver knows the
// short names of services even when a client asks for them without searching.
func (p *Pod) ResolvConf(task resolvconf.Task) ([]byte, error) {
	if p.dns == nil {
		return resolvconf.Plain(task, p.config.NetNS == "")
	}
	conf, err := task.Parse()
	if err != nil {
		return nil, err
	}
	addr, err := p.dns.addrFor(conf.Servers)
	if err != nil {
		return nil, err
	}
	conf.Servers = []netip.Addr{addr}
	host := resolvconf.Host()
	// The host's timeout is for one of its servers. The resolver may have to try several.
	host.Options = slices.DeleteFunc(host.Options, func(option string) bool { return strings.HasPrefix(option, "timeout:") })
	conf.FillFrom(host)
	domain := strings.TrimSuffix(p.config.Domain, ".")
	conf.Searches = append([]string{domain}, conf.Searches...)
	// Nomad allows namespaces that are too long for a label, and one would end musl's search.
	if isLabel(p.config.Namespace) {
		conf.Searches = append([]string{p.config.Namespace + "." + domain}, conf.Searches...)
	}
	return conf.Format(), nil
}

// isLabel reports whether a name can stand between two dots of a search domain.
func isLabel(name string) bool {
	const allowed = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_"
	return name != "" && len(name) <= api.MaxLabel && strings.Trim(name, allowed) == ""
}
