package rules

import (
	"encoding/binary"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"podns/cni/podnet"
)

// A family is IPv4 or IPv6, by netfilter's number for it.
type family byte

const (
	ipv4 family = unix.NFPROTO_IPV4
	ipv6 family = unix.NFPROTO_IPV6
)

func familyOf(addr netip.Addr) family {
	if addr.Is4() {
		return ipv4
	}
	return ipv6
}

// A rule is a list of nftables expressions, or a part of one.
type rule = []expr.Any

type chain struct {
	*nftables.Chain
	rules []rule
}

// chains returns the whole rule set, which depends on the subnets but not on the pods.
func (t *Table) chains(subnets []netip.Prefix) []chain {
	var (
		loopback4  = netip.MustParsePrefix("127.0.0.0/8")
		loopback6  = netip.MustParsePrefix("::1/128")
		fromBridge = linkName(expr.MetaKeyIIFNAME, expr.CmpOpEq, t.bridge)
		toBridge   = linkName(expr.MetaKeyOIFNAME, expr.CmpOpEq, t.bridge)
		elsewhere  = linkName(expr.MetaKeyOIFNAME, expr.CmpOpNeq, t.bridge)
		drop       = rule{&expr.Verdict{Kind: expr.VerdictDrop}}
		skip       = rule{&expr.Verdict{Kind: expr.VerdictReturn}}
		toPorts    = rule{&expr.Verdict{Kind: expr.VerdictJump, Chain: "ports"}}
		masquerade = rule{&expr.Masq{}}
	)
	// Just before iptables' NAT, so that a rule which another network left behind
	// cannot keep a port, or keep its flows from being noted.
	early := func(priority *nftables.ChainPriority) *nftables.ChainPriority {
		return nftables.ChainPriorityRef(*priority - 1)
	}

	ports := []rule{noteUDPPort(t.seenPorts().Name, destination)}
	for _, m := range portMaps() {
		ports = append(ports, m.translate(t.set(m).Name))
	}
	// A pod cannot answer 127.0.0.1.
	sources := []rule{slices.Concat(address(source, loopback4), toBridge, masquerade)}
	for _, subnet := range subnets {
		sources = append(sources,
			slices.Concat(address(source, subnet), elsewhere, masquerade),
			// From pod to pod by a host port, the answer must come back through the host.
			slices.Concat(address(source, subnet), toBridge, wasTranslated(), masquerade))
	}
	hook := func(name string, kind nftables.ChainType, at *nftables.ChainHook, priority *nftables.ChainPriority, rules ...rule) chain {
		return chain{&nftables.Chain{Table: t.nft, Name: name, Type: kind, Hooknum: at, Priority: priority}, rules}
	}
	return []chain{
		{&nftables.Chain{Table: t.nft, Name: "ports"}, ports},
		// With route_localnet, pods could reach what the host serves only on loopback.
		// Answers to the host pass, since they are translated back after this chain.
		hook("guard", nftables.ChainTypeFilter, nftables.ChainHookPrerouting, nftables.ChainPriorityRaw,
			slices.Concat(fromBridge, address(destination, loopback4), drop),
			slices.Concat(fromBridge, address(source, loopback4), drop)),
		// A port on 127.0.0.1 is not for a neighbour that sends that address our way.
		hook("prerouting", nftables.ChainTypeNAT, nftables.ChainHookPrerouting, early(nftables.ChainPriorityNATDest),
			slices.Concat(address(destination, loopback4), skip),
			slices.Concat(toHost(), toPorts)),
		// Linux never routes ::1. A refusal sends clients of "localhost" on to IPv4.
		hook("output", nftables.ChainTypeNAT, nftables.ChainHookOutput, early(nftables.ChainPriorityNATDest),
			slices.Concat(address(destination, loopback6), skip),
			slices.Concat(toHost(), toPorts)),
		hook("senders", nftables.ChainTypeNAT, nftables.ChainHookPostrouting, early(nftables.ChainPriorityNATSource),
			noteUDPPort(t.seenPorts().Name, source)),
		hook("postrouting", nftables.ChainTypeNAT, nftables.ChainHookPostrouting, nftables.ChainPriorityNATSource, sources...),
	}
}

// Expressions pass values in registers. A concatenation fills consecutive words,
// and the first word is also the start of the 128-bit register 1.
const (
	scratch = unix.NFT_REG_1
	word    = unix.NFT_REG32_00
)

// A side is one of a packet's ends, in the order of the IP and transport headers.
type side uint32

const (
	source side = iota
	destination
)

func (f family) match() rule {
	return rule{
		&expr.Meta{Key: expr.MetaKeyNFPROTO, Register: scratch},
		&expr.Cmp{Register: scratch, Data: []byte{byte(f)}},
	}
}

func (f family) load(s side, register uint32) *expr.Payload {
	offset, size := uint32(12), uint32(4)
	if f == ipv6 {
		offset, size = 8, 16
	}
	return &expr.Payload{Base: expr.PayloadBaseNetworkHeader, Offset: offset + uint32(s)*size, Len: size, DestRegister: register}
}

// address is "ip saddr PREFIX" and its relatives.
func address(s side, prefix netip.Prefix) rule {
	f := familyOf(prefix.Addr())
	load := f.load(s, scratch)
	return append(f.match(), load,
		&expr.Bitwise{SourceRegister: scratch, DestRegister: scratch, Len: load.Len, Mask: podnet.IPNet(prefix).Mask, Xor: make([]byte, load.Len)},
		&expr.Cmp{Register: scratch, Data: prefix.Addr().AsSlice()})
}

// linkName is "iifname NAME" and its relatives.
func linkName(key expr.MetaKey, op expr.CmpOp, name string) rule {
	padded := make([]byte, unix.IFNAMSIZ)
	copy(padded, name)
	return rule{&expr.Meta{Key: key, Register: scratch}, &expr.Cmp{Op: op, Register: scratch, Data: padded}}
}

// toHost is "fib daddr type local".
func toHost() rule {
	return rule{
		&expr.Fib{Register: scratch, FlagDADDR: true, ResultADDRTYPE: true},
		&expr.Cmp{Register: scratch, Data: binary.NativeEndian.AppendUint32(nil, unix.RTN_LOCAL)},
	}
}

// wasTranslated is "ct status dnat".
func wasTranslated() rule {
	const dnat = 1 << 5 // IPS_DST_NAT
	zero := make([]byte, 4)
	return rule{
		&expr.Ct{Key: expr.CtKeySTATUS, Register: scratch},
		&expr.Bitwise{SourceRegister: scratch, DestRegister: scratch, Len: 4, Mask: binary.NativeEndian.AppendUint32(nil, dnat), Xor: zero},
		&expr.Cmp{Op: expr.CmpOpNeq, Register: scratch, Data: zero},
	}
}

// noteUDPPort is "add @NAME { udp dport }", or "udp sport < 32768 add @NAME { udp sport }".
func noteUDPPort(name string, s side) rule {
	r := rule{
		&expr.Meta{Key: expr.MetaKeyL4PROTO, Register: scratch},
		&expr.Cmp{Register: scratch, Data: []byte{unix.IPPROTO_UDP}},
		loadPort(s, scratch),
	}
	if s == source {
		r = append(r, &expr.Cmp{Op: expr.CmpOpLt, Register: scratch, Data: binary.BigEndian.AppendUint16(nil, firstEphemeralPort)})
	}
	return append(r, &expr.Dynset{SetName: name, SrcRegKey: scratch, Operation: unix.NFT_DYNSET_OP_ADD})
}

func loadPort(s side, register uint32) *expr.Payload {
	return &expr.Payload{Base: expr.PayloadBaseTransportHeader, Offset: 2 * uint32(s), Len: 2, DestRegister: register}
}

// translate is "dnat to meta l4proto . th dport [. ip daddr] map @NAME".
func (m portMap) translate(name string) rule {
	r := append(m.match(), &expr.Meta{Key: expr.MetaKeyL4PROTO, Register: scratch}, loadPort(destination, word+1))
	host := m.load(destination, word+2)
	if !m.anyAddr {
		r = append(r, host)
	}
	return append(r,
		&expr.Lookup{SetName: name, SourceRegister: scratch, DestRegister: scratch, IsDestRegSet: true},
		&expr.NAT{Type: expr.NATTypeDestNAT, Family: uint32(m.family), RegAddrMin: scratch, RegProtoMin: word + host.Len/4})
}
