package builtin

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"syscall"

	"github.com/vishvananda/netlink"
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
		s.run(t)
	}
}

func (s sweep) run(t *table) {
	for _, index := range s.Links {
		_ = netlink.LinkDel(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: index}})
	}
	_ = t.forgetFlows(s.Flows)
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
	t, err := openTable("") // only for its socket
	if err != nil {
		return err
	}
	s.run(t)
	return nil
}
