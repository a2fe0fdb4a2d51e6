package config

import (
	"fmt"
	"strconv"
	"strings"

	"podns/shim/api"
)

const (
	maxUpstreams = 256
	// These are Nomad's limits.
	maxServiceName   = 63
	maxNamespaceName = 128
)

// ParseUpstreams reads a list such as "cache:6379, api.billing:8080", separated by
// commas or blanks. Services come back in lower case, and namespaces as written,
// since a grant must spell them as Nomad does.
func ParseUpstreams(list string) ([]api.Upstream, error) {
	var upstreams []api.Upstream
	byPort := map[uint16]api.Upstream{}
	for _, item := range words(list) {
		if len(upstreams) == maxUpstreams {
			return nil, fmt.Errorf("more than %d upstreams", maxUpstreams)
		}
		u, err := parseUpstream(item)
		if err != nil {
			return nil, err
		}
		if other, taken := byPort[u.Port]; taken {
			return nil, fmt.Errorf("upstreams %q and %q have the same port: give each its own, which need not be the service's", other, u)
		}
		byPort[u.Port] = u
		upstreams = append(upstreams, u)
	}
	return upstreams, nil
}

func parseUpstream(item string) (api.Upstream, error) {
	name, digits, _ := strings.Cut(item, ":")
	service, namespace, qualified := strings.Cut(name, ".")
	if !isName(service, maxServiceName) || qualified && !isName(namespace, maxNamespaceName) {
		return api.Upstream{}, fmt.Errorf("upstream %.200q must be service:port or service.namespace:port, with names of letters, digits and hyphens", item)
	}
	port, err := strconv.ParseUint(digits, 10, 16)
	if err != nil || port == 0 {
		return api.Upstream{}, fmt.Errorf("upstream %.200q needs a port from 1 to 65535 to listen on, as in %q", item, name+":8080")
	}
	return api.Upstream{Service: strings.ToLower(service), Namespace: namespace, Port: uint16(port)}, nil
}

func isName(s string, maxLength int) bool {
	return s != "" && len(s) <= maxLength && !strings.Contains(s, ".") && strings.TrimFunc(s, isNameRune) == ""
}
