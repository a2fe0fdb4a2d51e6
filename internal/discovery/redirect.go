package discovery

import (
	"encoding/binary"
	"fmt"
	"net/netip"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// An end is one end of a packet, as the offsets of its address and its port.
type end struct{ addr, port uint32 }

// redirectDNS makes port 53 of some loopback addresses lead to another port, in
// the calling thread's network namespace, replacing what an earlier call did.
//
// It rewrites the port in each direction instead of using NAT. NAT would turn on
// connection tracking for all of the pod's traffic, and take an entry in the
// host's shared table for each query. Untracked packets also pass by the NAT rules
// of others, such as Consul's, which would send DNS over TCP to Envoy.
func redirectDNS(addrs netip.Prefix, port uint16) error {
	conn, err := nftables.New(nftables.AsLasting())
	if err != nil {
		return fmt.Errorf("open nftables: %w", err)
	}
	// After a commit, closing the socket waits for an RCU grace period.
	defer func() {
		go func() { _ = conn.CloseLasting() }()
	}()

	table := conn.AddTable(&nftables.Table{Family: nftables.TableFamilyIPv4, Name: "podns-dns"})
	chain := conn.AddChain(&nftables.Chain{
		Table:    table,
		Name:     "output",
		Type:     nftables.ChainTypeFilter,
		Hooknum:  nftables.ChainHookOutput,
		Priority: nftables.ChainPriorityRaw,
	})
	conn.FlushChain(chain)
	source, destination := end{addr: 12, port: 0}, end{addr: 16, port: 2}
	for _, protocol := range []byte{unix.IPPROTO_UDP, unix.IPPROTO_TCP} {
		conn.AddRule(&nftables.Rule{Table: table, Chain: chain, Exprs: rewritePort(addrs, protocol, destination, dnsPort, port)})
		conn.AddRule(&nftables.Rule{Table: table, Chain: chain, Exprs: rewritePort(addrs, protocol, source, port, dnsPort)})
	}
	if err := conn.Flush(); err != nil {
		return fmt.Errorf("add nftables rules: %w", err)
	}
	return nil
}

// rewritePort is a rule such as "ip daddr ADDRS udp dport FROM udp dport set TO notrack".
// The prefix must be of whole bytes.
func rewritePort(addrs netip.Prefix, protocol byte, e end, from, to uint16) []expr.Any {
	prefix := addrs.Addr().AsSlice()[:addrs.Bits()/8]
	checksum := uint32(6)
	if protocol == unix.IPPROTO_TCP {
		checksum = 16
	}
	return []expr.Any{
		&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseNetworkHeader, Offset: e.addr, Len: uint32(len(prefix))},
		&expr.Cmp{Register: 1, Data: prefix},
		&expr.Meta{Register: 1, Key: expr.MetaKeyL4PROTO},
		&expr.Cmp{Register: 1, Data: []byte{protocol}},
		&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseTransportHeader, Offset: e.port, Len: 2},
		&expr.Cmp{Register: 1, Data: binary.BigEndian.AppendUint16(nil, from)},
		&expr.Immediate{Register: 1, Data: binary.BigEndian.AppendUint16(nil, to)},
		&expr.Payload{
			OperationType: expr.PayloadWrite, SourceRegister: 1,
			Base: expr.PayloadBaseTransportHeader, Offset: e.port, Len: 2,
			CsumType: expr.CsumTypeInet, CsumOffset: checksum,
		},
		&expr.Notrack{},
	}
}
