//go:build e2e

package host

import (
	"os"
	"strings"
	"testing"

	"github.com/hashicorp/nomad/api"

	"podns/test/cluster"
	"podns/test/testenv"
)

const databaseJob = "database"

// At its own signal, and no other, the database takes a while to finish. It then needs
// the network and its volume.
const databaseScript = `
finish() {
	sleep 2
	echo "checkpoint beside $(busybox wget -qO- ` + neighbour + `)" >>/data/checkpoints
	echo "last words"
	exit 0
}
trap finish USR1
trap 'echo SIGTERM >>/data/checkpoints; exit 1' TERM
echo hello >/local/index.html
busybox httpd -p 8080 -h /local
while :; do sleep 1000 & wait; done`

// startDatabase runs a pod that is to be there at the reboot.
func startDatabase(t *testing.T, node *cluster.Node) *cluster.Alloc {
	t.Helper()
	job := node.Parse(t, cluster.Group{
		Meta: map[string]string{"podns_share": "all"},
		HCL: `network {
			mode = "cni/podns"
			port "http" { to = 8080 }
		}
		volume "data" {
			type   = "host"
			source = "data"
		}`,
		Tasks: []cluster.Task{
			{Name: "db", Script: databaseScript, HCL: `
				kill_signal  = "SIGUSR1"
				kill_timeout = "30s"
				volume_mount {
					volume      = "data"
					destination = "/data"
				}`},
			// As PID 1 without handlers, it hears no signal but SIGKILL.
			{Name: "deaf", Script: "exec sleep 1001", Config: `pid_mode = "private"`, HCL: `
				kill_timeout = "1s"
				logs { disabled = true }`},
		},
	}.Job())
	job.ID = new(databaseJob)
	_, _, err := node.Cluster.API.Jobs().Register(job, nil)
	testenv.Must(t, err)
	pod := node.Cluster.Job(databaseJob).Allocs(t, 1)[0].WaitRunning(t)
	pod.WaitHTTP(t, "http", "/")
	return pod
}

func testScope(t *testing.T, pod *cluster.Alloc) {
	scope := sh(t, "ps -o unit= -C podns-shim")
	if !strings.HasPrefix(scope, "podns-"+pod.ID) {
		t.Fatalf("the shim is in %q", scope)
	}
	if got := sh(t, "ps -o unit= -C podns-pause"); got != scope {
		t.Errorf("the pause is in %q, and the shim in %q", got, scope)
	}
	testenv.WantContains(t, sh(t, "systemctl show -p ActiveState -p Slice "+scope), "ActiveState=active", "Slice=podns_shims.slice")
}

func testRestartsDisturbNothing(t *testing.T, pod *cluster.Alloc) {
	const processes = "ps -o pid=,comm=,cgroup= -C podns-shim,podns-pause; pgrep -f '^sleep 100[01]'"
	before := sh(t, processes)
	sh(t, "systemctl daemon-reexec; systemctl restart dbus nomad")
	waitReady(t, pod.Node)
	waitSh(t, "podns doctor")
	if after := sh(t, processes); after != before {
		t.Errorf("the pod's processes were:\n%s\nand are:\n%s", before, after)
	}
	pod.WaitHTTP(t, "http", "/")
}

func testShutdownWasOrderly(t *testing.T, pod *cluster.Alloc) {
	wantCheckpoints(t, 1)
	testenv.WantContains(t, pod.Stdout("db"), "last words")

	// The scope ended of itself, so the deaf task did not hold it until systemd's timeout.
	journal := sh(t, "journalctl --boot -1 --output cat _PID=1")
	_, shutdown, _ := strings.Cut(journal, "Stopped target multi-user.target")
	rest := shutdown
	for _, step := range []string{"Stopped nomad.service", "Stopping podns-" + pod.ID, ".scope: Deactivated successfully", "Stopped podns-" + pod.ID} {
		var found bool
		if _, rest, found = strings.Cut(rest, step); !found {
			t.Fatalf("%q is missing or early in:\n%s", step, shutdown)
		}
	}
	testenv.WantContains(t, rest, "Stopping lan.service", "Unmounting srv-volume.mount")
}

func wantCheckpoints(t *testing.T, count int) {
	t.Helper()
	got, err := os.ReadFile("/srv/volume/checkpoints")
	testenv.Must(t, err)
	if want := strings.Repeat("checkpoint beside the neighbour\n", count); string(got) != want {
		t.Errorf("the volume has %q, want %q", got, want)
	}
}

func testPodCameBack(t *testing.T, pod *cluster.Alloc) {
	pod.WaitHTTP(t, "http", "/")
	pod.WaitEvent(t, "db", api.TaskDriverMessage, "the node has rebooted")
	waitSh(t, "pgrep -f '^sleep 1001'")
}

// With the agent's whole cgroup killed, logmon is gone too.
func testStoppingTheSliceStopsThePods(t *testing.T) {
	sh(t, "systemctl stop podns_shims.slice")
	wantCheckpoints(t, 2)
	if got := sh(t, "cat /opt/nomad/data/alloc/*/alloc/logs/db.stdout.* | grep -c 'last words'"); got != "2" {
		t.Errorf("the log has the last words of %s stops, want 2", got)
	}
	waitSh(t, "! pgrep -f '^(podns-shim|podns-pause|sleep 100)'")
}
