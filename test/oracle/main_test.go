//go:build e2e

package oracle

import (
	_ "embed"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/hashicorp/nomad/api"

	"podns/test/cluster"
	"podns/test/images"
)

func TestMain(m *testing.M) { os.Exit(cluster.Main(m)) }

//go:embed testdata/probe
var probe string

// A scene is a job of one task, whose image has testdata/probe at /probe.
type scene struct {
	layers []images.Layer
	config images.Config // with neither Entrypoint nor Cmd, the command is the probe
	user   string
	keys   string // of the task's config block
	hcl    string // more of the task's body
	group  string // more of the group's

	script  string   // more for the probe to report
	session bool     // probe an exec session too
	want    []string // facts that hold under podns, even if the engine is too old to agree
	starts  starts
	alone   bool // one driver's task ends before the other's is placed
}

// starts says under which drivers a scene's task does. docs/docker.md explains the uneven ones.
type starts int

const (
	underBoth starts = iota
	underNeither
	underPodns // and perhaps under docker
)

const nodeHosts = "127.0.0.1 localhost\n192.0.2.9 known\n"

// A rig is a node with both drivers, each allowed all that the scenes ask.
type rig struct {
	node     *cluster.Node
	registry *images.Registry
	base     images.Layer
	idle     string // an image whose command does not end
}

func newRig(t *testing.T) rig {
	t.Helper()
	node := cluster.NewNode(t, cluster.NodeConfig{
		NoStats: true,
		Plugin: `allow {
			host_paths      = ["/opt/host", "/dev/loop-control", "/dev/net"]
			host_namespaces = ["*"]
			caps            = ["net_admin", "sys_admin"]
			sysctls         = ["*"]
			privileged      = true
		}`,
		Agent: `client {
			host_volume "shared" { path = "/opt/host/dir" }
		}`,
		Files: map[string]string{"/etc/hosts": nodeHosts, "/opt/host/file": "of the host\n", "/opt/host/dir/file": "of the host\n"},
	})
	r := rig{node: node, registry: images.Serve(t, node), base: images.Busybox(t)}
	r.base["/probe"] = images.File{Content: probe, Mode: 0o755}
	r.idle = r.registry.Push(t, "idle:1", images.Image{Layers: []images.Layer{r.base}, Config: images.Config{Cmd: []string{"sleep", "10000"}}})
	node.StartDocker(t, cluster.Docker{InfraImage: r.idle, Plugin: `
		allow_privileged = true
		allow_caps = ["audit_write", "chown", "dac_override", "fowner", "fsetid", "kill", "mknod", "net_bind_service",
			"setfcap", "setgid", "setpcap", "setuid", "sys_chroot", "net_admin", "sys_admin"]
		volumes { enabled = true }
		gc { image = false }
		disable_log_collection = true`})
	return r
}

// compare runs a scene under both drivers, and fails for each difference that is not accepted.
func (r rig) compare(t *testing.T, name string, s scene) {
	t.Helper()
	image := images.Image{Layers: append([]images.Layer{r.base, {"/probe.scene": {Content: s.script}}}, s.layers...), Config: s.config}
	if image.Config.Entrypoint == nil && image.Config.Cmd == nil {
		image.Config.Cmd = []string{"/probe"}
	}
	task := cluster.Task{
		Name: "main", User: s.user,
		Config: fmt.Sprintf("image = %q\n%s", r.registry.Push(t, name+":1", image), s.keys),
		HCL:    "logs { disabled = true }\n" + s.hcl, // Nomad's log processes cost more than the tasks
	}
	if s.session {
		task.HCL += "\nenv { STAY = 1 }"
	}
	var tasks, sessions [2][]string
	for i, driver := range []string{"docker", "podns"} {
		task.Driver = driver
		alloc := r.node.Run(t, cluster.Group{HCL: s.group, Tasks: []cluster.Task{task}}.Job())
		if tasks[i] = report(t, alloc, "task"); s.session {
			alloc.WaitRunning(t).Exec(t, "main", "/probe")
			sessions[i] = report(t, alloc, "session")
		}
		if s.alone {
			alloc.WaitDone(t)
		}
	}

	docker, podns := tasks[0], tasks[1]
	switch {
	case (podns == nil) != (s.starts == underNeither), s.starts != underPodns && (docker == nil) != (podns == nil):
		t.Fatalf("the task started under docker: %t; under podns: %t", docker != nil, podns != nil)
	case docker != nil:
		judge(t, name, docker, podns)
		judge(t, name, sessions[0], sessions[1])
	}
	for _, fact := range s.want {
		if !slices.Contains(podns, fact) {
			t.Errorf("under podns, the task does not report %q, but:\n%s", fact, strings.Join(podns, "\n"))
		}
	}
}

// report waits for what the probe writes, and returns it as lines of "topic: fact". It
// returns nil if the task has ended without.
func report(t *testing.T, alloc *cluster.Alloc, kind string) (facts []string) {
	t.Helper()
	var text []byte
	info := alloc.Wait(t, func(info *api.Allocation) (err error) {
		if text, err = os.ReadFile(alloc.Path("main/local/" + kind + ".report")); info.ClientTerminalStatus() {
			return nil
		}
		return err
	})
	var topic string
	for line := range strings.Lines(anonymise(info, string(text))) {
		if heading, ok := strings.CutPrefix(line, "== "); ok {
			topic = strings.TrimSpace(heading)
		} else {
			facts = append(facts, topic+": "+strings.Join(strings.Fields(line), " "))
		}
	}
	return facts
}

var (
	podAddress  = regexp.MustCompile(`\b172\.\d+\.\d+\.\d+\b`)
	containerID = regexp.MustCompile(`\b[0-9a-f]{12}\b|\b[0-9a-f]{64}\b`)
)

// anonymise replaces what no two allocations have in common.
func anonymise(alloc *api.Allocation, text string) string {
	short := alloc.ID[:8]
	text = strings.NewReplacer(alloc.ID, "ALLOC", "app-"+short, "ID", short, "ALLOC", alloc.JobID, "JOB").Replace(text)
	for _, port := range alloc.AllocatedResources.Shared.Ports {
		text = regexp.MustCompile(fmt.Sprintf(`\b%d\b`, port.Value)).ReplaceAllString(text, "PORT")
	}
	return containerID.ReplaceAllString(podAddress.ReplaceAllString(text, "ADDRESS"), "ID")
}
