package builtin

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/godbus/dbus/v5"

	"podns/test/testenv"
)

const busConfig = `<busconfig>
	<listen>unix:path=/run/dbus/system_bus_socket</listen>
	<policy context="default"><allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/></policy>
</busconfig>`

// daemon runs a command until it is stopped, or the test ends.
func daemon(t *testing.T, args ...string) (stop func()) {
	t.Helper()
	var log strings.Builder
	cmd := exec.Command(args[0], args[1:]...)
	cmd.Stdout, cmd.Stderr = &log, &log
	testenv.Must(t, cmd.Start())
	stop = sync.OnceFunc(func() {
		_ = cmd.Process.Signal(syscall.SIGTERM)
		_ = cmd.Wait()
	})
	t.Cleanup(func() {
		if stop(); t.Failed() {
			t.Logf("%q said:\n%s", args, &log)
		}
	})
	return stop
}

// A firewalld is Debian's, on a system bus in the private /run of scripts/isolate.
type firewalld struct {
	t            *testing.T
	root, config string
	bus          *dbus.Conn
}

func newFirewalld(t *testing.T, backend string) *firewalld {
	t.Helper()
	f := &firewalld{t: t, root: filepath.Join(os.Getenv("PODNS_TOOLS"), "firewalld"), config: t.TempDir()}
	if !filepath.IsAbs(f.root) || !present(f.root) {
		t.Skip("needs the firewalld that scripts/deps unpacks")
	}
	t.Setenv("DBUS_SYSTEM_BUS_ADDRESS", "unix:path=/run/dbus/system_bus_socket")
	testenv.Must(t, errors.Join(
		os.MkdirAll("/run/dbus", 0o755),
		os.WriteFile(f.config+"/bus.conf", []byte(busConfig), 0o600),
		os.WriteFile(f.config+"/firewalld.conf", []byte("DefaultZone=public\nFirewallBackend="+backend+"\n"), 0o600)))
	daemon(t, "dbus-daemon", "--nofork", "--config-file", f.config+"/bus.conf")
	testenv.Eventually(t, func() (err error) {
		f.bus, err = dbus.ConnectSystemBus()
		return err
	})
	t.Cleanup(func() { f.bus.Close() })
	return f
}

func (f *firewalld) start() (stop func()) {
	f.t.Helper()
	// Modules are the one thing that it could change beyond the namespaces.
	stop = daemon(f.t, "setpriv", "--bounding-set=-sys_module", "env", "PYTHONPATH="+f.root+"/usr/lib/python3/dist-packages",
		f.root+"/usr/sbin/firewalld", "--nofork", "--nopid", "--log-target=console",
		"--system-config", f.config, "--default-config", f.root+"/usr/lib/firewalld")
	testenv.Eventually(f.t, func() error { return f.call("getDefaultZone").Err })
	return stop
}

func (f *firewalld) call(method string, args ...any) *dbus.Call {
	return f.bus.Object("org.fedoraproject.FirewallD1", "/org/fedoraproject/FirewallD1").Call("org.fedoraproject.FirewallD1."+method, 0, args...)
}

func (f *firewalld) inZone(want string) error {
	var zone string
	if err := f.call("zone.getZoneOfInterface", DefaultBridge).Store(&zone); err != nil || zone == want {
		return err
	}
	return fmt.Errorf("the bridge is in zone %q, want %q", zone, want)
}

func TestFirewalld(t *testing.T) {
	for _, backend := range []string{"nftables", "iptables"} {
		t.Run(backend, func(t *testing.T) {
			freshHost(t)
			outside := outsideHost(t)
			serve(t, outside, ":90", "outside")
			serve(t, hostNS, ":91", "host")
			f := newFirewalld(t, backend)
			stop := f.start()
			n := New(dualStack())
			diagnose := func() error { return errors.Join(n.Diagnose()...) }
			testenv.Must(t, diagnose())

			web, _ := addPod(t, n, "web", both(8080, 80)...)
			other, _ := addPod(t, n, "other")
			works := func() {
				t.Helper()
				testenv.Eventually(t, diagnose)
				answers(t, web, "192.0.2.2:90", "outside")
				answers(t, web, "[2001:db8::2]:90", "outside")
				answers(t, web, "10.88.0.1:91", "host")
				answers(t, other, "10.88.0.2:80", "web")
				for _, from := range []string{outside, hostNS, other, web} {
					answers(t, from, hostIP4+":8080", "web")
					answers(t, from, hostIP6+":8080", "web")
				}
				silent(t, outside, hostIP4+":91")
			}
			works()

			// Neither a published port nor the zone opens a pod to a neighbour that has a route to it.
			sh(t, "nsenter --net="+outside+" ip route add 10.88.0.0/24 via "+hostIP4)
			silent(t, outside, "10.88.0.3:80")

			stop()
			stop = f.start()
			silent(t, web, "192.0.2.2:90")
			wantError(t, diagnose(), `firewalld has bridge "podns0" in no zone`, "firewall-cmd")
			if backend == "nftables" {
				addPod(t, n, "late")
				works()
			}

			watch(t, n)
			works()
			testenv.Must(t, f.call("completeReload").Err)
			works()
			stop()
			f.start()
			works()
		})
	}
}

func TestOperatorsZoneIsKept(t *testing.T) {
	freshHost(t)
	f := newFirewalld(t, "nftables")
	f.start()
	testenv.Must(t, f.call("zone.addInterface", "internal", DefaultBridge).Err)
	n := New(Defaults())
	addPod(t, n, "web")
	testenv.Must(t, errors.Join(f.inZone("internal"), errors.Join(n.Diagnose()...)))

	testenv.Must(t, f.call("zone.removeInterface", "internal", DefaultBridge).Err)
	wantLog(t, watch(t, n), "firewalld's trusted zone")
	testenv.Must(t, f.inZone("trusted"))
}
