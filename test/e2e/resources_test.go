//go:build e2e

package e2e

import (
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/hashicorp/nomad/api"

	"podns/test/cluster"
	"podns/test/testenv"
)

// A cgroup is that of one task, seen from its node.
type cgroup struct {
	node *cluster.Node
	dirs map[string]string // by controller; on cgroup v2 the only key is empty
}

func cgroupOf(t *testing.T, node *cluster.Node, pid int) cgroup {
	t.Helper()
	c := cgroup{node, map[string]string{}}
	for line := range strings.FieldsSeq(node.Sh(t, "cat /proc/"+strconv.Itoa(pid)+"/cgroup")) {
		fields := strings.SplitN(line, ":", 3)
		for controller := range strings.SplitSeq(fields[1], ",") {
			c.dirs[controller] = fields[2]
		}
	}
	return c
}

// read returns a number from the file of either cgroup version, after checking
// that the cgroup is in Nomad's tree.
func (c cgroup) read(t *testing.T, controller, v1, v2 string) int {
	t.Helper()
	file := v1
	if c.dirs[controller] == "" {
		controller, file = "", v2
	}
	if !strings.HasPrefix(c.dirs[controller], "/nomad") {
		t.Errorf("%s is in %s, outside Nomad's tree", file, c.dirs[controller])
	}
	text, err := os.ReadFile(c.node.Path(filepath.Join("/sys/fs/cgroup", controller, c.dirs[controller], file)))
	testenv.Must(t, err)
	number, err := strconv.Atoi(strings.TrimSpace(string(text)))
	testenv.Must(t, err)
	return number
}

// The node is not shared, since reserving a core takes it from every other task.
func TestResourcesAreEnforcedInNomadsCgroups(t *testing.T) {
	t.Parallel()
	node := cluster.NewNode(t, cluster.NodeConfig{})
	alloc := node.Run(t, pod(
		cluster.Task{Name: "small", Script: "exec sleep 1001", HCL: "resources {\ncpu = 100\nmemory = 48\n}"},
		cluster.Task{Name: "large", Script: "exec sleep 1002", HCL: "resources {\ncpu = 2000\nmemory = 64\nmemory_max = 128\n}"},
	).Job()).WaitRunning(t)
	small, large := cgroupOf(t, node, node.PID(t, "sleep 1001")), cgroupOf(t, node, node.PID(t, "sleep 1002"))

	if got := small.read(t, "memory", "memory.limit_in_bytes", "memory.max"); got != 48<<20 {
		t.Errorf("memory = 48 gives a limit of %d", got)
	}
	if got := large.read(t, "memory", "memory.limit_in_bytes", "memory.max"); got != 128<<20 {
		t.Errorf("memory_max = 128 gives a limit of %d", got)
	}
	if !keepsReservations(t, node) {
		t.Log("this kernel discards the soft limits of cgroup v1, so the reservation is not checked")
	} else if got := large.read(t, "memory", "memory.soft_limit_in_bytes", "memory.low"); got != 64<<20 {
		t.Errorf("memory = 64 with memory_max gives a reservation of %d", got)
	}
	// Cgroup v2 has another scale, which does not keep the ratio.
	if s, l := small.read(t, "cpu", "cpu.shares", "cpu.weight"), large.read(t, "cpu", "cpu.shares", "cpu.weight"); l < 5*s {
		t.Errorf("cpu = 100 and cpu = 2000 weigh %d and %d", s, l)
	}

	pinned := node.Run(t, pod(cluster.Task{Name: "pinned", Script: "exec sleep 1003", HCL: "resources { cores = 1 }"}).Job()).WaitRunning(t)
	core := pinned.Sh(t, "pinned", "echo $NOMAD_CPU_CORES")
	if got := allowedCores(t, node, "sleep 1003"); !slices.Equal(got, []string{core}) {
		t.Errorf("the task with core %s runs on %v", core, got)
	}
	alloc.Wait(t, func(*api.Allocation) error {
		if got := allowedCores(t, node, "sleep 1001"); slices.Contains(got, core) {
			return fmt.Errorf("core %s is reserved, yet another task runs on %v", core, got)
		}
		return nil
	})

	// Runtimes size their thread pools by these files.
	const ownView = `cd /sys/fs/cgroup
		grep -F .. /proc/self/cgroup || true
		cat cpuset/cpuset.cpus 2>/dev/null || cat cpuset.cpus.effective`
	if got := pinned.Sh(t, "pinned", ownView); got != core {
		t.Errorf("the task with core %s finds in its cgroup: %s", core, got)
	}
	if got, want := alloc.Sh(t, "small", ownView), alloc.Sh(t, "small", "grep Cpus_allowed_list /proc/self/status | cut -f 2"); got != want {
		t.Errorf("the task that runs on %s finds in its cgroup: %s", want, got)
	}
}

func keepsReservations(t *testing.T, node *cluster.Node) bool {
	t.Helper()
	return node.Sh(t, `
		cd /sys/fs/cgroup/memory 2>/dev/null || { echo 1048576; exit; } # cgroup v2
		mkdir trial
		echo 1048576 >trial/memory.soft_limit_in_bytes
		cat trial/memory.soft_limit_in_bytes
		rmdir trial`) == "1048576"
}

func allowedCores(t *testing.T, node *cluster.Node, command string) (cores []string) {
	t.Helper()
	list := node.Sh(t, fmt.Sprintf("grep Cpus_allowed_list /proc/%d/status | cut -f 2", node.PID(t, command)))
	for span := range strings.SplitSeq(list, ",") {
		var first, last int
		_, _ = fmt.Sscanf(span, "%d-%d", &first, &last) // a single core has no last
		for core := first; core <= max(first, last); core++ {
			cores = append(cores, strconv.Itoa(core))
		}
	}
	return cores
}

func TestBusyCoreCountsAsUnderExec(t *testing.T) {
	t.Parallel()
	node := cluster.NewNode(t, cluster.NodeConfig{Agent: "client {\nreserved { cpu = 500 }\n}"})
	node.StopAgent()
	node.Sh(t, "sed -i /cpu_total_compute/d "+cluster.ConfigDir+"/client.hcl") // beside which Nomad reserves nothing
	node.StartAgent(t)
	const busy = "while :; do sleep 0.01; done"
	alloc := node.Run(t, cluster.Group{Tasks: []cluster.Task{
		{Name: "podns", Script: busy},
		{Name: "exec", Driver: "raw_exec", Script: busy}, // which has exec's executor, and needs no chroot
	}}.Job()).WaitRunning(t)

	mhz := map[string]float64{}
	testenv.Eventually(t, func() error {
		usage, err := node.Cluster.API.Allocations().Stats(alloc.Info(t), nil)
		if err != nil {
			return err
		}
		for name, task := range usage.Tasks {
			if cpu := task.ResourceUsage.CpuStats; cpu.Percent > 0 {
				mhz[name] = cpu.TotalTicks / cpu.Percent * 100
			}
		}
		if len(mhz) < 2 {
			return fmt.Errorf("only %v have used the CPU", mhz)
		}
		return nil
	})
	if math.Abs(mhz["podns"]-mhz["exec"]) > 1 {
		t.Errorf("a busy core counts, in MHz: %v", mhz)
	}
}
