package builtin

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/vishvananda/netlink"

	"podns/netns"
	"podns/test/testenv"
)

// The test binary is also the plugin.
func TestMain(m *testing.M) {
	if os.Getenv("CNI_COMMAND") != "" {
		Main()
	}
	os.Exit(m.Run())
}

const (
	hostNS   = "/proc/self/ns/net"
	hostIP4  = "192.0.2.1"
	otherIP4 = "192.0.2.3" // also the host's
	hostIP6  = "[2001:db8::1]"
)

func subnets(list ...string) Settings {
	var s Settings
	for _, text := range list {
		s.Subnets = append(s.Subnets, netip.MustParsePrefix(text))
	}
	return s
}

func dualStack() Settings { return subnets("10.88.0.0/24", "fd00:88::/64") }

// both publishes a port as Nomad does.
func both(host, pod uint16) []Port {
	return []Port{{HostPort: host, PodPort: pod, Protocol: "tcp"}, {HostPort: host, PodPort: pod, Protocol: "udp"}}
}

func sh(tb testing.TB, script string) string {
	tb.Helper()
	return testenv.Run(tb, "sh", "-ec", script)
}

func present(path string) bool {
	_, err := os.Lstat(path)
	return !errors.Is(err, fs.ErrNotExist)
}

func wantError(tb testing.TB, err error, parts ...string) {
	tb.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			tb.Fatalf("got error %v, want one with %q", err, part)
		}
	}
}

// freshHost gives the test a host that podns has not touched.
func freshHost(tb testing.TB) {
	tb.Helper()
	testenv.Root(tb)
	tb.Cleanup(func() {
		sh(tb, `rm -rf /run/podns/net; nft flush ruleset
			for link in $(ls /sys/class/net); do [ $link = lo ] || ip link set $link group 7 || true; done
			ip link del group 7 || true
			echo 0 >/proc/sys/net/ipv4/ip_forward; echo 0 >/proc/sys/net/ipv6/conf/all/forwarding`)
		testenv.Must(tb, netlink.ConntrackTableFlush(netlink.ConntrackTable))
	})
}

// outsideHost returns the namespace of a neighbour that has no route to pods.
func outsideHost(tb testing.TB) string {
	tb.Helper()
	ns := testenv.NetNS(tb)
	sh(tb, `ip link add uplink type veth peer name eth0 netns `+ns+`
		echo 0 >/proc/sys/net/ipv6/conf/uplink/accept_dad
		ip addr add 192.0.2.1/24 dev uplink; ip addr add 192.0.2.3/24 dev uplink; ip addr add 2001:db8::1/64 dev uplink nodad
		ip link set uplink up
		nsenter --net=`+ns+` sh -ec 'ip addr add 192.0.2.2/24 dev eth0; ip addr add 2001:db8::2/64 dev eth0 nodad; ip link set eth0 up; ip link show eth0'
		ip link show uplink`)
	return ns
}

// addPod connects a pod that answers with its ID on port 80.
func addPod(tb testing.TB, n *Network, id string, ports ...Port) (ns string, addrs []Address) {
	tb.Helper()
	ns = testenv.NetNS(tb)
	addrs, err := n.Add(Attachment{ID: id, NetNS: ns, Ports: ports})
	testenv.Must(tb, err)
	serve(tb, ns, ":80", id)
	return ns, addrs
}

// serve answers "NAME from CLIENT-IP" over TCP and UDP.
func serve(tb testing.TB, ns, addr, name string) {
	tb.Helper()
	var (
		tcp net.Listener
		udp net.PacketConn
	)
	testenv.Must(tb, netns.Do(ns, func() (err error) {
		if tcp, err = net.Listen("tcp", addr); err == nil {
			udp, err = net.ListenPacket("udp", addr)
		}
		return err
	}))
	tb.Cleanup(func() { _, _ = tcp.Close(), udp.Close() })
	answer := func(client net.Addr) []byte {
		ip, _, _ := net.SplitHostPort(client.String())
		return []byte(name + " from " + ip)
	}
	go func() {
		for conn, err := tcp.Accept(); err == nil; conn, err = tcp.Accept() {
			_, _ = conn.Read(make([]byte, 1))
			_, _ = conn.Write(answer(conn.RemoteAddr()))
			_ = conn.Close()
		}
	}()
	go func() {
		for {
			_, client, err := udp.ReadFrom(make([]byte, 1))
			if err != nil {
				return
			}
			_, _ = udp.WriteTo(answer(client), client)
		}
	}()
}

func dial(ns, protocol, addr string, patience time.Duration) (conn net.Conn, err error) {
	err = netns.Do(ns, func() error {
		conn, err = net.DialTimeout(protocol, addr, patience)
		return err
	})
	return conn, err
}

func exchange(conn net.Conn, want string, patience time.Duration) error {
	answer := make([]byte, 100)
	_ = conn.SetDeadline(time.Now().Add(patience))
	_, writeErr := conn.Write([]byte("?"))
	n, err := conn.Read(answer)
	if err = errors.Join(writeErr, err); err == nil && !strings.HasPrefix(string(answer[:n]), want) {
		err = fmt.Errorf("%s answered %q, want %q", conn.RemoteAddr(), answer[:n], want)
	}
	return err
}

func ask(ns, protocol, addr, want string, patience time.Duration) error {
	conn, err := dial(ns, protocol, addr, patience)
	if err != nil {
		return err
	}
	defer conn.Close()
	return exchange(conn, want, patience)
}

// answers wants addr to answer at the first try, over TCP and UDP.
func answers(tb testing.TB, ns, addr, want string) {
	tb.Helper()
	testenv.Must(tb, errors.Join(ask(ns, "udp", addr, want, 10*time.Second), ask(ns, "tcp", addr, want, 10*time.Second)))
}

func silent(tb testing.TB, ns, addr string) {
	tb.Helper()
	if ask(ns, "tcp", addr, "", 200*time.Millisecond) == nil {
		tb.Fatalf("%s answers", addr)
	}
}

// nothingLeft wants no trace of any pod in the state, the links or the maps.
func nothingLeft(tb testing.TB) {
	tb.Helper()
	for _, kind := range []string{"leases", "addrs"} {
		paths, _ := filepath.Glob(stateRoot + "/*/" + kind + "/*")
		if len(paths) > 0 {
			tb.Fatalf("left behind: %v", paths)
		}
	}
	if rules := sh(tb, "nft list maps"); strings.Contains(rules, "elements") {
		tb.Fatalf("ports are left behind:\n%s", rules)
	}
	testenv.Eventually(tb, func() error {
		if links, _ := filepath.Glob("/sys/class/net/veth*"); len(links) > 0 {
			return fmt.Errorf("left behind: %v", links)
		}
		return nil
	})
}

// plugin calls the plugin as a runtime would. keys are added to its configuration.
func plugin(verb, id, ns, keys string) ([]byte, error) {
	cmd := exec.Command("/proc/self/exe")
	cmd.Env = append(os.Environ(), "GORACE=atexit_sleep_ms=0",
		"CNI_COMMAND="+verb, "CNI_CONTAINERID="+id, "CNI_NETNS="+ns, "CNI_IFNAME=eth0", "CNI_PATH=/nonexistent")
	cmd.Stdin = strings.NewReader(`{"cniVersion": "1.1.0", "name": "podns", "type": "podns"` + keys + `}`)
	out, err := cmd.Output()
	if answer := new(types.Error); err != nil && json.NewDecoder(bytes.NewReader(out)).Decode(answer) == nil {
		return nil, answer
	}
	return out, err
}

func mustPlugin(tb testing.TB, verb, id, ns, keys string) []byte {
	tb.Helper()
	out, err := plugin(verb, id, ns, keys)
	testenv.Must(tb, err)
	return out
}

// nomadPorts publishes a port with the keys that Nomad writes.
func nomadPorts(host int) string {
	return fmt.Sprintf(`, "runtimeConfig": {"portMappings": [
		{"HostPort": %d, "ContainerPort": 80, "Protocol": "tcp", "HostIP": ""},
		{"HostPort": %[1]d, "ContainerPort": 80, "Protocol": "udp", "HostIP": ""}]}`, host)
}
