package driver

import (
	"time"

	"github.com/hashicorp/go-hclog"

	"podns/cluster"
	"podns/cluster/agent"
	"podns/driver/config"
	"podns/shim/api"
)

// When the node shuts down, shims stop their tasks with the agent already gone. Nomad
// names a task's kill_signal and kill_timeout only in StopTask, so the driver reads them
// from the allocation beforehand.

// maxKillTimeout returns the agent's bound on how long a job may hold the node.
func maxKillTimeout(agentPid int, log hclog.Logger) time.Duration {
	nomad, err := agent.Of(agentPid)
	if err != nil {
		log.Debug("taking max_kill_timeout to be the default", "error", err)
		return agent.DefaultMaxKillTimeout
	}
	return nomad.MaxKillTimeout
}

// defaultStop serves until the allocation is read. It gives what a job could have on most nodes.
func defaultStop(signal int, maxStop time.Duration) api.Stop {
	return api.Stop{Signal: signal, Timeout: min(agent.DefaultMaxKillTimeout, maxStop)}
}

// jobsStop is how Nomad would stop a task whose own stop signal is signal.
func jobsStop(job cluster.Task, signal int, maxStop time.Duration) api.Stop {
	stop := api.Stop{Signal: signal, Timeout: min(job.KillTimeout, maxStop)}
	if asked, err := config.Signal(job.KillSignal); err == nil {
		stop.Signal = int(asked)
	}
	switch {
	case job.Leader:
		stop.Turn = api.LeaderTurn
	case job.Lifecycle.Sidecar:
		stop.Turn = api.SidecarTurn
	}
	return stop
}

// learnStop tells a task's shim how its job wants it stopped. It tries until the task ends.
func (n *node) learnStop(t *task) {
	for pause := 100 * time.Millisecond; ; pause = min(2*pause, time.Minute) {
		job, err := n.nomad.Task(t.state.AllocID, t.state.Name)
		stop := jobsStop(job, int(t.state.StopSignal), n.pods.MaxStop)
		if err == nil {
			err = t.SetStop(stop)
		}
		if err == nil {
			n.stopsUnknown.Store(false)
			n.log.Debug("read how to stop the task", "task", t.Record().ID, "signal", stop.Signal, "timeout", stop.Timeout.String())
			return
		}
		select {
		case <-t.Ended():
			return
		case <-time.After(pause):
		}
		if pause > time.Second && !n.stopsUnknown.Swap(true) { // a server may lag for a moment
			n.log.Warn("at a shutdown, tasks would not get their kill_signal and kill_timeout", "error", err)
		}
	}
}
