package shimctl

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	systemd "github.com/coreos/go-systemd/v22/dbus"
	"github.com/godbus/dbus/v5"

	"podns/shim/api"
)

// shimSlice keeps busy shims from crowding out the node's services. With a dash in its name
// it would lie within podns.slice, where the first release's shims may still be.
const shimSlice = "podns_shims.slice"

// scopes gives each shim a scope unit of systemd's. At a shutdown, systemd stops units in
// the reverse of their order. So the shim gets its SIGTERM once the agent, which would
// restart the tasks, is down, and while the network and the file systems are still up.
type scopes struct {
	stopTimeout time.Duration

	mu    sync.Mutex // guards the fields below; systemd does one thing at a time anyway
	conn  *systemd.Conn
	agent string // the unit that this process runs in
}

func newScopes(maxStop time.Duration) *scopes {
	// Only a shim that hangs needs this: it keeps each task's time itself.
	const slack = 15 * time.Second
	return &scopes{stopTimeout: api.Turns * (maxStop + slack)}
}

func (s *scopes) admit(podID string, pid int) (err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	// The scope of an earlier shim of the pod may not be gone yet.
	name := fmt.Sprintf("podns-%s-%d.scope", podID, pid)
	for range 2 { // a connection does not survive a restart of the bus
		if err = s.start(name, podID, pid); err == nil || isUnitExists(err) {
			return nil
		}
		s.disconnect()
	}
	return fmt.Errorf("have systemd start %s: %w: see \"journalctl _PID=1\"", name, err)
}

func (s *scopes) start(name, podID string, pid int) error {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	if err := s.connect(ctx); err != nil {
		return err
	}
	properties := []systemd.Property{
		systemd.PropDescription("podns pod " + podID),
		systemd.PropSlice(shimSlice),
		systemd.PropPids(uint32(pid)),
		systemd.PropAfter("network.target", "network-online.target", "nss-lookup.target", "local-fs.target", "remote-fs.target"),
		systemd.PropBefore(s.agent),
		{Name: "TimeoutStopUSec", Value: dbus.MakeVariant(uint64(s.stopTimeout.Microseconds()))},
		{Name: "CollectMode", Value: dbus.MakeVariant("inactive-or-failed")},
	}
	// The order is for the stop alone. A start that kept to it would wait for an agent
	// that is stopping, while the agent waits for the start.
	done := make(chan string, 1)
	if _, err := s.conn.StartTransientUnitContext(ctx, name, "ignore-dependencies", properties, done); err != nil {
		return err
	}
	select {
	case result := <-done:
		if result != "done" {
			return fmt.Errorf("the job's result is %q", result)
		}
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (s *scopes) connect(ctx context.Context) (err error) {
	if s.conn != nil {
		return nil
	}
	if s.conn, err = systemd.NewWithContext(context.WithoutCancel(ctx)); err != nil {
		return err
	}
	// Refused during a shutdown, when a draining agent may still start poststop tasks.
	_, _ = s.conn.StartUnitContext(ctx, shimSlice, "fail", nil)
	s.agent, err = s.conn.GetUnitNameByPID(ctx, uint32(os.Getpid()))
	return err
}

func (s *scopes) disconnect() {
	if s.conn != nil {
		s.conn.Close()
		s.conn = nil
	}
}

func isUnitExists(err error) bool {
	refusal, ok := errors.AsType[dbus.Error](err)
	return ok && refusal.Name == "org.freedesktop.systemd1.UnitExists"
}
