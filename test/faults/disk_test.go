//go:build e2e

package faults

import (
	"testing"

	"github.com/hashicorp/nomad/api"

	"podns/test/cluster"
)

func TestFullDiskFailsOnlyNewStarts(t *testing.T) {
	t.Parallel()
	for name, dir := range map[string]string{"data_dir": cluster.DataDir, "run": "/run/podns"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			machine := cluster.NewNode(t, cluster.NodeConfig{})
			machine.StopAgent()
			machine.Sh(t, "mount -t tmpfs -o size=100m tmpfs "+dir)
			machine.StartAgent(t)
			n := takeStock(t, machine)
			fill := "cat /dev/zero >>" + dir + "/filler 2>/dev/null || true"
			running := n.serve(t, webPod("host"))
			check := n.untouched(t, running)

			n.Sh(t, fill)
			n.killDriver(t)
			check(t)
			group := webPod("host")
			group.HCL = "network {\nport \"http\" { to = 80 }\n}" // one try
			refused := n.Run(t, group.Job())
			refused.WaitDone(t)
			n.wantFailure(t, refused, "no space left on device", "free some space")
			check(t)
			n.stop(t, running, refused)

			n.Sh(t, "rm "+dir+"/filler")
			n.stop(t, n.serve(t, webPod("host")))
		})
	}
}

// wantFailure looks at the task that failed first, since Nomad stops the others.
func (n *node) wantFailure(t *testing.T, alloc *cluster.Alloc, texts ...string) {
	t.Helper()
	for task, state := range alloc.Info(t).TaskStates {
		if state.Failed {
			alloc.WaitEvent(t, task, api.TaskDriverFailure, texts...)
			return
		}
	}
	t.Fatal("no task failed")
}

func records(alloc *cluster.Alloc) (onDisk, inRun, tasks string) {
	run := "/run/podns/pods/" + alloc.ID
	return cluster.DataDir + "/pods/" + alloc.ID + "/pod.json", run + "/pod.json", run + "/tasks/*.json"
}

func TestOneDamagedCopyOfTheRecordIsMended(t *testing.T) {
	t.Parallel()
	n := newNode(t, cluster.NodeConfig{})
	alloc := n.serve(t, webPod("host"))
	check := n.untouched(t, alloc)
	onDisk, inRun, _ := records(alloc)
	// Each round needs the copy that the last one damaged.
	for _, damage := range []string{"truncate -s 0 " + onDisk, "truncate -s 100 " + inRun, "rm " + onDisk} {
		n.Sh(t, damage)
		n.killDriver(t)
		check(t)
	}
	n.stop(t, alloc)
}

func TestPodWithDamagedRecordsStartsAfresh(t *testing.T) {
	withBothConfigs(t, func(t *testing.T, config cluster.NodeConfig) {
		n := newNode(t, config)
		allocs := []*cluster.Alloc{n.serve(t, webPod("cni/podns")), n.serve(t, webPod("host"))}
		stopped := n.serve(t, webPod("host"))

		n.StopAgent()
		for _, alloc := range append(allocs, stopped) {
			onDisk, inRun, _ := records(alloc)
			n.Sh(t, "truncate -s 0 "+onDisk+"; truncate -s 100 "+inRun)
		}
		n.Cluster.Nomad(t, "job", "stop", "-detach", stopped.Job.ID)
		n.StartAgent(t)
		for _, alloc := range allocs {
			wantBack(t, alloc, api.TaskDriverMessage, "the pod's record was damaged")
		}

		for _, alloc := range allocs {
			_, _, tasks := records(alloc)
			n.Sh(t, "truncate -s 20 "+tasks)
		}
		n.StopAgent()
		n.StartAgent(t)
		for _, alloc := range allocs {
			wantBack(t, alloc, api.TaskDriverMessage, "the task's record was damaged")
		}
		n.stop(t, append(allocs, stopped)...)
	})
}
