package builtin

import (
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/containernetworking/cni/pkg/types"
	types100 "github.com/containernetworking/cni/pkg/types/100"

	"podns/cni"
	"podns/test/testenv"
)

func wantCode(t *testing.T, err error, code uint, parts ...string) {
	t.Helper()
	if answer, ok := errors.AsType[*types.Error](err); !ok || answer.Code != code {
		t.Fatalf("got %#v, want code %d", err, code)
	}
	wantError(t, err, parts...)
}

// install puts the plugin and a conflist in a directory. The plugin goes beneath, in
// bin, since libcni takes an entry with the network's name for a directory of configurations.
func install(t *testing.T, conflist string) string {
	t.Helper()
	dir := t.TempDir()
	self, err := os.Executable()
	testenv.Must(t, err)
	testenv.Must(t, os.Mkdir(filepath.Join(dir, "bin"), 0o700))
	testenv.Must(t, os.Symlink(self, filepath.Join(dir, "bin/podns")))
	testenv.Must(t, os.WriteFile(filepath.Join(dir, "podns.conflist"), []byte(conflist), 0o600))
	return dir
}

func TestCnitool(t *testing.T) {
	for name, conflist := range map[string]string{
		"alone": Conflist,
		"before bandwidth": `{"cniVersion": "0.4.0", "name": "podns", "plugins": [
			{"type": "podns", "capabilities": {"portMappings": true}},
			{"type": "bandwidth", "ingressRate": 8000000, "ingressBurst": 80000}]}`,
	} {
		t.Run(name, func(t *testing.T) {
			freshHost(t)
			dir, ns := install(t, conflist), testenv.NetNS(t)
			t.Setenv("NETCONFPATH", dir)
			t.Setenv("CNI_PATH", dir+"/bin:"+os.Getenv("PODNS_CNI_PATH"))
			t.Setenv("CAP_ARGS", `{"portMappings": [{"hostPort": 8080, "containerPort": 80, "protocol": "tcp"}, {"hostPort": 8080, "containerPort": 80, "protocol": "udp"}]}`)
			serve(t, ns, ":80", "pod")
			for range 2 {
				testenv.Run(t, "cnitool", "add", "podns", ns)
				answers(t, hostNS, "127.0.0.1:8080", "pod")
				if name == "alone" {
					testenv.Run(t, "cnitool", "check", "podns", ns)
				}
				testenv.Run(t, "cnitool", "del", "podns", ns)
				silent(t, hostNS, "127.0.0.1:8080")
			}
			nothingLeft(t)
		})
	}
}

func TestResultDescribesTheKernel(t *testing.T) {
	freshHost(t)
	ns := testenv.NetNS(t)
	var result types100.Result
	testenv.Must(t, json.Unmarshal(mustPlugin(t, "ADD", "pod", ns, `, "subnets": ["fd00:88::/64", "10.88.0.0/24"]`), &result))
	links, err := cni.Interfaces(ns)
	testenv.Must(t, err)
	if len(result.IPs) != 2 || len(result.Routes) != 2 || len(result.Interfaces) != 3 {
		t.Fatalf("result is %+v", result)
	}
	for i, ip := range result.IPs {
		link := result.Interfaces[*ip.Interface]
		if ip.Address.String() != links[0].Addrs[i].String() || link.Mac != links[0].MAC || link.Sandbox != ns {
			t.Errorf("result has %v on %v; the kernel %v", ip, link, links)
		}
	}
	for _, link := range result.Interfaces[:2] {
		sh(t, "grep "+link.Mac+" /sys/class/net/"+link.Name+"/address")
	}
}

func TestConflistMustAgreeWithTheDriver(t *testing.T) {
	freshHost(t)
	testenv.Must(t, New(dualStack()).Publish())
	ns := testenv.NetNS(t)
	for keys, want := range map[string]string{
		`, "subnets": ["10.99.0.0/24"]`:    "the podns driver has [10.88.0.0/24 fd00:88::/64]",
		`, "mtu": 1400`:                    `"mtu" is 1400`,
		`, "subnets": ["ten"]`:             "ten",
		`, "ipam": {"type": "host-local"}`: `replace "ipam"`,
	} {
		_, err := plugin("ADD", "pod", ns, keys)
		wantCode(t, err, types.ErrInvalidNetworkConfig, want)
		mustPlugin(t, "DEL", "pod", ns, keys)
	}
	mustPlugin(t, "ADD", "pod", ns, `, "subnets": ["fd00:88::/64", "10.88.0.0/24"]`)
}

func TestSecondBridgeAsAnExtraNetwork(t *testing.T) {
	freshHost(t)
	n := New(Defaults())
	testenv.Must(t, n.Publish())
	ns, _ := addPod(t, n, "pod")
	dir := install(t, `{"cniVersion": "1.1.0", "name": "back", "type": "podns", "bridge": "back0", "subnets": ["10.99.0.0/24"]}`)
	pod := cni.Pod{ID: "pod", NetNS: ns, StateDir: t.TempDir()}
	testenv.Must(t, cni.Attach(t.Context(), cni.Config{Path: []string{dir + "/bin"}, ConfigDir: dir}, pod, []cni.Network{{Name: "back"}}))
	answers(t, hostNS, "10.99.0.2:80", "pod")
	testenv.Must(t, cni.Detach(t.Context(), pod.StateDir, ns))
	answers(t, hostNS, "172.26.80.2:80", "pod")
	testenv.Must(t, n.Del("pod"))
	nothingLeft(t)
}

func TestCheckRepairsTheHostAndJudgesThePod(t *testing.T) {
	freshHost(t)
	ns := testenv.NetNS(t)
	_, err := plugin("CHECK", "pod", ns, "")
	wantCode(t, err, types.ErrUnknownContainer, "not on network")
	mustPlugin(t, "ADD", "pod", ns, nomadPorts(8080))
	serve(t, ns, ":80", "pod")
	for _, harm := range []string{
		"nft flush ruleset", "nft flush map inet podns_podns0 ports4", "ip link del podns0",
		"ip addr flush dev podns0", "ip link set " + hostEnd("pod") + " nomaster down",
	} {
		sh(t, harm)
		mustPlugin(t, "CHECK", "pod", ns, nomadPorts(8080))
		answers(t, hostNS, "127.0.0.1:8080", "pod")
	}
	for _, c := range []struct{ harm, want string }{
		{"route del default", "lost its default route"},
		{"addr flush eth0", "lost the address"},
		{"link set eth0 down", "is down"},
		{"link del eth0", "not found"},
	} {
		sh(t, "nsenter --net="+ns+" ip "+c.harm)
		_, err := plugin("CHECK", "pod", ns, "")
		wantError(t, err, c.want)
	}
}

func TestGCSparesValidPodsAndTheDrivers(t *testing.T) {
	freshHost(t)
	addPod(t, New(Defaults()), "driver")
	for i, id := range []string{"valid", "stale"} {
		mustPlugin(t, "ADD", id, testenv.NetNS(t), nomadPorts(8080+i))
	}
	mustPlugin(t, "GC", "", "", `, "cni.dev/valid-attachments": [{"containerID": "valid", "ifname": "eth0"}]`)
	if got := sh(t, "ls "+stateRoot+"/podns0/leases"); got != "driver\nvalid\n" {
		t.Errorf("leases after GC: %q", got)
	}
	if rules := sh(t, "nft list ruleset"); !strings.Contains(rules, "8080") || strings.Contains(rules, "8081") {
		t.Errorf("rules after GC:\n%s", rules)
	}
}

func TestDriverReleasesWhatTheRuntimeForgot(t *testing.T) {
	freshHost(t)
	mustPlugin(t, "ADD", "pod", testenv.NetNS(t), nomadPorts(8080))
	testenv.Must(t, New(Defaults()).Del("pod"))
	nothingLeft(t)
}

func TestStatusAndVersion(t *testing.T) {
	freshHost(t)
	const keys = `, "subnets": ["10.88.0.0/30"]`
	mustPlugin(t, "STATUS", "", "", keys)
	mustPlugin(t, "ADD", "pod", testenv.NetNS(t), keys)
	_, err := plugin("STATUS", "", "", keys)
	wantCode(t, err, types.ErrPluginNotAvailable, "is full")
	mustPlugin(t, "DEL", "pod", "", keys)
	mustPlugin(t, "STATUS", "", "", keys)
	if out := string(mustPlugin(t, "VERSION", "", "", "")); !strings.Contains(out, `"0.3.1"`) {
		t.Errorf("VERSION: %s", out)
	}
}
