package rules

import (
	"encoding/binary"
	"errors"
	"maps"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/mdlayher/netlink"
	rtnetlink "github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"podns/cni/podnet"
)

// The kernel translates only a flow's first packet, so a UDP peer that keeps sending
// from one socket would never reach a port's new owner: its flow has to be deleted,
// whichever side began it. Finding flows walks the whole conntrack table, which takes
// milliseconds even when it is empty, and Nomad maps every port for UDP. So rules note
// the ports that UDP has ever come to or left from, and all others skip the walk.

// firstEphemeralPort is Linux's default. Flows that leave from there up are not noted,
// or every DNS query would be. Nomad's dynamic ports are below.
const firstEphemeralPort = 32768

func (t *Table) seenPorts() *nftables.Set {
	return &nftables.Set{Table: t.nft, Name: "udp_seen", KeyType: nftables.TypeInetService, Dynamic: true}
}

// MayHaveUDPFlows is false only if conntrack has no UDP flow on x's port.
func (t *Table) MayHaveUDPFlows(x podnet.Binding) bool {
	return x.Protocol == unix.IPPROTO_UDP && (x.Host.Port() >= firstEphemeralPort || t.seen(x.Host.Port()))
}

// seen looks up one element; package nftables can only list them all.
func (t *Table) seen(port uint16) bool {
	list := nl.NewRtAttr(unix.NLA_F_NESTED|unix.NFTA_SET_ELEM_LIST_ELEMENTS, nil)
	list.AddRtAttr(unix.NLA_F_NESTED|unix.NFTA_LIST_ELEM, nil).
		AddRtAttr(unix.NLA_F_NESTED|unix.NFTA_SET_ELEM_KEY, nil).
		AddRtAttr(unix.NFTA_DATA_VALUE, binary.BigEndian.AppendUint16(nil, port))
	_, err := t.socket.Execute(netlink.Message{
		Header: netlink.Header{Type: unix.NFNL_SUBSYS_NFTABLES<<8 | unix.NFT_MSG_GETSETELEM, Flags: netlink.Request},
		Data: slices.Concat(
			[]byte{byte(t.nft.Family), unix.NFNETLINK_V0, 0, 0},
			nl.NewRtAttr(unix.NFTA_SET_ELEM_LIST_TABLE, nl.ZeroTerminated(t.nft.Name)).Serialize(),
			nl.NewRtAttr(unix.NFTA_SET_ELEM_LIST_SET, nl.ZeroTerminated(t.seenPorts().Name)).Serialize(),
			list.Serialize()),
	})
	return !errors.Is(err, unix.ENOENT)
}

// adoptFlows deals with the flows that began while the rules were missing. It notes
// their ports, and deletes those that keep a port from its pod.
func (t *Table) adoptFlows(subnets []netip.Prefix, bindings []podnet.Binding) error {
	var families []family
	for _, subnet := range subnets {
		families = append(families, familyOf(subnet.Addr()))
	}
	flows, err := udpFlows(t.socket, families)
	if err != nil {
		return err
	}
	ports := map[uint16]nftables.SetElement{}
	note := func(port uint16) { ports[port] = nftables.SetElement{Key: binary.BigEndian.AppendUint16(nil, port)} }
	for _, f := range flows {
		note(f.orig.dst.Port())
		if port := f.reply.dst.Port(); port < firstEphemeralPort {
			note(port)
		}
	}
	err = deleteFlows(t.socket, flows, func(f flow) bool { return slices.ContainsFunc(bindings, f.bypasses) })
	for chunk := range slices.Chunk(slices.Collect(maps.Values(ports)), elementsPerMessage) {
		err = errors.Join(err, t.conn.SetAddElements(t.seenPorts(), chunk))
	}
	return errors.Join(err, t.commit())
}

// RedirectFlows makes the kernel translate UDP traffic to these new bindings afresh.
func (t *Table) RedirectFlows(bindings []podnet.Binding) error {
	var families []family
	for _, x := range bindings {
		if t.MayHaveUDPFlows(x) {
			families = append(families, familyOf(x.Host.Addr()))
		}
	}
	flows, err := udpFlows(t.socket, families)
	if err != nil {
		return err
	}
	return deleteFlows(t.socket, flows, func(f flow) bool { return slices.ContainsFunc(bindings, f.bypasses) })
}

// Flows is a list of connections at one moment. Forgetting them spares any that began later.
type Flows struct {
	socket *netlink.Conn
	list   []flow
}

// FlowsOf lists at least the flows that have one of addrs.
func (t *Table) FlowsOf(addrs []netip.Addr) (Flows, error) {
	list, err := flowsOf(t.socket, addrs)
	return Flows{t.socket, list}, err
}

// ForgetAddr deletes the flows that have a pod's address at either end.
func (all Flows) ForgetAddr(addr netip.Addr) error {
	return deleteFlows(all.socket, all.list, func(f flow) bool { return f.has(addr) })
}

// ForgetPorts deletes the flows that were translated by one of bindings.
func (all Flows) ForgetPorts(bindings []podnet.Binding) error {
	return deleteFlows(all.socket, all.list, func(f flow) bool { return slices.ContainsFunc(bindings, f.uses) })
}

// at reports whether end, one of the flow's, is x's port.
func (f flow) at(end netip.AddrPort, x podnet.Binding) bool {
	return x.Overlaps(podnet.Binding{Protocol: f.protocol, Host: end})
}

// bypasses reports whether the flow takes packets for x's port elsewhere than to x's pod.
func (f flow) bypasses(x podnet.Binding) bool {
	// Publishing port 53 must not cut off queries to other hosts' port 53.
	return f.at(f.orig.dst, x) && f.reply.src != x.Pod && isLocal(f.orig.dst.Addr()) ||
		f.at(f.reply.dst, x) && f.orig.src.Addr() != x.Pod.Addr() && isLocal(f.reply.dst.Addr())
}

// uses reports whether the flow is translated between x's port and x's pod.
func (f flow) uses(x podnet.Binding) bool {
	return f.at(f.orig.dst, x) && f.reply.src == x.Pod && f.orig.dst != x.Pod ||
		f.at(f.reply.dst, x) && f.orig.src.Addr() == x.Pod.Addr() && f.reply.dst != f.orig.src
}

func isLocal(addr netip.Addr) bool {
	routes, err := rtnetlink.RouteGet(addr.AsSlice())
	return err == nil && len(routes) > 0 && routes[0].Type == unix.RTN_LOCAL
}
