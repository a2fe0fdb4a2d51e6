package resolver

import (
	"context"
	"encoding/binary"
	"encoding/hex"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"

	"podns/shim/api"
	"podns/shim/discovery/catalog"
)

// ttl, in seconds, lets a change show within two even through a client's cache.
const ttl = 1

// Catalog finds services, as [catalog.Client] does.
type Catalog interface {
	Cached(namespace, name string) (service *catalog.Service, ok bool)
	Lookup(ctx context.Context, namespace, name string) *catalog.Service
}

// zone is the domain of services, in wire format and lower case. Beneath it are
//
//	<service>.<namespace>             A, AAAA and SRV
//	_<service>._tcp.<namespace>       SRV, also with _udp
//	<address>.<service>.<namespace>   A or AAAA: an SRV's target, the address in hex
type zone string

func newZone(domain string) (zone, error) {
	wire, _ := wireName(strings.ToLower(domain))
	return zone(wire), api.CheckDomain(domain)
}

// A subject is what a name in the zone refers to.
type subject struct {
	apex               bool
	namespace, service string     // empty if the name has none of the zone's forms
	srvOnly            bool       // the _tcp form
	addr               netip.Addr // valid in the <address> form
	short              bool       // the name lacks the zone, and means something else unless the service exists
}

// parse reports whether a name is in the zone, and what it refers to.
func (z zone) parse(name string) (s subject, inZone bool) {
	var (
		labels [3]string
		n      int
	)
	for ; len(name) > len(z); n++ {
		end := 1 + int(name[0])
		if n < len(labels) {
			labels[n] = name[1:end]
		}
		name = name[end:]
	}
	switch {
	case name != string(z):
		return s, false
	case n == 0:
		s.apex = true
	case n == 2:
		s.service, s.namespace = labels[0], labels[1]
	case n != 3:
	case labels[0][0] == '_' && (labels[1] == "_tcp" || labels[1] == "_udp"):
		s.service, s.namespace, s.srvOnly = labels[0][1:], labels[2], true
	default:
		raw, err := hex.DecodeString(labels[0])
		if addr, ok := netip.AddrFromSlice(raw); ok && err == nil {
			s.service, s.namespace, s.addr = labels[1], labels[2], addr
		}
	}
	return s, true
}

// parseShort reads a name outside the zone as a pod's search path would complete it,
// where home is the label of the pod's namespace. The result has no service unless the name is
// <service> or _<service>._tcp, with or without a namespace after it.
//
// Clients ask for a name with ndots dots as it is, and musl never searches for it.
func (z zone) parseShort(name, home string) subject {
	labels := strings.TrimSuffix(name, "\x00")
	for _, suffix := range [...]string{home, ""} {
		if s, _ := z.parse(labels + suffix + string(z)); s.service != "" && !s.addr.IsValid() {
			s.short = true
			return s
		}
	}
	return subject{}
}

// answer replies to a query about s, where service is what the catalog found.
//
// A service that cannot be read is a name error too. The search path brings
// every short name here first, and musl ends its search at a server failure.
func (z zone) answer(buf []byte, q *query, s subject, service *catalog.Service) []byte {
	var ipv4, ipv6 []netip.Addr
	exists := s.apex || service != nil
	switch {
	case service == nil || s.srvOnly:
	case s.addr.IsValid():
		ipv4, ipv6 = only(service.IPv4, s.addr), only(service.IPv6, s.addr)
		exists = len(ipv4)+len(ipv6) > 0
	default:
		ipv4, ipv6 = service.IPv4, service.IPv6
	}

	rcode := uint16(rcodeNameError)
	if exists {
		rcode = rcodeSuccess
	}
	r := newReply(buf, q, rcode)
	r.flag(flagAuthoritative)
	if q.qtype == typeA || q.qtype == typeANY {
		addAddresses(&r, ipv4)
	}
	if q.qtype == typeAAAA || q.qtype == typeANY {
		addAddresses(&r, ipv6)
	}
	if q.qtype == typeSRV && service != nil && !s.addr.IsValid() {
		z.addEndpoints(&r, s, service.Endpoints)
	}
	if s.apex && q.qtype == typeSOA {
		z.addSOA(&r, answers, q)
	} else if answers.count(r.buf) == 0 && !s.short {
		z.addSOA(&r, authorities, q)
	}
	return r.finish()
}

func only(sorted []netip.Addr, addr netip.Addr) []netip.Addr {
	if i, found := slices.BinarySearchFunc(sorted, addr, netip.Addr.Compare); found {
		return sorted[i : i+1]
	}
	return nil
}

// rotation picks which of n records comes first. A counter would not do: clients
// ask in fixed patterns, such as A and then AAAA, and pods start together.
func rotation(n int) int {
	return rand.IntN(max(n, 1)) // it only spreads load
}

func addAddresses(r *reply, addrs []netip.Addr) {
	first := rotation(len(addrs))
	for i := range addrs {
		if !addAddress(r, answers, headerSize, addrs[(first+i)%len(addrs)]) {
			return
		}
	}
}

func addAddress(r *reply, s section, owner int, addr netip.Addr) bool {
	raw := addr.As16()
	if addr.Is4() {
		return r.add(s, owner, typeA, raw[12:])
	}
	return r.add(s, owner, typeAAAA, raw[:])
}

// addEndpoints adds SRV records, and then as many of their addresses as fit.
func (z zone) addEndpoints(r *reply, s subject, endpoints []catalog.Endpoint) {
	type target struct {
		offset int
		addr   netip.Addr
	}
	targets := make([]target, 0, 16)
	first := rotation(len(endpoints))
	for i := range endpoints {
		e := endpoints[(first+i)%len(endpoints)]
		// Equal priorities and weights. RFC 2782 forbids compressing the target.
		data := append(make([]byte, 0, 6+maxName), 0, 1, 0, 1)
		data, ok := z.appendTarget(binary.BigEndian.AppendUint16(data, e.Port), s, e)
		if !ok {
			continue
		}
		if !r.add(answers, headerSize, typeSRV, data) {
			return
		}
		// Endpoints are sorted, so those of one address are together, except where the rotation cut them.
		offset, n := len(r.buf)-len(data)+6, len(targets)
		if e.Addr.IsValid() && offset <= maxPointer && (n == 0 || e.Addr != targets[n-1].addr && e.Addr != targets[0].addr) {
			targets = append(targets, target{offset, e.Addr})
		}
	}
	for _, t := range targets {
		if !addAddress(r, additionals, t.offset, t.addr) {
			return
		}
	}
}

// appendTarget appends the name of an endpoint's host, if that is a legal one.
func (z zone) appendTarget(b []byte, s subject, e catalog.Endpoint) (_ []byte, ok bool) {
	if !e.Addr.IsValid() {
		host, ok := wireName(e.Host)
		return append(b, host...), ok
	}
	start, raw, size := len(b), e.Addr.As16(), e.Addr.BitLen()/8
	b = hex.AppendEncode(append(b, byte(2*size)), raw[len(raw)-size:])
	b = append(append(b, byte(len(s.service))), s.service...)
	b = append(append(b, byte(len(s.namespace))), s.namespace...)
	b = append(b, z...)
	return b, len(b)-start <= maxName
}

// addSOA adds the record that tells caches how briefly to remember an absence.
func (z zone) addSOA(r *reply, s section, q *query) {
	apex := headerSize + len(q.name) - len(z)
	data := binary.BigEndian.AppendUint16(make([]byte, 0, 24), pointer|uint16(apex)) // the server
	data = binary.BigEndian.AppendUint16(data, pointer|uint16(apex))                 // its keeper
	for _, field := range [...]uint32{1, 3600, 600, 86400, ttl} {                    // serial, refresh, retry, expiry, minimum
		data = binary.BigEndian.AppendUint32(data, field)
	}
	r.add(s, apex, typeSOA, data)
}
