//go:build e2e

package soak

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"net"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"podns/test/cluster"
	"podns/test/testenv"
)

const driverCommand = cluster.PluginDir + "/podns"

// A fault kills something, if there is any. luck picks among several.
type fault struct {
	victim string
	kill   func(s *soak, luck int) bool
}

var (
	killDriver = fault{"driver", func(s *soak, _ int) bool { return s.kill(s.node.PID(s, driverCommand)) }}
	killAgent  = fault{"agent", func(s *soak, _ int) bool {
		s.node.KillAgent()
		s.startAgent()
		return true
	}}
	killShim  = fault{"shim", func(s *soak, luck int) bool { return s.killOne("podns-shim", luck) }}
	killPause = fault{"pause", func(s *soak, luck int) bool { return s.killOne("podns-pause", luck) }}
)

// startAgent returns once Nomad has the serving pod's network again, which it asks
// the driver for only once. The task's API socket opens after that.
func (s *soak) startAgent() {
	s.node.StartAgent(s)
	testenv.Eventually(s, func() error {
		conn, err := net.Dial("unix", s.serving.Path("web/secrets/api.sock"))
		if err == nil {
			conn.Close()
		}
		return err
	})
}

// A deck deals every fault once before any comes again, so a short run has them all.
type deck struct {
	random       *rand.Rand
	faults, left []fault
}

func (d *deck) draw() fault {
	if len(d.left) == 0 {
		d.left = slices.Clone(d.faults)
	}
	i := d.random.IntN(len(d.left))
	drawn := d.left[i]
	d.left = slices.Delete(d.left, i, i+1)
	return drawn
}

// strike lets a random moment pass first, so that kills fall on every step.
func (s *soak) strike(f fault) {
	time.Sleep(time.Duration(s.random.IntN(400)) * time.Millisecond)
	if f.kill(s, s.random.Int()) {
		s.kills[f.victim]++
	}
}

// kill is false for a process that has ended by itself.
func (s *soak) kill(pid int) bool {
	return s.node.Command("sh", "-c", "kill -KILL "+strconv.Itoa(pid)).Run() == nil
}

// killOne spares the serving pod's shim and that shim's children. It spares the flapping
// pod's too, since that would free a task that had got stuck.
func (s *soak) killOne(prefix string, luck int) bool {
	spared := s.node.PID(s, "podns-shim "+s.serving.ID)
	alsoSpared := s.node.PID(s, "podns-shim "+s.flapping.ID)
	processes := s.node.Processes(s)
	maps.DeleteFunc(processes, func(pid int, command string) bool {
		return !strings.HasPrefix(command, prefix) || pid == spared || pid == alsoSpared || s.isChild(pid, spared) || s.isChild(pid, alsoSpared)
	})
	pids := slices.Sorted(maps.Keys(processes))
	return len(pids) > 0 && s.kill(pids[luck%len(pids)])
}

func (s *soak) isChild(pid, parent int) bool {
	status, _ := os.ReadFile(s.node.Path(fmt.Sprintf("/proc/%d/status", pid)))
	return strings.Contains(string(status), fmt.Sprintf("\nPPid:\t%d\n", parent))
}
