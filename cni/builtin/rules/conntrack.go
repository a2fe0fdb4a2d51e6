package rules

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strconv"

	"github.com/mdlayher/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"podns/cni/builtin/sysctl"
)

// From linux/netfilter/nfnetlink_conntrack.h and nf_conntrack_netlink.c.
const (
	ctaFilter           = 25
	ctaFilterOrigFlags  = 1
	ctaFilterReplyFlags = 2
	filterBySource      = 1 << 0
	filterByProtocol    = 1 << 3
)

// A flow is an entry of the kernel's connection tracking table.
type flow struct {
	protocol uint8
	// orig is how its first packet arrived, and reply how an answer will. They mirror
	// each other unless the flow is translated.
	orig, reply tuple
	attrs       []byte // as listed, with an id that a later flow on the same ports lacks
}

// A tuple is one direction of a flow. Protocols without ports have port 0.
type tuple struct{ src, dst netip.AddrPort }

// has reports whether a pod's address is at either end. Whatever the translation,
// the pod is the source in one of the two directions.
func (f flow) has(addr netip.Addr) bool {
	return f.orig.src.Addr() == addr || f.reply.src.Addr() == addr
}

// listFlows returns at least the flows that pass filter, which kernels before 5.8
// ignore. netlink's ConntrackDeleteFilters would fetch every flow of the node.
func listFlows(conn *netlink.Conn, f family, filter []byte) ([]flow, error) {
	messages, err := conn.Execute(conntrackRequest(f, nl.IPCTNL_MSG_CT_GET, netlink.Dump, filter))
	if err != nil {
		return nil, fmt.Errorf("list flows, which needs the kernel's nf_conntrack_netlink: %w", err)
	}
	flows := make([]flow, len(messages))
	for i, m := range messages {
		flows[i] = parseFlow(m.Data[nl.SizeofNfgenmsg:])
	}
	return flows, nil
}

// udpFlows returns the UDP flows of the families.
func udpFlows(conn *netlink.Conn, families []family) (all []flow, err error) {
	filter := tupleFilter(nl.CTA_TUPLE_ORIG, filterByProtocol, nl.CTA_TUPLE_PROTO, nl.CTA_PROTO_NUM, []byte{unix.IPPROTO_UDP})
	slices.Sort(families)
	for _, f := range slices.Compact(families) {
		flows, err := listFlows(conn, f, filter)
		if err != nil {
			return nil, err
		}
		all = append(all, flows...)
	}
	return slices.DeleteFunc(all, func(f flow) bool { return f.protocol != unix.IPPROTO_UDP }), nil
}

// FewFlows is how many are cheaper to fetch than to walk the table once more.
const FewFlows = 1000

// flowsOf returns at least the flows that have one of addrs.
func flowsOf(conn *netlink.Conn, addrs []netip.Addr) (all []flow, err error) {
	if len(addrs) == 0 {
		return nil, nil
	}
	if count, _ := strconv.Atoi(sysctl.Get("netfilter/nf_conntrack_count")); count <= FewFlows {
		return listFlows(conn, unix.NFPROTO_UNSPEC, nil)
	}
	if slices.ContainsFunc(addrs, netip.Addr.Is6) { // many kernels compare a filter's IPv6 address backwards
		if all, err = listFlows(conn, ipv6, nil); err != nil {
			return nil, err
		}
	}
	for _, addr := range slices.DeleteFunc(slices.Clone(addrs), netip.Addr.Is6) {
		for _, direction := range []int{nl.CTA_TUPLE_ORIG, nl.CTA_TUPLE_REPLY} {
			flows, err := listFlows(conn, ipv4, tupleFilter(direction, filterBySource, nl.CTA_TUPLE_IP, nl.CTA_IP_V4_SRC, addr.AsSlice()))
			if err != nil {
				return nil, err
			}
			all = append(all, slices.DeleteFunc(flows, func(f flow) bool { return !f.has(addr) })...)
		}
	}
	return all, nil
}

// deleteFlows deletes those of flows that are unwanted.
func deleteFlows(conn *netlink.Conn, flows []flow, unwanted func(flow) bool) error {
	for _, f := range flows {
		if !unwanted(f) {
			continue
		}
		_, err := conn.Execute(conntrackRequest(familyOf(f.orig.src.Addr()), nl.IPCTNL_MSG_CT_DELETE, netlink.Acknowledge, f.attrs))
		if err != nil && !errors.Is(err, unix.ENOENT) {
			return fmt.Errorf("forget the flow from %s to %s: %w", f.orig.src, f.orig.dst, err)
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

// tupleFilter asks for the flows that have value in one field of one part of a direction's tuple.
func tupleFilter(direction int, flag uint32, part, field int, value []byte) []byte {
	match := nl.NewRtAttr(unix.NLA_F_NESTED|direction, nil)
	match.AddRtAttr(unix.NLA_F_NESTED|part, nil).AddRtAttr(field, value)
	flags := ctaFilterOrigFlags
	if direction == nl.CTA_TUPLE_REPLY {
		flags = ctaFilterReplyFlags
	}
	filter := nl.NewRtAttr(unix.NLA_F_NESTED|ctaFilter, nil)
	filter.AddRtAttr(flags, nl.Uint32Attr(flag))
	return append(match.Serialize(), filter.Serialize()...)
}

func parseFlow(attrs []byte) flow {
	orig := attribute(attrs, nl.CTA_TUPLE_ORIG)
	f := flow{orig: parseTuple(orig), reply: parseTuple(attribute(attrs, nl.CTA_TUPLE_REPLY)), attrs: attrs}
	if number := attribute(attribute(orig, nl.CTA_TUPLE_PROTO), nl.CTA_PROTO_NUM); len(number) == 1 {
		f.protocol = number[0]
	}
	return f
}

func parseTuple(attrs []byte) tuple {
	ip, transport := attribute(attrs, nl.CTA_TUPLE_IP), attribute(attrs, nl.CTA_TUPLE_PROTO)
	end := func(addr4, addr6, port uint16) netip.AddrPort {
		addr, _ := netip.AddrFromSlice(slices.Concat(attribute(ip, addr4), attribute(ip, addr6)))
		var number [2]byte
		copy(number[:], attribute(transport, port))
		return netip.AddrPortFrom(addr, binary.BigEndian.Uint16(number[:]))
	}
	return tuple{
		src: end(nl.CTA_IP_V4_SRC, nl.CTA_IP_V6_SRC, nl.CTA_PROTO_SRC_PORT),
		dst: end(nl.CTA_IP_V4_DST, nl.CTA_IP_V6_DST, nl.CTA_PROTO_DST_PORT),
	}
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
