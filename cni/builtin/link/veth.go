package builtin

import (
	"crypto/sha256"
	"encoding/hex"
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
	"podns/netns"
)

// A pod is an open network namespace, with a netlink connection into it.
type pod struct {
	*netlink.Handle
	ns *os.File
}

func openPod(path string) (*pod, error) {
	host, err := netns.Inode(netns.Net.Current())
	if err != nil {
		return nil, err
	}
	if inode, _ := netns.Inode(path); inode == host { // Do reports any error
		return nil, final.Errorf("%q is the host's own network namespace", path)
	}
	p := new(pod)
	err = netns.Do(path, func() (err error) {
		if p.Handle, err = netlink.NewHandle(unix.NETLINK_ROUTE); err != nil {
			return fmt.Errorf("open netlink in the pod: %w", err)
		}
		if p.ns, err = os.Open(path); err != nil {
			p.Close()
		}
		return err
	})
	return p, err
}

func (p *pod) close() {
	p.Close()
	_ = p.ns.Close()
}

// vethName is that of the host's end. Network managers leave "veth" links alone.
func (b *bridge) vethName(l *lease) string {
	sum := sha256.Sum256([]byte(b.name + "/" + l.ID))
	return "veth" + hex.EncodeToString(sum[:])[:11]
}

// mac follows from the address, so that neighbours' caches are right after its reuse.
func (l *lease) mac() net.HardwareAddr { return hardwareAddr(l.Addrs[0].Prefix.Addr().String()) }

func isNotFound(err error) bool {
	_, ok := errors.AsType[netlink.LinkNotFoundError](err)
	return ok || errors.Is(err, unix.ENODEV)
}

// addVeth links the pod to the bridge. The pod's end is made in its namespace, since
// moving it there would wait for an RCU grace period.
func (b *bridge) addVeth(l *lease, p *pod) error {
	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.HardwareAddr, attrs.MTU = b.vethName(l), hardwareAddr(b.vethName(l)), b.setup.MTU
	attrs.NumTxQueues, attrs.NumRxQueues = 1, 1 // trimming the default, one per CPU, waits too
	veth := netlink.NewVeth(attrs)
	veth.PeerName, veth.PeerHardwareAddr, veth.PeerNamespace = l.Interface, l.mac(), netlink.NsFd(p.ns.Fd())

	if old, err := b.host.LinkByName(attrs.Name); err == nil { // unplugged, and not yet swept
		if err := b.host.LinkDel(old); err != nil && !isNotFound(err) {
			return fmt.Errorf("remove the pod's earlier veth: %w", err)
		}
	}
	if err := b.host.LinkAdd(veth); errors.Is(err, unix.EEXIST) {
		return fmt.Errorf("the pod already has an interface %q", l.Interface)
	} else if err != nil {
		return fmt.Errorf("make a veth pair: %w", err)
	}
	failpoint.Hit("builtin.linked")

	// A bridge port needs no addresses or routes, and each would slow the next link down.
	if err := setSysctl("ipv6/conf/"+attrs.Name+"/disable_ipv6", "1"); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := b.host.LinkSetMaster(veth, b.link); errors.Is(err, unix.EXFULL) {
		return errors.New("the bridge is full: Linux allows it 1023 pods")
	} else if err != nil {
		return fmt.Errorf("add %s to the bridge: %w", attrs.Name, err)
	}
	// With br_netfilter, a pod's packet to its own host port is bridged straight back.
	if err := errors.Join(b.host.LinkSetHairpin(veth, true), b.host.LinkSetUp(veth)); err != nil {
		return fmt.Errorf("configure %s: %w", attrs.Name, err)
	}
	if err := p.configure(l); err != nil {
		return fmt.Errorf("configure the pod's %s: %w", l.Interface, err)
	}
	failpoint.Hit("builtin.configured")
	return b.announce(l, veth)
}

func (p *pod) configure(l *lease) error {
	err := netns.Do(p.ns.Name(), func() error {
		wantIPv6 := l.Addrs[len(l.Addrs)-1].Gateway.Is6()
		return errors.Join(netns.LoopbackUp(), tuneIPv6(l.Interface, wantIPv6))
	})
	if err != nil {
		return err
	}
	link, err := p.LinkByName(l.Interface)
	if err != nil {
		return err
	}
	if err := p.LinkSetUp(link); err != nil {
		return err
	}
	for _, addr := range l.Addrs {
		if err := p.AddrAdd(link, netlinkAddr(addr.Prefix.Addr(), addr.Prefix.Bits())); err != nil {
			return fmt.Errorf("add %s: %w", addr.Prefix, err)
		}
		// As a pod's second network, this one leaves the default route alone.
		err := p.RouteAdd(&netlink.Route{LinkIndex: link.Attrs().Index, Dst: everywhere(addr), Gw: addr.Gateway.AsSlice()})
		if err != nil && !errors.Is(err, unix.EEXIST) {
			return fmt.Errorf("add a default route via %s: %w", addr.Gateway, err)
		}
	}
	_, err = p.LinkByIndex(link.Attrs().Index) // see announce
	return err
}

func everywhere(addr Address) *net.IPNet {
	return ipNet(netip.PrefixFrom(unspecified(addr.Gateway), 0))
}

// announce makes the pod reachable now rather than within a second.
func (b *bridge) announce(l *lease, veth netlink.Link) error {
	// The kernel batches carrier changes, but acts on a link's when asked about it.
	for _, link := range []netlink.Link{veth, b.link} {
		if _, err := b.host.LinkByIndex(link.Attrs().Index); err != nil {
			return fmt.Errorf("find %s: %w", link.Attrs().Name, err)
		}
	}
	// The host may be waiting out a failed search for the address's last owner.
	for _, addr := range l.Addrs {
		err := b.host.NeighSet(&netlink.Neigh{
			LinkIndex: b.link.Attrs().Index, State: netlink.NUD_STALE,
			IP: addr.Prefix.Addr().AsSlice(), HardwareAddr: l.mac(),
		})
		if err != nil && !errors.Is(err, unix.ENOBUFS) { // a full table only loses the head start
			return fmt.Errorf("announce %s: %w", addr.Prefix.Addr(), err)
		}
	}
	return nil
}

// checkVeth returns what is amiss with the pod's link to the bridge.
func (b *bridge) checkVeth(l *lease, p *pod) error {
	if l.damaged() {
		return errDamaged
	}
	outer, err := b.host.LinkByName(b.vethName(l))
	if err != nil {
		return fmt.Errorf("find %s: %w", b.vethName(l), err)
	}
	inner, err := p.LinkByName(l.Interface)
	if err != nil {
		return fmt.Errorf("find the pod's %s: %w", l.Interface, err)
	}
	if inner.Attrs().ParentIndex != outer.Attrs().Index || outer.Attrs().MasterIndex != b.link.Attrs().Index {
		return fmt.Errorf("the pod's %s does not lead to the bridge", l.Interface)
	}
	if inner.Attrs().Flags&outer.Attrs().Flags&net.FlagUp == 0 {
		return fmt.Errorf("the pod's %s is down", l.Interface)
	}
	have, err := p.AddrList(inner, netlink.FAMILY_ALL)
	if err != nil {
		return fmt.Errorf("list the pod's addresses: %w", err)
	}
	for _, addr := range l.Addrs {
		if !slices.ContainsFunc(have, netlinkAddr(addr.Prefix.Addr(), addr.Prefix.Bits()).Equal) {
			return fmt.Errorf("the pod's %s has lost the address %s", l.Interface, addr.Prefix)
		}
		routes, err := p.RouteListFiltered(netlink.FAMILY_ALL, &netlink.Route{Dst: everywhere(addr)}, netlink.RT_FILTER_DST)
		if err != nil {
			return fmt.Errorf("list the pod's routes: %w", err)
		}
		if len(routes) == 0 {
			return fmt.Errorf("the pod has lost its default route via %s", addr.Gateway)
		}
	}
	return nil
}

// dead reports that a lease's veth is gone, as it is once the namespace has ended.
func (b *bridge) dead(l *lease) bool {
	_, err := b.host.LinkByName(b.vethName(l))
	return isNotFound(err)
}

// unplugVeth cuts the pod off, which frees its address, and leaves the link to the sweep.
func (b *bridge) unplugVeth(l *lease) error {
	veth, err := b.host.LinkByName(b.vethName(l))
	if err == nil {
		b.sweep.Links = append(b.sweep.Links, veth.Attrs().Index)
		err = b.host.LinkSetDown(veth)
	}
	if err != nil && !isNotFound(err) {
		return fmt.Errorf("unplug %s: %w", b.vethName(l), err)
	}
	return nil
}
