//go:build e2e

package soak

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"strconv"
	"strings"
	"testing"

	"github.com/hashicorp/nomad/api"

	"podns/test/cluster"
	"podns/test/testenv"
)

func TestMain(m *testing.M) { os.Exit(cluster.Main(m)) }

const defaultPods = 32

// With create_network, whatever a pod leaves is podns's to answer for.
const plugin = `
create_network = true
logs { builtin = true }
metrics { address = "0.0.0.0:` + metricsPort + `" }`

type soak struct {
	*testing.T
	node     *cluster.Node
	random   *rand.Rand
	serving  *cluster.Alloc
	baseline cluster.Inventory
	count    int // of each job's pods, which start and stop together

	lives   int // pods that answered and were stopped
	refused int // allocations that Nomad failed on its own
	kills   map[string]int

	flapping  *flapping       // while waves run
	stillborn map[string]bool // by allocation id
}

func TestSoak(t *testing.T) {
	pods, seed := setting(t, "SOAK_PODS", defaultPods), setting(t, "SOAK_SEED", 1)
	t.Logf("SOAK_PODS=%d SOAK_SEED=%d", pods, seed)
	s := &soak{
		T: t, node: cluster.NewNode(t, cluster.NodeConfig{Plugin: plugin}),
		random: rand.New(rand.NewPCG(uint64(seed), 0)), kills: map[string]int{}, stillborn: map[string]bool{}, count: min(max(pods/50, 3), 10),
	}
	s.startConsul()
	s.serving = s.node.Run(t, webPod("cni/podns", "all", 1)).WaitRunning(t)
	s.serving.WaitHTTP(t, "http", "/")
	// A stopping agent saves its state. Killed before that, it may fail a young allocation.
	s.node.StopAgent()
	s.startAgent()
	s.baseline = s.node.Inventory(t)
	stopAsking := keepAsking(t, "http://"+s.serving.Addr(t, "http"))

	// Growth shows only in a driver that lives long, so the second half spares it.
	s.liveUntil(pods/2, []fault{killDriver, killAgent, killShim, killPause})
	s.node.StopAgent()
	s.startAgent()
	driver, gentle := s.node.PID(t, driverCommand), []fault{killShim, killPause}
	s.liveUntil(max(pods*6/10, s.lives+1), gentle)
	before, from := s.usage(), s.lives
	s.liveUntil(max(pods, s.lives+1), gentle)
	s.wantFlat(before, s.lives-from)
	if s.node.PID(t, driverCommand) != driver {
		t.Error("the driver died of its own")
	}

	t.Logf("%d lives, %d allocations refused by Nomad, kills %v, %d requests", s.lives, s.refused, s.kills, stopAsking())
	if state := s.serving.Info(t).TaskStates["web"]; state.State != "running" || state.Restarts > 0 {
		t.Errorf("the serving task is %s after %d restarts", state.State, state.Restarts)
	}
}

func setting(t *testing.T, name string, fallback int) int {
	t.Helper()
	text := os.Getenv(name)
	if text == "" {
		return fallback
	}
	value, err := strconv.Atoi(text)
	if err != nil || value < 1 {
		t.Fatalf("%s is %q: want a positive number", name, text)
	}
	return value
}

// webPod is a job of count pods. In mode "host", each makes its own network.
func webPod(mode, share string, count int) string {
	group := cluster.Group{
		Meta: map[string]string{"podns_share": share},
		HCL: fmt.Sprintf(`count = %d
			network {
				mode = %q
				port "http" { to = 80 }
			}
			restart {
				attempts = 20
				interval = "1h"
			}`, count, mode),
		Tasks: []cluster.Task{
			{Name: "web", Script: "echo $NOMAD_ALLOC_ID >/local/index.html; exec busybox httpd -f -h /local"},
			{Name: "side", Script: "exec sleep 100000"},
		},
	}
	if mode == "host" {
		group.Tasks[0].Config = "network_mode = \"pod\"\nports = [\"http\"]"
	}
	return group.Job()
}

// liveUntil runs waves until there have been that many lives, and wants nothing left.
func (s *soak) liveUntil(lives int, faults []fault) {
	deck := deck{random: s.random, faults: faults}
	s.flapping = s.startFlapping()
	for barren := 0; s.lives < lives; {
		before := s.lives
		s.wave(&deck)
		s.flapping.wantRestart()
		if barren++; s.lives > before {
			barren = 0
		} else if barren == 10 {
			s.Fatal("Nomad refuses every allocation")
		}
	}
	s.flapping.stop()
	testenv.Eventually(s, func() error {
		s.stopStrays()
		s.collect()
		if left := s.node.Inventory(s).Without(s.baseline); len(left) > 0 {
			return fmt.Errorf("left after %d lives: %q", s.lives, left)
		}
		return nil
	})
}

// wave has a fault strike while its pods start, another while they run, and a third
// while they stop.
func (s *soak) wave(faults *deck) {
	var jobs []*cluster.Job
	for _, mode := range []string{"cni/podns", "host"} {
		share := []string{"all", "all", "ipc,uts", "none"}[s.random.IntN(4)]
		jobs = append(jobs, s.node.Cluster.Submit(s, s.node.Parse(s, webPod(mode, share, s.count))))
	}
	var allocs []*cluster.Alloc
	for _, job := range jobs {
		allocs = append(allocs, job.Allocs(s, s.count)...)
	}
	s.strike(faults.draw())
	s.countAnswering(allocs)
	s.strike(faults.draw())
	answering := s.countAnswering(allocs)

	for _, job := range jobs {
		s.deregister(job.ID)
	}
	s.strike(faults.draw())
	for _, alloc := range allocs {
		s.waitOver(alloc)
	}
	s.collect()
	s.lives, s.refused = s.lives+answering, s.refused+len(allocs)-answering
}

// collect has the agent remove ended allocations. The API's client takes the empty
// answer for an error, so it is the inventory that tells.
func (s *soak) collect() { _ = s.node.Cluster.API.Nodes().GC(s.node.ID, nil) }

// stopStrays stops jobs again, since under these kills Nomad now and then leaves an
// allocation of a stopped job running without ever asking its tasks to end.
func (s *soak) stopStrays() {
	stubs, _, err := s.node.Cluster.API.Allocations().List(nil)
	if err != nil {
		s.Fatal(err)
	}
	jobs := map[string]bool{}
	for _, stub := range stubs {
		if stub.ID != s.serving.ID && stub.ID != s.flapping.ID && stub.DesiredStatus == api.AllocDesiredStatusRun && stub.ClientStatus == api.AllocClientStatusRunning {
			jobs[stub.JobID] = true
		}
	}
	for id := range jobs {
		s.deregister(id)
	}
}

func (s *soak) deregister(jobID string) {
	if _, _, err := s.node.Cluster.API.Jobs().Deregister(jobID, false, nil); err != nil {
		s.Fatal(err)
	}
}

// waitOver restarts an agent that has got stuck. If the driver dies while Nomad stops
// an allocation whose setup failed, it keeps calling the dead one for minutes.
func (s *soak) waitOver(alloc *cluster.Alloc) {
	restarted := false
	alloc.Wait(s, func(info *api.Allocation) error {
		if s.neverRan(info) || ended(info) {
			return nil
		}
		if info.DesiredStatus == api.AllocDesiredStatusRun {
			s.stopStrays()
		}
		if !restarted && setupFailed(info) && strings.Contains(s.node.AgentLog(s), "failed to kill task: alloc_id="+alloc.ID) {
			restarted = true
			s.node.KillAgent() // it would wait for those calls
			s.startAgent()
		}
		return fmt.Errorf("allocation %s is %s, and meant to %s", alloc.ID, info.ClientStatus, info.DesiredStatus)
	})
}

// countAnswering waits until each pod answers, unless Nomad has refused it.
func (s *soak) countAnswering(allocs []*cluster.Alloc) (count int) {
	for _, alloc := range allocs {
		url := "http://" + alloc.Addr(s, "http")
		alloc.Wait(s, func(info *api.Allocation) error {
			if s.neverRan(info) || setupFailed(info) {
				return nil
			}
			for _, state := range info.TaskStates {
				if state.State != "running" {
					return errors.New("a task is not running")
				}
			}
			body, err := cluster.Get(url)
			if err != nil {
				return err
			}
			if body != alloc.ID+"\n" {
				s.Fatalf("the port of %s reaches %s", alloc.ID, body)
			}
			count++
			return nil
		})
	}
	return count
}

func ended(info *api.Allocation) bool {
	for _, state := range info.TaskStates {
		if state.State != "dead" {
			return false
		}
	}
	return info.ClientTerminalStatus()
}

// neverRan is an allocation that came while Nomad still held a dead driver. Nomad fails it
// without an event, and an agent that finds it in its saved state calls it complete.
func (s *soak) neverRan(info *api.Allocation) bool {
	web := info.TaskStates["web"]
	if info.ClientStatus == api.AllocClientStatusFailed && web != nil && len(web.Events) == 0 {
		s.stillborn[info.ID] = true
	}
	return s.stillborn[info.ID] && info.ClientTerminalStatus() && web.StartedAt.IsZero()
}

// setupFailed is an allocation whose network Nomad could not set up, or had not saved
// when it was killed. It tries only once.
func setupFailed(info *api.Allocation) bool {
	for _, state := range info.TaskStates {
		for _, event := range state.Events {
			if event.Type == api.TaskSetupFailure && (strings.Contains(event.DisplayMessage, "plugin is shut down") ||
				strings.Contains(event.DisplayMessage, "code = Unavailable") || strings.Contains(event.DisplayMessage, "not found in state")) {
				return true
			}
		}
	}
	return false
}
