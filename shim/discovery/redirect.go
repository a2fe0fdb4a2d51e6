package discovery

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net/netip"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// An end is one end of a packet, as the offsets of its address and its port.
type end struct{ addr, port uint32 }

// redirectDNS makes port 53 of some loopback addresses lead to another port, in
// the calling thread's network namespace, until the result is closed.
//
// It rewrites the port in each direction instead of using NAT. NAT would turn on
// connection tracking for all of the pod's traffic, and take an entry in the
// host's shared table for each query. Untracked packets also pass by the NAT rules
// of others, such as Consul's, which would send DNS over TCP to Envoy.
func redirectDNS(addrs netip.Prefix, port uint16) (io.Closer, error) {
	var socket *netlink.Conn
	conn, err := nftables.New(nftables.AsLasting(), nftables.WithSockOptions(func(c *netlink.Conn) error {
		socket = c
		return nil
	}))
	if err != nil {
		return nil, fmt.Errorf("open nftables: %w", err)
	}
	table := &nftables.Table{Family: nftables.TableFamilyIPv4, Name: "podns-dns"}
	err = createOwnedTable(socket, table)
	if errors.Is(err, unix.EEXIST) { // left by a shim whose table had no owner
		conn.DelTable(table)
		if err = conn.Flush(); err == nil {
			err = createOwnedTable(socket, table)
		}
	}
	if err == nil {
		addRewrites(conn, table, addrs, port)
		err = conn.Flush()
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("make nftables table %q: %w", table.Name, err), socket.Close())
	}
	return socket, nil
}

// createOwnedTable makes a table that only socket can change, that "nft flush ruleset"
// passes over, and that ends with socket. Package nftables cannot set a table's flags.
func createOwnedTable(socket *netlink.Conn, table *nftables.Table) error {
	const ownerFlag = 2 // NFT_TABLE_F_OWNER, since Linux 5.12
	encoder := netlink.NewAttributeEncoder()
	encoder.ByteOrder = binary.BigEndian
	encoder.String(unix.NFTA_TABLE_NAME, table.Name)
	encoder.Uint32(unix.NFTA_TABLE_FLAGS, ownerFlag)
	attributes, err := encoder.Encode()
	if err != nil {
		return err
	}
	// Each message begins with a struct nfgenmsg: family, version and resource.
	batch := []byte{unix.AF_UNSPEC, unix.NFNETLINK_V0, 0, unix.NFNL_SUBSYS_NFTABLES}
	_, err = socket.SendMessages([]netlink.Message{
		{Header: netlink.Header{Type: unix.NFNL_MSG_BATCH_BEGIN, Flags: netlink.Request}, Data: batch},
		{
			Header: netlink.Header{
				Type:  unix.NFNL_SUBSYS_NFTABLES<<8 | unix.NFT_MSG_NEWTABLE,
				Flags: netlink.Request | netlink.Acknowledge | netlink.Create | netlink.Excl,
			},
			Data: append([]byte{byte(table.Family), unix.NFNETLINK_V0, 0, 0}, attributes...),
		},
		{Header: netlink.Header{Type: unix.NFNL_MSG_BATCH_END, Flags: netlink.Request}, Data: batch},
	})
	if err == nil {
		_, err = socket.Receive()
	}
	return err
}

func addRewrites(conn *nftables.Conn, table *nftables.Table, addrs netip.Prefix, port uint16) {
	chain := conn.AddChain(&nftables.Chain{
		Table:    table,
		Name:     "output",
		Type:     nftables.ChainTypeFilter,
		Hooknum:  nftables.ChainHookOutput,
		Priority: nftables.ChainPriorityRaw,
	})
	source, destination := end{addr: 12, port: 0}, end{addr: 16, port: 2}
	for _, protocol := range []byte{unix.IPPROTO_UDP, unix.IPPROTO_TCP} {
		conn.AddRule(&nftables.Rule{Table: table, Chain: chain, Exprs: rewritePort(addrs, protocol, destination, dnsPort, port)})
		conn.AddRule(&nftables.Rule{Table: table, Chain: chain, Exprs: rewritePort(addrs, protocol, source, port, dnsPort)})
	}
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
