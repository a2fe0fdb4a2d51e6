//go:build e2e

package faults

import (
	"errors"
	"fmt"
	"strings"
	"syscall"
	"testing"

	"github.com/hashicorp/nomad/api"

	"podns/test/cluster"
	"podns/test/testenv"
)

// gated is a task that Nomad does not start until the variable of that name exists.
func gated(variable, script string) cluster.Task {
	return cluster.Task{Name: "main", Script: script, HCL: fmt.Sprintf(`template {
		data        = "{{ with nomadVar \"%s\" }}open{{ end }}"
		destination = "local/gate"
	}`, variable)}
}

// waitGated runs a group that ends in a [gated] task, and waits until it is held there.
func (n *node) waitGated(t *testing.T, tasks ...cluster.Task) *cluster.Alloc {
	t.Helper()
	alloc := n.Run(t, cluster.Group{Mode: "cni/podns", Tasks: tasks}.Job())
	alloc.WaitEvent(t, "main", api.TaskSetup)
	return alloc
}

func (n *node) hasPod(alloc *cluster.Alloc) bool {
	return exists(n.Path(cluster.DataDir + "/pods/" + alloc.ID))
}

func TestCollectorTakesEndedPodsAndSparesWaitingOnes(t *testing.T) {
	t.Parallel()
	c := cluster.New(t, cluster.Config{}) // "system gc" would take other tests' jobs
	n := takeStock(t, c.AddNode(t, cluster.NodeConfig{Plugin: createNetwork(true)}))
	// First of all, so that no task has yet told podns where allocations are.
	neverStarts := n.waitGated(t, gated("never", "true"))
	ended := n.serve(t, webPod("cni/podns"))
	waiting := n.waitGated(t,
		cluster.Task{Name: "before", Script: "echo from prestart >/dev/shm/note", HCL: `lifecycle { hook = "prestart" }`},
		gated("gate", "cat /dev/shm/note; exec sleep 2000"))
	empty := n.waitGated(t, gated("gate", "ip -brief link show eth0; exec sleep 2000"))

	n.killDriver(t) // Nomad now sends DestroyNetwork to the dead one
	waitManaged(t, ended)
	for _, alloc := range []*cluster.Alloc{neverStarts, ended} {
		alloc.Job.Stop(t)
		if !n.hasPod(alloc) {
			t.Fatal("the pod went at once, so the collector has nothing to show")
		}
	}
	testenv.Eventually(t, func() error {
		c.Nomad(t, "system", "gc")
		if n.hasPod(neverStarts) || n.hasPod(ended) {
			return errors.New("an ended pod is still there")
		}
		return nil
	})

	n.StopAgent()
	n.StartAgent(t)
	c.Nomad(t, "var", "put", "gate", "state=open")
	waiting.WaitLog(t, "main", "from prestart")
	empty.WaitLog(t, "main", "LOWER_UP")
	n.stop(t, waiting, empty)
}

func TestCollectorFindsPodsThatNeverStartedInAnotherAllocDir(t *testing.T) {
	t.Parallel()
	n := newNode(t, cluster.NodeConfig{Plugin: createNetwork(true), Agent: `client { alloc_dir = "/opt/nomad/elsewhere" }`})
	neverStarts := n.waitGated(t, gated("never", "true"))
	n.killDriver(t)
	neverStarts.Job.Stop(t)
	testenv.Eventually(t, func() error {
		n.collectAllocs()
		return n.Command("test", "!", "-e", "/opt/nomad/elsewhere/"+neverStarts.ID).Run()
	})
	if !n.hasPod(neverStarts) {
		t.Fatal("the pod went without proof")
	}

	// The first task to start tells where allocations are.
	first := n.Run(t, cluster.Group{Tasks: []cluster.Task{{Name: "main", Script: "true"}}}.Job())
	first.WaitDone(t)
	testenv.Eventually(t, func() error {
		n.collectAllocs()
		return n.Command("test", "!", "-e", "/opt/nomad/elsewhere/"+first.ID).Run()
	})
	n.WaitClean(t, n.baseline)
}

const secondAgentHCL = `
name       = "%[1]s-second"
datacenter = "%[1]s-second"
data_dir   = "/opt/nomad/second"
plugin_dir = %[2]q
ports { http = 5646 }
plugin "podns" {
  config { data_dir = %[3]q }
}
`

// secondAgent starts another agent on the node, and waits until its driver says so.
func (n *node) secondAgent(t *testing.T, dataDir, health string) *cluster.Process {
	t.Helper()
	n.WriteFile(t, "/etc/second.hcl", fmt.Sprintf(secondAgentHCL, n.Name, cluster.PluginDir, dataDir))
	agent := n.Start(t, "nomad", "agent", "-config", cluster.ConfigDir+"/agent.hcl", "-config", cluster.ConfigDir+"/client.hcl", "-config", "/etc/second.hcl")
	testenv.Eventually(t, func() error {
		nodes, _, err := n.Cluster.API.Nodes().List(nil)
		testenv.Must(t, err)
		for _, stub := range nodes {
			if driver := stub.Drivers["podns"]; stub.Name == n.Name+"-second" && driver != nil {
				if driver.Healthy == (health == "Healthy") && strings.Contains(driver.HealthDescription, health) {
					return nil
				}
				return fmt.Errorf("the second driver is %+v, want %q", driver, health)
			}
		}
		return errors.New("the second agent has not registered")
	})
	return agent
}

func TestSecondAgentLeavesTheFirstsPodsAlone(t *testing.T) {
	t.Parallel()
	n := newNode(t, cluster.NodeConfig{})
	alloc := n.serve(t, webPod("cni/podns"))
	check := n.untouched(t, alloc)

	n.secondAgent(t, cluster.DataDir, "is in use by another Nomad agent's podns: give each agent its own data_dir").Stop(syscall.SIGINT)
	check(t)
	n.secondAgent(t, "/opt/nomad/second-podns", "Healthy").Stop(syscall.SIGINT)
	check(t)
	n.stop(t, alloc)
}
