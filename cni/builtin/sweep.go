package builtin

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// sweepCommand is the CNI_COMMAND with which the plugin starts itself to sweep.
const sweepCommand = "PODNS_SWEEP"

// sweepInBackground is set once, by the plugin, before it does any work.
var sweepInBackground bool

// gathering is how long a sweep lets others catch up, so that a burst of removals
// shares one walk of the conntrack table.
const gathering = 100 * time.Millisecond

// A sweep is what remains after a pod has been cut off and its lease erased. It is
// slow: finding flows walks the whole conntrack table, deleting a link waits for RCU
// grace periods, and so does closing any netfilter socket soon after a map element
// was deleted.
//
// Nothing depends on it, so its errors are dropped: a veth ends with its namespace
// anyway, and the next owner of an address or a port clears its flows.
type sweep struct {
	Bridge string    `json:"bridge"`
	Links  []int     `json:"links,omitempty"` // by index, since a name may come back
	Ports  []binding `json:"ports,omitempty"`
	Addrs  bool      `json:"addrs,omitempty"` // the bridge has unswept ones
}

// finish sweeps. Nomad holds a node-wide lock until a plugin exits, and a process
// cannot exit in the middle of such a wait, so the plugin leaves it to a child.
func (s sweep) finish(t *table) {
	if len(s.Links) == 0 && len(s.Ports) == 0 && !s.Addrs {
		return
	}
	if sweepInBackground && s.delegate(t) == nil {
		return
	}
	if !s.begin(t) {
		time.AfterFunc(gathering, s.end)
	}
}

// begin does what is urgent, and reports whether that was all.
func (s sweep) begin(t *table) (done bool) {
	for _, index := range s.Links {
		_ = netlink.LinkDel(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: index}})
	}
	// A port's next user may be a process of the host, which clears no flows.
	if slices.ContainsFunc(s.Ports, t.mayHaveUDPFlows) {
		s.forgetFlows(t)
		return true
	}
	return len(s.Ports) == 0 && !s.Addrs
}

// end does the rest, in turn with the bridge's other sweeps, which may leave it nothing to do.
func (s sweep) end() {
	turn, err := os.Open(filepath.Join(stateRoot, s.Bridge, "unswept"))
	if err != nil {
		return
	}
	defer turn.Close()
	_ = unix.Flock(int(turn.Fd()), unix.LOCK_EX)
	defer func() { _ = unix.Flock(int(turn.Fd()), unix.LOCK_UN) }() // see bridge.close
	if t, err := openTable(s.Bridge); err == nil {
		s.forgetFlows(t)
		t.close()
	}
}

// forgetFlows runs without the bridge's lock, so what was freed may be taken again at
// any time. Flows are listed first: if it is still free then, none is its new owner's.
func (s sweep) forgetFlows(t *table) {
	b := &bridge{name: s.Bridge, table: t}
	_ = b.sweepPorts(s.Ports)
	addrs, _ := listAddrs(b.path("unswept"))
	_ = b.sweepAddrs(addrs)
}

// sweepPorts deletes the flows of ports that were given up by pods which still have their address.
func (b *bridge) sweepPorts(ports []binding) error {
	var addrs []netip.Addr
	for _, x := range ports {
		if addr := x.Pod.Addr(); !slices.Contains(addrs, addr) && present(b.addrPath(addr)) {
			addrs = append(addrs, addr)
		}
	}
	flows, err := flowsOf(b.table.socket, addrs)
	if err != nil {
		return err
	}
	for _, addr := range addrs {
		if l, err := readRecord[lease](b.addrPath(addr)); err == nil {
			ports = without(ports, l.Bindings)
		}
	}
	return deleteFlows(b.table.socket, flows, func(f flow) bool { return slices.ContainsFunc(ports, f.uses) })
}

// sweepAddrs deletes the flows and the host's neighbour entries of those addresses
// that are unswept. They would bring one pod's peers to the next.
func (b *bridge) sweepAddrs(addrs []netip.Addr) error {
	swept := func(addr netip.Addr) bool { return !present(b.unsweptPath(addr)) }
	addrs = slices.DeleteFunc(slices.Clone(addrs), swept)
	flows, err := flowsOf(b.table.socket, addrs)
	if err != nil {
		return err
	}
	for _, addr := range slices.DeleteFunc(addrs, swept) {
		if err := errors.Join(deleteFlows(b.table.socket, flows, func(f flow) bool { return f.has(addr) }), b.forgetNeighbour(addr)); err != nil {
			return err
		}
		if err := os.RemoveAll(b.unsweptPath(addr)); err != nil {
			return err
		}
	}
	return nil
}

func (b *bridge) forgetNeighbour(addr netip.Addr) error {
	link, err := netlink.LinkByName(b.name)
	if err == nil {
		err = netlink.NeighDel(&netlink.Neigh{LinkIndex: link.Attrs().Index, IP: addr.AsSlice()})
	}
	if err != nil && !errors.Is(err, unix.ENOENT) && !isNotFound(err) {
		return fmt.Errorf("forget the neighbour %s: %w", addr, err)
	}
	return nil
}

// delegate starts a child that sweeps, and that is the last to close t's socket.
func (s sweep) delegate(t *table) error {
	work, err := json.Marshal(s)
	if err != nil {
		return err
	}
	null, err := os.OpenFile(os.DevNull, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer null.Close()
	socket, err := t.socket.SyscallConn()
	if err != nil {
		return err
	}
	var startErr error
	err = socket.Control(func(fd uintptr) {
		_, startErr = syscall.ForkExec("/proc/self/exe", []string{"podns-sweep"}, &syscall.ProcAttr{
			Env:   []string{"CNI_COMMAND=" + sweepCommand, "CNI_ARGS=" + string(work)},
			Files: []uintptr{null.Fd(), null.Fd(), null.Fd(), fd},
			Sys:   &syscall.SysProcAttr{Setsid: true},
		})
	})
	return errors.Join(err, startErr)
}

// sweepMain is the child's side of [sweep.delegate].
func sweepMain() error {
	var s sweep
	if err := json.Unmarshal([]byte(os.Getenv("CNI_ARGS")), &s); err != nil {
		return fmt.Errorf("decode the work to sweep: %w", err)
	}
	t, err := openTable(s.Bridge)
	if err != nil {
		return err
	}
	if !s.begin(t) {
		time.Sleep(gathering)
		s.end()
	}
	return nil
}
