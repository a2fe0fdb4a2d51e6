package builtin

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"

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

// forgetFlows makes the kernel translate UDP traffic to these ports afresh. It
// translates only a flow's first packet, so a client that keeps sending from one
// socket would otherwise never reach the port's new owner.
//
// The kernel is asked for UDP flows only: netlink's ConntrackDeleteFilters would
// fetch and decode every TCP connection of the node as well.
func forgetFlows(bindings []binding) error {
	byFamily := map[family][]binding{}
	for _, x := range bindings {
		if f := familyOf(x.Host.Addr()); x.Protocol == unix.IPPROTO_UDP {
			byFamily[f] = append(byFamily[f], x)
		}
	}
	if len(byFamily) == 0 {
		return nil
	}
	conn, err := netlink.Dial(unix.NETLINK_NETFILTER, nil)
	if err != nil {
		return fmt.Errorf("open conntrack: %w", err)
	}
	defer conn.Close()
	for f, bindings := range byFamily {
		flows, err := conn.Execute(conntrackRequest(f, nl.IPCTNL_MSG_CT_GET, netlink.Dump, udpFilter()))
		if err != nil {
			return fmt.Errorf("list UDP flows: %w", err)
		}
		for _, flow := range flows {
			attrs := flow.Data[nl.SizeofNfgenmsg:]
			if !servedBy(bindings, attrs) {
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

// servedBy reports whether a flow was addressed to one of the bindings.
func servedBy(bindings []binding, flow []byte) bool {
	tuple := attribute(flow, nl.CTA_TUPLE_ORIG)
	ip, transport := attribute(tuple, nl.CTA_TUPLE_IP), attribute(tuple, nl.CTA_TUPLE_PROTO)
	addr, ok := netip.AddrFromSlice(slices.Concat(attribute(ip, nl.CTA_IP_V4_DST), attribute(ip, nl.CTA_IP_V6_DST)))
	protocol, port := attribute(transport, nl.CTA_PROTO_NUM), attribute(transport, nl.CTA_PROTO_DST_PORT)
	if !ok || len(protocol) != 1 || len(port) != 2 {
		return false
	}
	target := binding{Protocol: protocol[0], Host: netip.AddrPortFrom(addr, binary.BigEndian.Uint16(port))}
	if !slices.ContainsFunc(bindings, target.overlaps) {
		return false
	}
	// Publishing port 53 must not cut off queries to other hosts' port 53.
	routes, err := rtnetlink.RouteGet(addr.AsSlice())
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
