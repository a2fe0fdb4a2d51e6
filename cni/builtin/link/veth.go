package link

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"net"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"podns/cni/builtin/sysctl"
	"podns/cni/podnet"
	"podns/internal/failpoint"
)

// Veth is a pod's link to a bridge.
type Veth struct {
	PodID     string
	Interface string // the pod's end
	Addrs     []podnet.Address
}

// Interface is a link's name and MAC address.
type Interface struct {
	Name string
	MAC  net.HardwareAddr
}

// Describe returns the links that lead to the pod: the bridge, the host's end and the pod's end.
func (v Veth) Describe(bridge string) (master, outer, inner Interface) {
	name := vethName(bridge, v.PodID)
	return Interface{bridge, hardwareAddr(bridge)}, Interface{name, hardwareAddr(name)}, Interface{v.Interface, v.mac()}
}

// VethPattern is a glob for the host's ends. Docker's and the CNI plugins' have shorter names.
const VethPattern = "veth???????????"

// vethName is that of the host's end. Some network managers leave "veth" links alone unasked.
func vethName(bridge, podID string) string {
	sum := sha256.Sum256([]byte(bridge + "/" + podID))
	return ("veth" + hex.EncodeToString(sum[:]))[:len(VethPattern)]
}

// mac follows from the address, so that neighbours' caches are right after its reuse.
func (v Veth) mac() net.HardwareAddr { return hardwareAddr(v.Addrs[0].Prefix.Addr().String()) }

// Connect links the pod to the bridge. The pod's end is made in its namespace, since
// moving it there would wait for an RCU grace period.
func (b *Bridge) Connect(v Veth, p *Pod, mtu int) error {
	_, outer, inner := v.Describe(b.name)
	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.HardwareAddr, attrs.MTU = outer.Name, outer.MAC, mtu
	attrs.NumTxQueues, attrs.NumRxQueues = 1, 1 // trimming the default, one per CPU, waits too
	veth := netlink.NewVeth(attrs)
	veth.PeerName, veth.PeerHardwareAddr, veth.PeerNamespace = inner.Name, inner.MAC, netlink.NsFd(p.ns.Fd())

	if old, err := b.host.LinkByName(attrs.Name); err == nil { // unplugged, and not yet swept
		if err := b.host.LinkDel(old); err != nil && !IsNotFound(err) {
			return fmt.Errorf("remove the pod's earlier veth: %w", err)
		}
	}
	if err := b.host.LinkAdd(veth); errors.Is(err, unix.EEXIST) {
		return fmt.Errorf("the pod already has an interface %q", v.Interface)
	} else if err != nil {
		return fmt.Errorf("make a veth pair: %w", err)
	}
	failpoint.Hit("builtin.linked")

	if err := b.plug(veth); err != nil {
		return err
	}
	if err := p.configure(v); err != nil {
		return fmt.Errorf("configure the pod's %s: %w", v.Interface, err)
	}
	failpoint.Hit("builtin.configured")
	return b.announce(v, veth)
}

// plug makes the host's end of a veth a working port of the bridge.
func (b *Bridge) plug(veth netlink.Link) error {
	name := veth.Attrs().Name
	// A bridge port needs no addresses or routes, and each would slow the next link down.
	if err := sysctl.Set("ipv6/conf/"+name+"/disable_ipv6", "1"); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := b.host.LinkSetMaster(veth, b.link); errors.Is(err, unix.EXFULL) {
		return errors.New("the bridge is full: Linux allows it 1023 pods")
	} else if err != nil {
		return fmt.Errorf("add %s to the bridge: %w", name, err)
	}
	// With br_netfilter, a pod's packet to its own host port is bridged straight back.
	if err := errors.Join(b.host.LinkSetHairpin(veth, true), b.host.LinkSetUp(veth)); err != nil {
		return fmt.Errorf("configure %s: %w", name, err)
	}
	return nil
}

// announce makes the pod reachable now rather than within a second.
func (b *Bridge) announce(v Veth, veth netlink.Link) error {
	// The kernel batches carrier changes, but acts on a link's when asked about it.
	for _, link := range []netlink.Link{veth, b.link} {
		if _, err := b.host.LinkByIndex(link.Attrs().Index); err != nil {
			return fmt.Errorf("find %s: %w", link.Attrs().Name, err)
		}
	}
	// The host may be waiting out a failed search for the address's last owner.
	for _, addr := range v.Addrs {
		err := b.host.NeighSet(&netlink.Neigh{
			LinkIndex: b.link.Attrs().Index, State: netlink.NUD_STALE,
			IP: addr.Prefix.Addr().AsSlice(), HardwareAddr: v.mac(),
		})
		if err != nil && !errors.Is(err, unix.ENOBUFS) { // a full table only loses the head start
			return fmt.Errorf("announce %s: %w", addr.Prefix.Addr(), err)
		}
	}
	return nil
}

// Check returns what is amiss with the pod's link to the bridge.
func (b *Bridge) Check(v Veth, p *Pod) error {
	name := vethName(b.name, v.PodID)
	outer, err := b.host.LinkByName(name)
	if err != nil {
		return fmt.Errorf("find %s: %w", name, err)
	}
	inner, err := p.conn.LinkByName(v.Interface)
	if err != nil {
		return fmt.Errorf("find the pod's %s: %w", v.Interface, err)
	}
	if inner.Attrs().ParentIndex != outer.Attrs().Index || outer.Attrs().MasterIndex != b.link.Attrs().Index {
		return fmt.Errorf("the pod's %s does not lead to the bridge", v.Interface)
	}
	if inner.Attrs().Flags&outer.Attrs().Flags&net.FlagUp == 0 {
		return fmt.Errorf("the pod's %s is down", v.Interface)
	}
	return p.checkAddrs(v, inner)
}

// CheckPlugged returns an error if the host's end of a pod's veth is down or has left the
// bridge. A veth that is gone cannot be mended, so that is no error.
func (b *Bridge) CheckPlugged(podID string) error {
	veth, err := b.host.LinkByName(vethName(b.name, podID))
	switch {
	case IsNotFound(err):
		return nil
	case err != nil:
		return fmt.Errorf("find the veth of pod %q: %w", podID, err)
	case veth.Attrs().MasterIndex != b.link.Attrs().Index:
		return fmt.Errorf("%s, of pod %q, is not in the bridge", veth.Attrs().Name, podID)
	case veth.Attrs().Flags&net.FlagUp == 0:
		return fmt.Errorf("%s, of pod %q, is down", veth.Attrs().Name, podID)
	default:
		return nil
	}
}

// Reconnect mends what [Bridge.CheckPlugged] finds.
func (b *Bridge) Reconnect(v Veth) error {
	if b.CheckPlugged(v.PodID) == nil {
		return nil
	}
	veth, err := b.host.LinkByName(vethName(b.name, v.PodID))
	if err == nil {
		err = b.plug(veth)
	}
	if err == nil {
		err = b.announce(v, veth)
	}
	if err != nil && !b.Gone(v.PodID) {
		return fmt.Errorf("reconnect pod %q: %w", v.PodID, err)
	}
	return nil
}

// Gone reports that a pod has no veth, as is so once its namespace has ended.
func (b *Bridge) Gone(podID string) bool {
	_, err := b.host.LinkByName(vethName(b.name, podID))
	return IsNotFound(err)
}

// Unplug cuts the pod off, which frees its address. It returns the index of the veth,
// or 0 if there is none, since [Delete] is slow and can wait.
func (b *Bridge) Unplug(podID string) (index int, err error) {
	name := vethName(b.name, podID)
	veth, err := b.host.LinkByName(name)
	if err == nil {
		index, err = veth.Attrs().Index, b.host.LinkSetDown(veth)
	}
	if err != nil && !IsNotFound(err) {
		return index, fmt.Errorf("unplug %s: %w", name, err)
	}
	return index, nil
}

// Delete removes a veth that was unplugged. It waits for RCU grace periods.
func Delete(index int) error {
	return netlink.LinkDel(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: index}})
}
