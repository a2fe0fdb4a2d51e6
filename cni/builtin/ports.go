package builtin

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"podns/cni/builtin/lease"
	"podns/cni/podnet"
	"podns/internal/failpoint"
	"podns/internal/final"
)

// bind checks ports and spells them out for a pod's addresses.
func bind(ports []Port, addrs []Address) ([]podnet.Binding, error) {
	protocols := map[string]uint8{"tcp": unix.IPPROTO_TCP, "udp": unix.IPPROTO_UDP, "sctp": unix.IPPROTO_SCTP}
	var bindings []podnet.Binding
	targets := map[podnet.Binding]netip.AddrPort{} // by protocol and host side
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
			host := cmp.Or(port.HostIP.Unmap().WithZone(""), podnet.Unspecified(pod.Addr()))
			if host.Is4() != pod.Addr().Is4() {
				continue
			}
			reachable = true
			key := podnet.Binding{Protocol: protocol, Host: netip.AddrPortFrom(host, port.HostPort)}
			if other, seen := targets[key]; !seen {
				targets[key] = pod
				bindings = append(bindings, podnet.Binding{Protocol: protocol, Host: key.Host, Pod: pod})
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

func (b *bridge) setPorts(l *lease.Lease, ports []Port) error {
	want, err := bind(ports, l.Addrs)
	if err != nil {
		return err
	}
	if err := b.unbind(l, podnet.Without(l.Bindings, want)); err != nil || len(want) == 0 {
		return err
	}
	added := podnet.Without(want, l.Bindings)
	for _, x := range added {
		if err := b.claim(l, x); err != nil {
			return fmt.Errorf("claim port %d: %w", x.Host.Port(), err)
		}
	}
	failpoint.Hit("builtin.claimed")
	l.Bindings = want
	if err := b.leases.Save(l); err != nil {
		return err
	}
	failpoint.Hit("builtin.binding")
	if err := b.forward(want); err != nil {
		return err
	}
	failpoint.Hit("builtin.bound")
	return b.rules.RedirectFlows(added)
}

// forward adds the elements of bindings that are in a saved lease.
func (b *bridge) forward(bindings []podnet.Binding) error {
	if b.rules.Add(bindings) != nil { // someone has removed or edited the table
		return b.rebuildRules()
	}
	return nil
}

// claim takes x's port from any other pod. Nomad gives out a port only when it is
// done with the last user, so that pod is dead even if its namespace lingers.
func (b *bridge) claim(l *lease.Lease, x podnet.Binding) error {
	rivals, err := b.leases.Rivals(l, x)
	if err != nil {
		return err
	}
	for _, other := range rivals {
		lost := slices.DeleteFunc(slices.Clone(other.Bindings), func(y podnet.Binding) bool { return !x.Overlaps(y) })
		if err := b.unbind(other, lost); err != nil {
			return err
		}
	}
	return b.leases.Claim(l, x)
}

// unbind takes some of a lease's bindings from it.
func (b *bridge) unbind(l *lease.Lease, gone []podnet.Binding) error {
	if len(gone) == 0 {
		return nil
	}
	tableErr := b.rules.Remove(gone)
	failpoint.Hit("builtin.unbound")
	b.sweep.Ports = append(b.sweep.Ports, gone...)
	if err := b.leases.Unbind(l, gone); err != nil {
		return err
	}
	if tableErr != nil { // someone has removed or edited the table
		return b.rebuildRules()
	}
	return nil
}
