package builtin

import (
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/mdlayher/netlink"
	rtnetlink "github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// From linux/netfilter/nfnetlink_conntrack.h and nf_conntrack_netlink.c.
const (
	ctaFilter          = 25
	ctaFilterOrigFlags = 1
	filterByProtocol   = 1 << 3
)

// The kernel translates only a flow's first packet, so a UDP client that keeps
// sending from one socket would never reach a port's new owner: its flow has to be
// deleted. Finding flows walks the whole conntrack table, which takes milliseconds
// even when it is empty, and Nomad maps every port for UDP. So a rule notes the
// ports that UDP has ever come to, and all others skip the walk.

func (t *table) seenPorts() *nftables.Set {
	return &nftables.Set{Table: t.Table, Name: "udp_seen", KeyType: nftables.TypeInetService, Dynamic: true}
}

// mayHaveFlows returns the bindings that [forgetFlows] could find something for.
func (t *table) mayHaveFlows(bindings []binding) []binding {
	return slices.DeleteFunc(slices.Clone(bindings), func(x binding) bool {
		return x.Protocol != unix.IPPROTO_UDP || !t.seen(x.Host.Port())
	})
}

// seen looks up one element; package nftables can only list them all.
func (t *table) seen(port uint16) bool {
	list := nl.NewRtAttr(unix.NLA_F_NESTED|unix.NFTA_SET_ELEM_LIST_ELEMENTS, nil)
	list.AddRtAttr(unix.NLA_F_NESTED|unix.NFTA_LIST_ELEM, nil).
		AddRtAttr(unix.NLA_F_NESTED|unix.NFTA_SET_ELEM_KEY, nil).
		AddRtAttr(unix.NFTA_DATA_VALUE, binary.BigEndian.AppendUint16(nil, port))
	_, err := t.socket.Execute(netlink.Message{
		Header: netlink.Header{Type: unix.NFNL_SUBSYS_NFTABLES<<8 | unix.NFT_MSG_GETSETELEM, Flags: netlink.Request},
		Data: slices.Concat(
			[]byte{byte(t.Family), unix.NFNETLINK_V0, 0, 0},
			nl.NewRtAttr(unix.NFTA_SET_ELEM_LIST_TABLE, nl.ZeroTerminated(t.Name)).Serialize(),
			nl.NewRtAttr(unix.NFTA_SET_ELEM_LIST_SET, nl.ZeroTerminated(t.seenPorts().Name)).Serialize(),
			list.Serialize()),
	})
	return !errors.Is(err, unix.ENOENT)
}

// adoptFlows deals with the flows that began while the rules were missing. It notes
// their ports, and deletes those that should have gone to a pod.
func (t *table) adoptFlows(subnets []netip.Prefix, bindings []binding) error {
	var families []family
	for _, subnet := range subnets {
		families = append(families, familyOf(subnet.Addr()))
	}
	ports := map[uint16]nftables.SetElement{}
	err := deleteFlows(t.socket, families, func(to binding) bool {
		ports[to.Host.Port()] = nftables.SetElement{Key: binary.BigEndian.AppendUint16(nil, to.Host.Port())}
		return servedBy(bindings, to)
	})
	for chunk := range slices.Chunk(slices.Collect(maps.Values(ports)), elementsPerMessage) {
		err = errors.Join(err, t.conn.SetAddElements(t.seenPorts(), chunk))
	}
	return errors.Join(err, t.commit())
}

// forgetFlows makes the kernel translate UDP traffic to these ports afresh.
func (t *table) forgetFlows(bindings []binding) error {
	var families []family
	for _, x := range bindings {
		families = append(families, familyOf(x.Host.Addr()))
	}
	return deleteFlows(t.socket, families, func(to binding) bool { return servedBy(bindings, to) })
}

// deleteFlows deletes the UDP flows whose original destination is unwanted. The
// kernel is asked for UDP only: netlink's ConntrackDeleteFilters would fetch and
// decode every TCP connection of the node as well.
func deleteFlows(conn *netlink.Conn, families []family, unwanted func(to binding) bool) error {
	slices.Sort(families)
	for _, f := range slices.Compact(families) {
		flows, err := conn.Execute(conntrackRequest(f, nl.IPCTNL_MSG_CT_GET, netlink.Dump, udpFilter()))
		if err != nil {
			return fmt.Errorf("list UDP flows, which needs the kernel's nf_conntrack_netlink: %w", err)
		}
		for _, flow := range flows {
			attrs := flow.Data[nl.SizeofNfgenmsg:]
			if to, ok := udpDestination(attrs); !ok || !unwanted(to) {
				continue
			}
			_, err := conn.Execute(conntrackRequest(f, nl.IPCTNL_MSG_CT_DELETE, netlink.Acknowledge, attrs))
			if err != nil && !errors.Is(err, unix.ENOENT) {
				return fmt.Errorf("forget a UDP flow: %w", err)
			}
		}
	}
	return nil
}

func conntrackRequest(f family, verb netlink.HeaderType, flags netlink.HeaderFlags, attrs []byte) netlink.Message {
	return netlink.Message{
		Header: netlink.Header{Type: unix.NFNL_SUBSYS_CTNETLINK<<8 | verb, Flags: netlink.Request | flags},
		Data:   append([]byte{byte(f), unix.NFNETLINK_V0, 0, 0}, attrs...),
	}
}

func udpFilter() []byte {
	tuple := nl.NewRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_ORIG, nil)
	tuple.AddRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_PROTO, nil).AddRtAttr(nl.CTA_PROTO_NUM, []byte{unix.IPPROTO_UDP})
	filter := nl.NewRtAttr(unix.NLA_F_NESTED|ctaFilter, nil)
	filter.AddRtAttr(ctaFilterOrigFlags, nl.Uint32Attr(filterByProtocol))
	return append(tuple.Serialize(), filter.Serialize()...)
}

func udpDestination(flow []byte) (binding, bool) {
	tuple := attribute(flow, nl.CTA_TUPLE_ORIG)
	ip, transport := attribute(tuple, nl.CTA_TUPLE_IP), attribute(tuple, nl.CTA_TUPLE_PROTO)
	addr, ok := netip.AddrFromSlice(slices.Concat(attribute(ip, nl.CTA_IP_V4_DST), attribute(ip, nl.CTA_IP_V6_DST)))
	protocol, port := attribute(transport, nl.CTA_PROTO_NUM), attribute(transport, nl.CTA_PROTO_DST_PORT)
	if !ok || !slices.Equal(protocol, []byte{unix.IPPROTO_UDP}) || len(port) != 2 { // before 5.8, the filter is ignored
		return binding{}, false
	}
	return binding{Protocol: unix.IPPROTO_UDP, Host: netip.AddrPortFrom(addr, binary.BigEndian.Uint16(port))}, true
}

func servedBy(bindings []binding, to binding) bool {
	if !slices.ContainsFunc(bindings, to.overlaps) {
		return false
	}
	// Publishing port 53 must not cut off queries to other hosts' port 53.
	routes, err := rtnetlink.RouteGet(to.Host.Addr().AsSlice())
	return err == nil && len(routes) > 0 && routes[0].Type == unix.RTN_LOCAL
}

// attribute returns the value of one netlink attribute in data, or nil.
func attribute(data []byte, kind uint16) []byte {
	decoder, err := netlink.NewAttributeDecoder(data)
	for err == nil && decoder.Next() {
		if decoder.Type() == kind {
			return decoder.Bytes()
		}
	}
	return nil
}
