package builtin

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"podns/internal/failpoint"
	"podns/internal/final"
)

// A binding is a port in one address family: one element of one map.
type binding struct {
	Protocol uint8          `json:"protocol"`
	Host     netip.AddrPort `json:"host"` // 0.0.0.0 and :: are every address of the family
	Pod      netip.AddrPort `json:"pod"`
}

func (x binding) overlaps(y binding) bool {
	a, b := x.Host.Addr(), y.Host.Addr()
	return x.Protocol == y.Protocol && x.Host.Port() == y.Host.Port() && a.Is4() == b.Is4() &&
		(a == b || a.IsUnspecified() || b.IsUnspecified())
}

// bind checks ports and spells them out for a pod's addresses.
func bind(ports []Port, addrs []Address) ([]binding, error) {
	protocols := map[string]uint8{"tcp": unix.IPPROTO_TCP, "udp": unix.IPPROTO_UDP, "sctp": unix.IPPROTO_SCTP}
	var bindings []binding
	targets := map[binding]netip.AddrPort{} // by protocol and host side
	for _, port := range ports {
		protocol, ok := protocols[strings.ToLower(cmp.Or(port.Protocol, "tcp"))]
		if !ok {
			return nil, final.Errorf("port %d has protocol %q: use tcp, udp or sctp", port.HostPort, port.Protocol)
		}
		if port.HostPort == 0 || port.PodPort == 0 {
			return nil, final.Errorf("port %d to %d: use numbers from 1 to 65535", port.HostPort, port.PodPort)
		}
		reachable := false
		for _, addr := range addrs {
			pod := netip.AddrPortFrom(addr.Prefix.Addr(), port.PodPort)
			host := cmp.Or(port.HostIP.Unmap().WithZone(""), unspecified(pod.Addr()))
			if host.Is4() != pod.Addr().Is4() {
				continue
			}
			reachable = true
			key := binding{Protocol: protocol, Host: netip.AddrPortFrom(host, port.HostPort)}
			if other, seen := targets[key]; !seen {
				targets[key] = pod
				bindings = append(bindings, binding{protocol, key.Host, pod})
			} else if other != pod {
				return nil, final.Errorf("host port %d leads to both %d and %d: give each its own", port.HostPort, other.Port(), port.PodPort)
			}
		}
		if !reachable {
			return nil, final.Errorf("port %d is on %s, and the pod has no address of that family: add a subnet to network.subnets",
				port.HostPort, port.HostIP)
		}
	}
	return bindings, nil
}

// without returns the bindings of list that are not in other.
func without(list, other []binding) []binding {
	return slices.DeleteFunc(slices.Clone(list), func(x binding) bool { return slices.Contains(other, x) })
}

// claimsPath is the directory that names the leases which may have x's port.
func (b *bridge) claimsPath(x binding) string {
	return b.path("ports", fmt.Sprintf("%d-%d", x.Protocol, x.Host.Port()))
}

func (b *bridge) setPorts(l *lease, ports []Port) error {
	want, err := bind(ports, l.Addrs)
	if err != nil {
		return err
	}
	if err := b.unbind(l, without(l.Bindings, want)); err != nil || len(want) == 0 {
		return err
	}
	added := without(want, l.Bindings)
	for _, x := range added {
		if err := b.claim(l, x); err != nil {
			return fmt.Errorf("claim port %d: %w", x.Host.Port(), err)
		}
	}
	failpoint.Hit("builtin.claimed")
	l.Bindings = want
	if err := b.saveLease(l); err != nil {
		return err
	}
	failpoint.Hit("builtin.binding")
	if err := b.forward(want); err != nil {
		return err
	}
	failpoint.Hit("builtin.bound")
	return b.table.redirectFlows(added)
}

// forward adds the elements of bindings that are in a saved lease.
func (b *bridge) forward(bindings []binding) error {
	if b.table.add(bindings) != nil { // someone has removed or edited the table
		return b.rebuildRules()
	}
	return nil
}

// claim takes x's port from any other pod. Nomad gives out a port only when it is
// done with the last user, so that pod is dead even if its namespace lingers.
func (b *bridge) claim(l *lease, x binding) error {
	dir := b.claimsPath(x)
	ids, err := names(dir)
	if err != nil {
		return err
	}
	for _, id := range ids {
		if id == l.ID {
			continue
		}
		other, err := b.lease(id)
		if errors.Is(err, fs.ErrNotExist) {
			err = os.Remove(dir + "/" + id)
		} else if err == nil {
			err = b.unbind(other, slices.DeleteFunc(slices.Clone(other.Bindings), func(y binding) bool { return !x.overlaps(y) }))
		}
		if err != nil {
			return err
		}
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	return os.WriteFile(dir+"/"+l.ID, nil, 0o600)
}

// unbind takes some of a lease's bindings from it.
func (b *bridge) unbind(l *lease, gone []binding) error {
	if len(gone) == 0 {
		return nil
	}
	tableErr := b.table.remove(gone)
	failpoint.Hit("builtin.unbound")
	b.sweep.Ports = append(b.sweep.Ports, gone...)
	l.Bindings = without(l.Bindings, gone)
	if err := b.saveLease(l); err != nil {
		return err
	}
	for _, x := range gone {
		samePort := func(y binding) bool { return x.Protocol == y.Protocol && x.Host.Port() == y.Host.Port() }
		if !slices.ContainsFunc(l.Bindings, samePort) {
			// Claims are hints, and the directory stays while it has others.
			_ = os.Remove(b.claimsPath(x) + "/" + l.ID)
			_ = os.Remove(b.claimsPath(x))
		}
	}
	if tableErr != nil { // someone has removed or edited the table
		return b.rebuildRules()
	}
	return nil
}
