//go:build e2e

package faults

import (
	"io"
	"net"
	"strings"
	"testing"

	"github.com/hashicorp/nomad/api"

	"podns/test/cluster"
	"podns/test/testenv"
)

// fickle is the built-in network with a CHECK that always fails, and leaves a mark.
const fickle = `#!/bin/sh
if [ "$CNI_COMMAND" = CHECK ]; then
	touch /run/checked-$CNI_CONTAINERID
	echo '{"code": 100, "msg": "this CHECK always fails"}'
	exit 1
fi
exec ` + cluster.CNIPath + `/podns
`

func fickleNode(t *testing.T, create bool) *node {
	t.Helper()
	t.Parallel()
	n := newNode(t, cluster.NodeConfig{Plugin: createNetwork(create), NoCNI: true, Files: map[string]string{
		// Whatever the network, Nomad runs CHECK only if this plugin says that it is new enough.
		cluster.CNIPath + "/bridge":               "#!/bin/sh\necho CNI bridge plugin v1.3.0\n",
		cluster.CNIPath + "/fickle":               fickle,
		cluster.CNIConfigDir + "/fickle.conflist": `{"cniVersion": "1.0.0", "name": "fickle", "plugins": [{"type": "fickle", "capabilities": {"portMappings": true}}]}`,
	}})
	if !n.NomadAtLeast(t, 1, 9, 5) {
		t.Skip("before 1.9.5, Nomad runs no CNI CHECK")
	}
	n.Sh(t, "cd "+cluster.CNIPath+"; chmod +x fickle bridge")
	return n
}

func (n *node) failCheck(t *testing.T, allocs ...*cluster.Alloc) {
	t.Helper()
	n.StopAgent()
	n.StartAgent(t)
	for _, alloc := range allocs {
		alloc.Wait(t, func(*api.Allocation) error { return n.Command("rm", "/run/checked-"+alloc.ID).Run() })
	}
}

func TestFailedCheckWithCreateNetworkDisturbsNothing(t *testing.T) {
	n := fickleNode(t, true)
	alloc := n.serve(t, webPod("cni/fickle"))
	// Here podns has no task running, but another driver has.
	group := webPod("cni/fickle")
	group.Tasks = []cluster.Task{
		{Name: "before", Script: "true", HCL: `lifecycle { hook = "prestart" }`},
		{Name: "web", Driver: "raw_exec", Script: "echo hello >index.html; exec busybox httpd -f"},
	}
	mixed := n.Run(t, group.Job())
	mixed.WaitHTTP(t, "http", "/")
	// And here none has started yet.
	group.Tasks[0] = gated("never", "true")
	early := n.Run(t, group.Job()).WaitRunning(t, "web")
	early.WaitHTTP(t, "http", "/")
	check := n.untouched(t, alloc, mixed, early)

	conn, err := net.Dial("tcp", alloc.Addr(t, "http"))
	testenv.Must(t, err)
	defer conn.Close()
	_, err = io.WriteString(conn, "GET / HTTP/1.0\r\n")
	testenv.Must(t, err)

	n.failCheck(t, alloc, mixed, early)
	check(t)
	_, err = io.WriteString(conn, "\r\n")
	testenv.Must(t, err)
	if answer, err := io.ReadAll(conn); !strings.HasSuffix(string(answer), "hello\n") {
		t.Errorf("the open connection gave %q, %v", answer, err)
	}

	// Nomad must still know the namespace: for a restart, and to release it.
	n.Cluster.Nomad(t, "alloc", "restart", "-task", "web", alloc.ID)
	alloc.WaitRestarted(t, "web", 1)
	alloc.WaitHTTP(t, "http", "/")
	n.stop(t, alloc, mixed, early)
}

func TestFailedCheckWithoutCreateNetworkMovesThePodWhole(t *testing.T) {
	n := fickleNode(t, false)
	alloc := n.serve(t, webPod("cni/fickle"))
	n.failCheck(t, alloc)
	wantBack(t, alloc, api.TaskTerminated, "network namespace was replaced")

	group := "net:[" + n.Sh(t, "stat -c %i /run/netns/"+alloc.ID) + "]"
	for pid, command := range n.podProcesses(t) {
		if strings.HasPrefix(command, "podns-shim") {
			continue
		}
		if got := n.Sh(t, "readlink /proc/"+words([]int{pid})+"/ns/net"); got != group {
			t.Errorf("%q is in %s, and the group in %s", command, got, group)
		}
	}
	n.stop(t, alloc)
}
