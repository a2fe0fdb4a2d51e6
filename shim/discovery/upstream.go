package discovery

import (
	"fmt"
	"strconv"
	"strings"
	"unicode"
)

const (
	maxUpstreams = 256
	// These are Nomad's limits.
	maxServiceName   = 63
	maxNamespaceName = 128
)

// Upstream is a service on a port of the pod's loopback.
type Upstream struct {
	Service   string `json:"service"`
	Namespace string `json:"namespace,omitempty"` // "" is the pod's own
	Port      uint16 `json:"port"`
}

// String returns the form that [ParseUpstreams] reads.
func (u Upstream) String() string {
	if u.Namespace == "" {
		return fmt.Sprintf("%s:%d", u.Service, u.Port)
	}
	return fmt.Sprintf("%s.%s:%d", u.Service, u.Namespace, u.Port)
}

// ParseUpstreams reads a list such as "cache:6379, api.billing:8080", separated by
// commas or blanks. Services come back in lower case, and namespaces as written,
// since a grant must spell them as Nomad does.
func ParseUpstreams(list string) ([]Upstream, error) {
	var upstreams []Upstream
	byPort := map[uint16]Upstream{}
	for item := range strings.FieldsFuncSeq(list, func(r rune) bool { return r == ',' || unicode.IsSpace(r) }) {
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

func parseUpstream(item string) (Upstream, error) {
	name, digits, _ := strings.Cut(item, ":")
	service, namespace, qualified := strings.Cut(name, ".")
	if !isName(service, maxServiceName) || qualified && !isName(namespace, maxNamespaceName) {
		return Upstream{}, fmt.Errorf("upstream %.200q must be service:port or service.namespace:port, with names of letters, digits and hyphens", item)
	}
	port, err := strconv.ParseUint(digits, 10, 16)
	if err != nil || port == 0 {
		return Upstream{}, fmt.Errorf("upstream %.200q needs a port from 1 to 65535 to listen on, as in %q", item, name+":8080")
	}
	return Upstream{Service: strings.ToLower(service), Namespace: namespace, Port: uint16(port)}, nil
}

func isName(s string, maxLength int) bool {
	return s != "" && len(s) <= maxLength && !strings.ContainsFunc(s, func(r rune) bool {
		return r > unicode.MaxASCII || !unicode.IsLetter(r) && !unicode.IsDigit(r) && r != '-' && r != '_'
	})
}
