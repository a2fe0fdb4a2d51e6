package cni

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/containernetworking/cni/pkg/types"
	types100 "github.com/containernetworking/cni/pkg/types/100"
	"github.com/containernetworking/cni/pkg/version"

	"podns/test/testenv"
)

// The test binary is also the plugin "probe", and a process that attaches and dies.
func TestMain(m *testing.M) {
	var err error
	switch {
	case os.Getenv("CNI_COMMAND") == "VERSION":
		err = version.All.Encode(os.Stdout)
	case os.Getenv("CNI_COMMAND") != "":
		err = probe(os.Getenv("CNI_COMMAND"))
	case os.Getenv("TEST_LIFE") != "":
		err = live(os.Getenv("TEST_LIFE"))
	default:
		os.Exit(m.Run())
	}
	if err != nil {
		_ = types.NewError(types.ErrInternal, err.Error(), "").Print()
		os.Exit(1)
	}
}

// A call is what a probe was given.
type call struct {
	Label         string          `json:"label"`
	PrevResult    json.RawMessage `json:"prevResult,omitempty"`
	RuntimeConfig json.RawMessage `json:"runtimeConfig,omitempty"`
	Verb          string
	NetNS         string
	Args          string
}

// probe notes each call in $TEST_DIR/calls, and holds the file LABEL.held from ADD
// to DEL. A file LABEL.VERB makes that call fail or, if it says so, hang.
func probe(verb string) error {
	c := call{Verb: verb, NetNS: os.Getenv("CNI_NETNS"), Args: os.Getenv("CNI_ARGS")}
	dir := os.Getenv("TEST_DIR")
	calls, err := os.OpenFile(dir+"/calls", os.O_CREATE|os.O_APPEND|os.O_WRONLY, 0o600)
	if err := errors.Join(err, json.NewDecoder(os.Stdin).Decode(&c), json.NewEncoder(calls).Encode(c)); err != nil {
		return err
	}
	prefix := filepath.Join(dir, c.Label)
	if verb == "ADD" {
		if err := os.WriteFile(prefix+".held", nil, 0o600); err != nil {
			return err
		}
	}
	if order, err := os.ReadFile(prefix + "." + verb); string(order) == "hang" {
		return exec.Command("sh", "-c", `echo $$ >"$0"; exec sleep 1000`, dir+"/child").Run()
	} else if err == nil {
		return errors.New(c.Label + " was told to fail")
	}
	if verb == "DEL" {
		return os.RemoveAll(prefix + ".held")
	}
	if c.PrevResult == nil {
		c.PrevResult = json.RawMessage("{}")
	}
	_, err = os.Stdout.Write(c.PrevResult)
	return err
}

// A rig is a pod whose eth0 is wired, on a node with the reference plugins and probe.
type rig struct {
	*testing.T `json:"-"`
	Dir        string
	Config     Config
	Pod        Pod
	Extra      []Network
}

func newRig(t *testing.T) *rig {
	t.Helper()
	r := &rig{T: t, Dir: t.TempDir()}
	r.Pod = Pod{ID: "pod", NetNS: testenv.NetNS(t), StateDir: r.Dir + "/state"}
	r.Config = Config{Path: []string{r.Dir, os.Getenv("PODNS_CNI_PATH")}, ConfigDir: r.Dir, Vars: map[string]string{"dir": r.Dir}}
	self, err := os.Executable()
	testenv.Must(t, errors.Join(err, os.Symlink(self, r.Dir+"/probe")))
	t.Setenv("TEST_DIR", r.Dir)
	t.Setenv("GORACE", "atexit_sleep_ms=0")
	r.sh(`ip link add br0 up type bridge; ip addr add 10.1.0.1/24 dev br0
		ip link add outer up master br0 type veth peer name eth0 netns ` + r.Pod.NetNS)
	t.Cleanup(func() { r.sh("ip link del br0; ip link del outer || true") })
	r.inPod(`ip link set eth0 up; ip addr add 10.1.0.2/24 dev eth0; ip addr add fd00:1::2/64 dev eth0 nodad
		ip route add default via 10.1.0.1; ip route add default via fd00:1::1`)
	return r
}

func (r *rig) sh(script string) {
	r.Helper()
	testenv.Run(r, "sh", "-ec", script)
}

func (r *rig) inPod(script string) string {
	r.Helper()
	return testenv.Run(r, "nsenter", "--net="+r.Pod.NetNS, "sh", "-ec", script)
}

func (r *rig) write(name, text string) {
	r.Helper()
	testenv.Must(r.T, os.WriteFile(filepath.Join(r.Dir, name), []byte(text), 0o600))
}

// probes writes a network of probes.
func (r *rig) probes(name string, labels ...string) {
	r.Helper()
	var plugins []string
	for _, label := range labels {
		plugins = append(plugins, fmt.Sprintf(`{"type": "probe", "label": %q, "capabilities": {"portMappings": true}}`, label))
	}
	r.write(name+".conflist", fmt.Sprintf(`{"cniVersion": "1.0.0", "name": %q, "plugins": [%s]}`, name, strings.Join(plugins, ",")))
}

// threeProbes runs a and b as the chain, and c as an extra network.
func threeProbes(t *testing.T) *rig {
	t.Helper()
	r := newRig(t)
	r.probes("chain", "a", "b")
	r.probes("extra", "c")
	r.Config.Chain, r.Extra = []string{"chain"}, []Network{{Name: "extra"}}
	return r
}

func (r *rig) attach() error { return Attach(r.Context(), r.Config, r.Pod, r.Extra) }
func (r *rig) detach() error { return Detach(r.Context(), r.Pod.StateDir, r.Pod.NetNS) }

// live attaches and detaches the pod of an encoded rig.
func live(encoded string) error {
	var r rig
	if err := json.Unmarshal([]byte(encoded), &r); err != nil {
		return err
	}
	if err := Attach(context.Background(), r.Config, r.Pod, r.Extra); err != nil {
		return err
	}
	return Detach(context.Background(), r.Pod.StateDir, r.Pod.NetNS)
}

// wantCalls checks and returns the probes' calls since it was last asked.
func (r *rig) wantCalls(want string) []call {
	r.Helper()
	data, _ := os.ReadFile(r.Dir + "/calls")
	testenv.Must(r.T, os.RemoveAll(r.Dir+"/calls"))
	var (
		calls []call
		got   []string
	)
	for line := range strings.Lines(string(data)) {
		var c call
		testenv.Must(r.T, json.Unmarshal([]byte(line), &c))
		calls, got = append(calls, c), append(got, c.Verb+" "+c.Label)
	}
	if strings.Join(got, ", ") != want {
		r.Fatalf("calls were %q, want %q", got, want)
	}
	return calls
}

func (r *rig) nothingLeft() {
	r.Helper()
	held, _ := filepath.Glob(r.Dir + "/*.held")
	records, _ := filepath.Glob(r.Pod.StateDir + "/*")
	if len(held)+len(records) > 0 {
		r.Fatalf("left behind: %v %v", held, records)
	}
}

func decodeResult(t *testing.T, data []byte) (result types100.Result) {
	t.Helper()
	testenv.Must(t, json.Unmarshal(data, &result))
	return result
}

func wantError(t *testing.T, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			t.Fatalf("got error %v, want one with %q", err, part)
		}
	}
}
