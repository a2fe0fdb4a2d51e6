package cni

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"podns/internal/final"
	"podns/netns"
	"podns/test/testenv"
)

func TestNothingToDoTouchesNothing(t *testing.T) {
	state := t.TempDir() + "/state"
	testenv.Must(t, Attach(t.Context(), Config{}, Pod{NetNS: "/nonexistent", StateDir: state}, nil))
	testenv.Must(t, Detach(t.Context(), state, ""))
	if _, err := os.Stat(state); err == nil {
		t.Error("the state directory was made")
	}
}

func TestChainLearnsTheTruthAboutThePod(t *testing.T) {
	r := threeProbes(t)
	r.Pod.Args = map[string]string{"JOB": "a;IP=10.0.0.9\x00", "GROUP": "web"}
	r.Pod.Ports = []Port{{HostPort: 8080, PodPort: 80, Protocol: "tcp"}}
	testenv.Must(t, r.attach())
	calls := r.wantCalls("ADD a, ADD b, ADD c")

	prev := decodeResult(t, calls[0].PrevResult)
	var got []string
	for _, link := range prev.Interfaces {
		got = append(got, link.Name+"@"+link.Sandbox)
	}
	for _, ip := range prev.IPs {
		got = append(got, fmt.Sprintf("%s via %s on %d", &ip.Address, ip.Gateway, *ip.Interface))
	}
	for _, route := range prev.Routes {
		got = append(got, route.Dst.String())
	}
	for _, c := range []struct{ got, want string }{
		{strings.Join(got, ", "), "br0@, outer@, eth0@" + r.Pod.NetNS +
			", 10.1.0.2/24 via 10.1.0.1 on 2, fd00:1::2/64 via fd00:1::1 on 2, 0.0.0.0/0, ::/0"},
		{calls[0].Args, "IgnoreUnknown=1;GROUP=web;JOB=a_IP_10.0.0.9_"},
		{string(calls[0].RuntimeConfig), `{"portMappings":[{"hostPort":8080,"containerPort":80,"protocol":"tcp"}]}`},
		{string(calls[2].PrevResult), ""},
	} {
		if c.got != c.want {
			t.Errorf("got %s, want %s", c.got, c.want)
		}
	}
	results, err := Results(r.Pod.StateDir)
	if err != nil || len(results) != 2 || results[1].Interface != "net1" || len(decodeResult(t, results[0].Result).IPs) != 2 {
		t.Errorf("Results: %s, %v", results, err)
	}
}

func TestNoChainWithoutEth0(t *testing.T) {
	r := threeProbes(t)
	r.sh("ip link del outer")
	testenv.Must(t, r.attach())
	r.wantCalls("ADD c")
}

func TestReferencePluginsActOnEth0(t *testing.T) {
	for _, version := range []string{"0.3.1", "0.4.0", "1.0.0"} {
		t.Run(version, func(t *testing.T) {
			r := newRig(t)
			r.Config.Chain, r.Config.Vars["rate"] = []string{"shape"}, "8000000"
			r.write("any-name.conflist", `{"cniVersion": "`+version+`", "name": "shape", "plugins": [
				{"type": "tuning", "sysctl": {"net.core.somaxconn": "321"}},
				{"type": "bandwidth", "ingressRate": ${rate}, "ingressBurst": 80000}]}`)
			testenv.Must(t, r.attach())
			r.inPod("grep -x 321 /proc/sys/net/core/somaxconn")
			r.sh("tc qdisc show dev outer | grep 'tbf.*8Mbit'")
			r.sh("ip link del outer") // as Nomad does first
			testenv.Must(t, r.detach())
			r.nothingLeft()
		})
	}
}

func TestExtraNetworkIsReachedAndEth0KeepsTheDefaultRoute(t *testing.T) {
	r := newRig(t)
	neighbour := testenv.NetNS(t)
	r.sh(`ip link add lan up type veth peer name eth0 netns ` + neighbour + `
		nsenter --net=` + neighbour + ` sh -ec 'ip addr add 10.2.0.1/24 dev eth0; ip link set eth0 up'`)
	t.Cleanup(func() { r.sh("ip link del lan") })
	r.Config.Vars["subnet"], r.Extra = "10.2.0.0/24", []Network{{Name: "lan", Interface: "lan0"}}
	r.write("lan.conf", `{"cniVersion": "1.0.0", "name": "lan", "type": "macvlan", "master": "lan", "ipam": {
		"type": "host-local", "dataDir": "${dir}/ipam", "routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}],
		"ranges": [[{"subnet": "${subnet}"}], [{"subnet": "fd00:2::/64"}]]}}`)
	const defaults = "ip route show default; ip -6 route show default"
	before := r.inPod(defaults)
	testenv.Must(t, r.attach())
	if after := r.inPod(defaults); after != before {
		t.Errorf("default routes were\n%sand are\n%s", before, after)
	}
	links, err := Interfaces(r.Pod.NetNS)
	if err != nil || len(links) != 2 || links[1].Name != "lan0" || fmt.Sprint(links[1].Addrs) != "[10.2.0.2/24 fd00:2::2/64]" {
		t.Fatalf("Interfaces: %v, %v", links, err)
	}

	var listener net.Listener
	testenv.Must(t, netns.Do(r.Pod.NetNS, func() (err error) {
		listener, err = net.Listen("tcp", ":80")
		return err
	}))
	for from, addr := range map[string]string{"/proc/self/ns/net": "10.1.0.2:80", neighbour: "10.2.0.2:80"} {
		testenv.Must(t, netns.Do(from, func() error {
			conn, err := net.DialTimeout("tcp", addr, time.Minute)
			if err != nil {
				return err
			}
			return conn.Close()
		}))
	}

	// Neither the namespace nor the file is needed to free the addresses.
	testenv.Must(t, errors.Join(listener.Close(), netns.Remove(r.Pod.NetNS), os.Remove(r.Dir+"/lan.conf")))
	r.sh("test -e " + r.Dir + "/ipam/lan/10.2.0.2")
	testenv.Must(t, r.detach())
	r.sh("test ! -e " + r.Dir + "/ipam/lan/10.2.0.2")
}

func TestFailureAtEachPositionIsUndone(t *testing.T) {
	for _, c := range []struct{ label, network, calls string }{
		{"a", `"chain" on eth0`, "ADD a, DEL a"},
		{"b", `"chain" on eth0`, "ADD a, ADD b, DEL b, DEL a"},
		{"c", `"extra" on net1`, "ADD a, ADD b, ADD c, DEL c, DEL b, DEL a"},
	} {
		t.Run(c.label, func(t *testing.T) {
			r := threeProbes(t)
			r.write(c.label+".ADD", "fail")
			err := r.attach()
			wantError(t, err, c.network, `plugin "probe": ADD: `+c.label+" was told to fail")
			if final.Is(err) {
				t.Error("a passing failure is final")
			}
			r.wantCalls(c.calls)
			r.nothingLeft()
		})
	}
}

func TestHungPluginIsKilledWithItsChildren(t *testing.T) {
	r := threeProbes(t)
	r.write("b.ADD", "hang")
	ctx, cancel := context.WithCancel(t.Context())
	done := make(chan error)
	go func() { done <- Attach(ctx, r.Config, r.Pod, r.Extra) }()
	var pid string
	testenv.Eventually(t, func() error {
		data, _ := os.ReadFile(r.Dir + "/child")
		if pid = strings.TrimSpace(string(data)); pid == "" {
			return errors.New("the plugin has no child")
		}
		return nil
	})
	cancel()
	wantError(t, <-done, `network "chain"`, `plugin "probe"`, "canceled")
	r.wantCalls("ADD a, ADD b, DEL b, DEL a")
	r.nothingLeft()
	testenv.Eventually(t, func() error {
		if command, _ := os.ReadFile("/proc/" + pid + "/cmdline"); len(command) > 0 {
			return errors.New("the plugin's child lives")
		}
		return nil
	})

	r.Config.Timeout = time.Second
	wantError(t, r.attach(), "killed after 1s")
}

func TestDetachRetriesOnlyWhatFailedThenGivesUp(t *testing.T) {
	r := threeProbes(t)
	testenv.Must(t, r.attach())
	r.wantCalls("ADD a, ADD b, ADD c")
	r.probes("chain", "edited")
	r.write("b.DEL", "fail")
	wantError(t, r.detach(), `network "chain"`, "DEL: b was told to fail")
	if calls := r.wantCalls("DEL c, DEL b, DEL a"); calls[1].NetNS != r.Pod.NetNS || len(decodeResult(t, calls[1].PrevResult).IPs) != 2 {
		t.Errorf("DEL got %+v", calls[1])
	}
	testenv.Must(t, netns.Remove(r.Pod.NetNS))
	wantRetry(t, r.detach())
	if got := r.wantCalls("DEL b")[0].NetNS; got != "" {
		t.Errorf("DEL got the namespace %q, which is gone", got)
	}
	failures, err := Failures(r.Pod.StateDir)
	if err != nil || len(failures) != 1 || failures[0].Tries != 2 || !strings.Contains(failures[0].Cause, "b was told to fail") {
		t.Errorf("Failures: %+v, %v", failures, err)
	}

	r.backdate(23*time.Hour, 1000)
	wantRetry(t, r.detach())
	r.backdate(48*time.Hour, 5) // the node was off
	wantRetry(t, r.detach())
	r.backdate(25*time.Hour, 300)
	if err := r.detach(); !errors.Is(err, ErrAbandoned) {
		t.Fatalf("got %v, want ErrAbandoned", err)
	}
	r.wantCalls("DEL b, DEL b, DEL b")
	testenv.Must(t, r.detach())
	r.wantCalls("")
}

// backdate records that the pod's DELs have been failing for so long, and so often.
func (r *rig) backdate(age time.Duration, tries int) {
	r.Helper()
	steps, err := load(r.Pod.StateDir)
	for i := range steps {
		steps[i].FailingSince, steps[i].Failures = time.Now().Add(-age), tries
	}
	testenv.Must(r.T, errors.Join(err, save(r.Pod.StateDir, steps)))
}

func wantRetry(t *testing.T, err error) {
	t.Helper()
	if err == nil || errors.Is(err, ErrAbandoned) {
		t.Fatalf("got %v, want an error that asks for another try", err)
	}
}

func TestFailedStartsDoNotPileUpDELs(t *testing.T) {
	r := threeProbes(t)
	r.write("a.ADD", "fail")
	r.write("a.DEL", "fail")
	for range 3 {
		wantError(t, r.attach(), "a was told to fail")
	}
	r.wantCalls("ADD a, DEL a" + strings.Repeat(", DEL a, ADD a, DEL a, DEL a", 2))
	testenv.Must(t, os.Remove(r.Dir+"/a.DEL"))
	testenv.Must(t, r.detach())
	r.wantCalls("DEL a")
	r.nothingLeft()
}

func TestOldFailureDoesNotBlockANewAttach(t *testing.T) {
	r := threeProbes(t)
	testenv.Must(t, r.attach())
	r.write("b.DEL", "fail")
	r.probes("chain", "new")
	testenv.Must(t, r.attach())
	testenv.Must(t, os.Remove(r.Dir+"/b.DEL"))
	testenv.Must(t, r.detach())
	r.nothingLeft()
}

func TestBadRequestsRunNoPlugin(t *testing.T) {
	r := threeProbes(t)
	r.write("broken.json", "{\n\"name\": \"broken\",\n}")
	r.write("absent.conf", `{"cniVersion": "1.0.0", "name": "absent", "type": "probe", "ipam": {"type": "nowhere"}}`)
	for want, extra := range map[string][]Network{
		`network "lost": no file`:   {{Name: "lost"}},
		"broken.json: line 3":       {{Name: "broken"}},
		`plugin "nowhere" is not`:   {{Name: "absent"}},
		`interface "eth0" is taken`: {{Name: "extra", Interface: "eth0"}},
		`interface "lo" is taken`:   {{Name: "extra", Interface: "lo"}},
		`interface "x" is taken`:    {{Name: "extra", Interface: "x"}, {Name: "extra", Interface: "x"}},
		"interface name contains /": {{Name: "extra", Interface: "a/b"}},
	} {
		err := Attach(t.Context(), r.Config, r.Pod, extra)
		wantError(t, err, want)
		if !final.Is(err) {
			t.Errorf("%v is not final", err)
		}
		r.wantCalls("")
		r.nothingLeft()
	}
	testenv.Must(t, r.attach()) // the bad files harm no other pod
}

func TestUnnamedInterfacesAvoidNamedOnes(t *testing.T) {
	got, err := NameInterfaces([]Network{{Name: "a"}, {Name: "b", Interface: "net1"}, {Name: "c"}}, []string{"net3"})
	if want := "[{a net2} {b net1} {c net4}]"; err != nil || fmt.Sprint(got) != want {
		t.Errorf("got %v, %v; want %s", got, err, want)
	}
}

func TestInspectNamesEveryProblem(t *testing.T) {
	r := threeProbes(t)
	testenv.Must(t, errors.Join(Inspect(r.Config)...))
	r.Config.Chain = append(r.Config.Chain, "lost")
	r.write("garbage.conf", "garbage")
	r.write("copy.json", `{"cniVersion": "1.0.0", "name": "extra", "type": "probe"}`)
	r.write("vars.conf", `{"cniVersion": "1.0.0", "mtu": ${mtu}, "name": "vars", "type": "probe"}`)
	r.write("absent.conf", `{"cniVersion": "1.0.0", "name": "absent", "type": "nowhere"}`)
	r.write("new.conf", `{"cniVersion": "1.1.0", "name": "new", "type": "old"}`)
	r.write("chain.conflist~", "an editor's backup")
	testenv.Must(t, os.WriteFile(r.Dir+"/old", []byte("#!/bin/sh\necho '{\"cniVersion\": \"0.3.1\", \"supportedVersions\": [\"0.3.1\"]}'"), 0o700))
	errs := Inspect(r.Config)
	wantError(t, errors.Join(errs...), `"lost"`, "garbage.conf: line 1", "copy.json and", `unknown variable "mtu"`, `"nowhere"`, "does not speak CNI 1.1.0")
	if len(errs) != 6 {
		t.Errorf("got %d findings, want 6: %v", len(errs), errs)
	}
}

// The files in testdata/v1 are a promise to every later release: never edit them.
func TestFirstFormatIsRead(t *testing.T) {
	r := newRig(t)
	testenv.Must(t, os.CopyFS(r.Pod.StateDir, os.DirFS("testdata/v1")))
	testenv.Must(t, os.MkdirAll("/run/fixture", 0o700))
	testenv.Must(t, errors.Join(os.RemoveAll("/run/fixture/bin"), os.Symlink(r.Dir, "/run/fixture/bin")))
	if results, err := Results(r.Pod.StateDir); err != nil || len(results) != 1 || results[0].Network != "chain" {
		t.Errorf("Results: %s, %v", results, err)
	}
	r.write("b.DEL", "fail")
	wantRetry(t, r.detach())
	if failures, err := Failures(r.Pod.StateDir); err != nil || len(failures) != 1 || failures[0].Tries != 5 {
		t.Errorf("got %+v, %v; want b's fifth failure", failures, err)
	}
	last := r.wantCalls("DEL b, DEL a")[1]
	if last.Args != "IgnoreUnknown=1;JOB=web" || decodeResult(t, last.PrevResult).IPs[0].Address.String() != "10.1.0.2/24" {
		t.Errorf("DEL got %+v", last)
	}
}

func TestUnreadableRecords(t *testing.T) {
	dir := t.TempDir()
	path := filepath.Join(dir, recordName)
	testenv.Must(t, os.WriteFile(path, []byte(`{"version": 2, "steps": 1}`), 0o600))
	for range 2 { // it is kept
		wantError(t, Detach(t.Context(), dir, ""), "newer podns")
	}
	testenv.Must(t, os.Truncate(path, 5))
	if err := Detach(t.Context(), dir, ""); !errors.Is(err, ErrAbandoned) {
		t.Errorf("got %v, want ErrAbandoned", err)
	}
	testenv.Must(t, Detach(t.Context(), dir, ""))
}
