package cluster

import (
	"testing"

	"github.com/hashicorp/nomad/api"

	"podns/test/testenv"
)

// ThisMachine returns, as a node, the virtual machine that the test runs on. Its agent is
// both server and client, logs to agent.log in logDir, and is the test's to start and stop.
// Jobs and files can be reached through the node, but no command can be run.
func ThisMachine(tb testing.TB, name, logDir string) *Node {
	tb.Helper()
	c := &Cluster{addr: "127.0.0.1"}
	n := &Node{Cluster: c, Name: name, Addr: c.addr, host: host{name: name, dir: logDir}, pid: 1}
	c.nodes = []*Node{n}
	var err error
	c.API, err = api.NewClient(&api.Config{Address: c.URL()})
	testenv.Must(tb, err)
	return n
}

// Job returns a job of the default namespace that outlives the test.
func (c *Cluster) Job(id string) *Job {
	return &Job{ID: id, Namespace: api.DefaultNamespace, cluster: c}
}
