package cluster

import "testing"

// RebootWithoutAgent is [Node.Reboot] for a test that has something to do before it
// calls [Node.StartAgent].
func (n *Node) RebootWithoutAgent(tb testing.TB) {
	tb.Helper()
	n.powerOff()
	n.boot(tb)
}
