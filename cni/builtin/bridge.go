package builtin

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"podns/internal/failpoint"
	"podns/internal/final"
	"podns/internal/state"
)

// A bridge is exclusive access to one bridge's state, links and rules.
type bridge struct {
	name  string
	lock  *os.File
	host  *netlink.Handle
	table *table
	setup setup        // zero until the bridge has been set up
	link  netlink.Link // set by prepare
	sweep sweep        // work for after the lock is released
}

func openBridge(name string) (_ *bridge, err error) {
	b := &bridge{name: name, sweep: sweep{Bridge: name}}
	defer func() {
		if err != nil {
			b.close()
		}
	}()
	for _, dir := range []string{"leases", "addrs", "unswept"} {
		if err := os.MkdirAll(b.path(dir), 0o700); err != nil {
			return nil, err
		}
	}
	if b.lock, err = os.Open(b.path()); err != nil {
		return nil, err
	}
	if err := unix.Flock(int(b.lock.Fd()), unix.LOCK_EX); err != nil {
		return nil, fmt.Errorf("lock %q: %w", b.path(), err)
	}
	b.setup, err = readRecord[setup](b.path("bridge.json"))
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, errDamaged) {
		b.setup = setup{}
	} else if err != nil {
		return nil, err
	}
	if b.host, err = netlink.NewHandle(unix.NETLINK_ROUTE); err != nil {
		return nil, fmt.Errorf("open netlink: %w", err)
	}
	b.table, err = openTable(name)
	return b, err
}

// close releases the lock, and only then does what waits for the kernel.
func (b *bridge) close() {
	if b.lock != nil {
		// A child that another goroutine has just forked shares the descriptor.
		_ = unix.Flock(int(b.lock.Fd()), unix.LOCK_UN)
		_ = b.lock.Close()
	}
	if b.host != nil {
		b.host.Close()
	}
	if b.table != nil {
		b.sweep.finish(b.table)
		b.table.close()
	}
}

// prepare makes the host ready for pods. Nearly always it is, and that is cheap to see.
func (b *bridge) prepare(s Settings) error {
	firewalls := b.table.firewalls()
	if b.setup.Settings.equal(s) && slices.Equal(firewalls, b.setup.Firewalls) && b.checkHost() == nil {
		return nil
	}
	if !b.setup.Settings.equal(s) {
		if err := checkOverlap(s); err != nil {
			return err
		}
	}
	return b.setUp(s)
}

// checkHost finds the bridge, and returns what is amiss with it or with its rules.
func (b *bridge) checkHost() (err error) {
	if b.link, err = b.host.LinkByName(b.name); err != nil {
		return fmt.Errorf("find the bridge: %w", err)
	}
	if b.link.Attrs().Flags&net.FlagUp == 0 {
		return errors.New("the bridge is down")
	}
	return cmp.Or(checkForwarding(b.setup.Subnets), b.table.checkRules(b.setup.Subnets))
}

// setUp builds, or rebuilds, all that pods share. Pods from earlier settings keep
// their subnet until a later setUp finds it empty.
func (b *bridge) setUp(s Settings) error {
	leases, err := b.leases()
	if err != nil {
		return err
	}
	next := setup{
		header: header{formatVersion}, Settings: s, Subnets: withLeased(s.Subnets, leases),
		MTU: s.MTU, Firewalls: b.table.firewalls(),
	}
	if next.MTU == 0 {
		next.MTU = defaultMTU()
	}
	// A record without settings names the gateways that may be on the bridge, and
	// after a crash makes the next caller start again.
	if !b.setup.Settings.equal(s) {
		unfinished := setup{header: next.header, Subnets: slices.Concat(b.setup.Subnets, next.Subnets)}
		if err := state.WriteJSON(b.path("bridge.json"), unfinished); err != nil {
			return err
		}
	}
	if err := b.makeLink(next, leases); err != nil {
		return err
	}
	failpoint.Hit("builtin.bridged")
	if err := enableForwarding(next.Subnets); err != nil {
		return err
	}
	if err := b.table.rebuild(next.Subnets, leases); err != nil {
		return err
	}
	failpoint.Hit("builtin.ruled")
	// This lets the host reach ports at 127.0.0.1, and is safe only behind the guard chain.
	if err := setSysctl("ipv4/conf/"+b.name+"/route_localnet", "1"); err != nil {
		return err
	}
	if _, err := openFirewalls(next.Firewalls, b.name); err != nil {
		return err
	}
	if err := state.WriteJSON(b.path("bridge.json"), next); err != nil {
		return err
	}
	b.setup = next
	failpoint.Hit("builtin.prepared")
	return nil
}

func (b *bridge) makeLink(next setup, leases []*lease) error {
	// Unless its MAC address is set, a bridge takes the lowest of its ports', and
	// pods go on sending to the old one when that port leaves.
	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.HardwareAddr = b.name, hardwareAddr(b.name)
	err := b.host.LinkAdd(&netlink.Bridge{LinkAttrs: attrs, MulticastSnooping: new(false)})
	if err != nil && !errors.Is(err, unix.EEXIST) {
		return fmt.Errorf("make the bridge: %w", err)
	}
	if b.link, err = b.host.LinkByName(b.name); err != nil {
		return fmt.Errorf("find the bridge: %w", err)
	}
	if b.link.Type() != "bridge" || !slices.Equal(b.link.Attrs().HardwareAddr, attrs.HardwareAddr) {
		return final.Errorf("link %q exists and was not made by podns: set another name in network.bridge", b.name)
	}
	err = errors.Join(
		b.host.LinkSetMTU(b.link, next.MTU),
		tuneIPv6(b.name, hasIPv6(next.Subnets)),
		b.setGateways(next.Subnets),
		b.host.LinkSetUp(b.link),
	)
	if err != nil {
		return fmt.Errorf("configure the bridge: %w", err)
	}
	for _, l := range leases {
		// If the bridge was deleted, its pods are still there.
		if veth, err := b.host.LinkByName(b.vethName(l)); err == nil && veth.Attrs().MasterIndex == 0 {
			if err := errors.Join(b.host.LinkSetMaster(veth, b.link), b.host.LinkSetHairpin(veth, true)); err != nil {
				return fmt.Errorf("reconnect pod %q: %w", l.ID, err)
			}
		}
	}
	return nil
}

func (b *bridge) setGateways(subnets []netip.Prefix) error {
	var errs []error
	for _, old := range b.setup.Subnets {
		if !slices.Contains(subnets, old) {
			err := b.host.AddrDel(b.link, netlinkAddr(gateway(old), old.Bits()))
			if !errors.Is(err, unix.EADDRNOTAVAIL) {
				errs = append(errs, err)
			}
		}
	}
	for _, subnet := range subnets {
		errs = append(errs, b.host.AddrReplace(b.link, netlinkAddr(gateway(subnet), subnet.Bits())))
	}
	if hasIPv6(subnets) {
		// The source of neighbour solicitations for forwarded packets.
		errs = append(errs, b.host.AddrReplace(b.link, netlinkAddr(netip.MustParseAddr("fe80::1"), 64)))
	}
	return errors.Join(errs...)
}

func (b *bridge) rebuildRules() error {
	leases, err := b.leases()
	if err != nil {
		return err
	}
	return b.table.rebuild(withLeased(b.setup.Subnets, leases), leases)
}

// withLeased adds to subnets any others in which there are leases.
func withLeased(subnets []netip.Prefix, leases []*lease) []netip.Prefix {
	subnets = slices.Clone(subnets)
	for _, l := range leases {
		for _, addr := range l.Addrs {
			if subnet := addr.Prefix.Masked(); !slices.Contains(subnets, subnet) {
				subnets = append(subnets, subnet)
			}
		}
	}
	return subnets
}

// hardwareAddr derives a locally administered MAC address.
func hardwareAddr(seed string) net.HardwareAddr {
	sum := sha256.Sum256([]byte(seed))
	return append(net.HardwareAddr{0x02}, sum[:5]...)
}

// netlinkAddr returns an address that is usable at once: leases rule out
// duplicates, and looking for one would take a second.
func netlinkAddr(addr netip.Addr, bits int) *netlink.Addr {
	result := &netlink.Addr{IPNet: ipNet(netip.PrefixFrom(addr, bits))}
	if addr.Is6() {
		result.Flags = unix.IFA_F_NODAD
	}
	return result
}

func ipNet(prefix netip.Prefix) *net.IPNet {
	return &net.IPNet{IP: prefix.Addr().AsSlice(), Mask: net.CIDRMask(prefix.Bits(), prefix.Addr().BitLen())}
}

func hasIPv6(subnets []netip.Prefix) bool {
	return slices.ContainsFunc(subnets, func(p netip.Prefix) bool { return p.Addr().Is6() })
}

// unspecified returns 0.0.0.0 or ::, in the family of addr.
func unspecified(addr netip.Addr) netip.Addr {
	if addr.Is4() {
		return netip.IPv4Unspecified()
	}
	return netip.IPv6Unspecified()
}
