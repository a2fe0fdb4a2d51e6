package builtin

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"syscall"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// sweepCommand is the CNI_COMMAND with which the plugin starts itself to sweep.
const sweepCommand = "PODNS_SWEEP"

// sweepInBackground is set once, by the plugin, before it does any work.
var sweepInBackground bool

// A sweep is what remains after a pod has been cut off and its lease erased. It is
// slow: deleting a link waits for RCU grace periods, and so does closing any
// netfilter socket soon after a map element was deleted.
//
// Nothing depends on it, so it is not recorded and its errors are dropped: a veth
// ends with its namespace anyway, and the next owner of a port clears its flows.
type sweep struct {
	Links []int     `json:"links,omitempty"` // by index, since a name may come back
	Flows []binding `json:"flows,omitempty"`
}

// finish sweeps. Nomad holds a node-wide lock until a plugin exits, and a process
// cannot exit in the middle of such a wait, so the plugin leaves it to a child.
func (s sweep) finish(t *table) {
	if len(s.Links) == 0 && len(s.Flows) == 0 {
		return
	}
	if !sweepInBackground || s.delegate(t) != nil {
		s.run()
	}
}

func (s sweep) run() {
	for _, index := range s.Links {
		_ = netlink.LinkDel(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: index}})
	}
	_ = forgetFlows(s.Flows)
}

// delegate starts a child that sweeps, and that is the last to close t's socket.
func (s sweep) delegate(t *table) error {
	work, err := json.Marshal(s)
	if err != nil {
		return err
	}
	raw, err := t.socket.SyscallConn()
	if err != nil {
		return err
	}
	var fd int
	if err := raw.Control(func(s uintptr) { fd, err = unix.FcntlInt(s, unix.F_DUPFD_CLOEXEC, 0) }); err != nil {
		return err
	}
	if err != nil {
		return err
	}
	socket := os.NewFile(uintptr(fd), "nftables")
	defer socket.Close()
	cmd := &exec.Cmd{
		Path:        "/proc/self/exe",
		Args:        []string{"podns-sweep"},
		Env:         []string{"CNI_COMMAND=" + sweepCommand, "CNI_ARGS=" + string(work)},
		ExtraFiles:  []*os.File{socket},
		SysProcAttr: &syscall.SysProcAttr{Setsid: true},
	}
	return cmd.Start()
}

// sweepMain is the child's side of [sweep.delegate].
func sweepMain() error {
	var s sweep
	if err := json.Unmarshal([]byte(os.Getenv("CNI_ARGS")), &s); err != nil {
		return fmt.Errorf("decode the work to sweep: %w", err)
	}
	s.run()
	return nil
}
