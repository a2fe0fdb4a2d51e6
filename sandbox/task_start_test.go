package sandbox_test

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"podns/internal/final"
	"podns/internal/testenv"
	"podns/sandbox"
	"podns/shim/api"
)

// bed is a manager with no Nomad above it, whose shims run the built binary.
type bed struct {
	*sandbox.Manager
	tb       testing.TB
	allocDir string
}

func newBed(tb testing.TB) *bed {
	testenv.Root(tb)
	run, err := os.MkdirTemp("/run", "bed")
	if err != nil {
		tb.Fatal(err)
	}
	m, err := sandbox.Open(sandbox.Options{
		Dirs: sandbox.Dirs{Data: tb.TempDir(), Run: run}, Executable: os.Getenv("PODNS_BINARY"), NetNSDir: "/run/netns",
		CatalogSocket: filepath.Join(run, "catalog.sock"), Log: hclog.NewNullLogger(),
		Event: func(string, sandbox.TaskRecord, string) {}, Release: func(string) error { return nil }, Count: func(sandbox.Occurrence) {},
	})
	if err != nil {
		tb.Fatal(err)
	}
	tb.Cleanup(m.Close)
	return &bed{Manager: m, tb: tb, allocDir: tb.TempDir()}
}

// reserve prepares to run sleep as nobody, in a pod that shares everything but the network.
func (b *bed) reserve(pod, name string, edit func(*sandbox.PodSpec, *sandbox.TaskSpec)) (*sandbox.Task, *sandbox.TaskSpec, error) {
	podSpec := sandbox.PodSpec{
		Identity: sandbox.Identity{ID: pod, AllocDir: b.allocDir, Namespace: "default"}, Hostname: pod,
		Settings: sandbox.Settings{Share: sandbox.Share{PID: true, IPC: true, UTS: true}, ShmSize: 1 << 20, DNS: true},
	}
	spec := &sandbox.TaskSpec{
		Root:         api.Root{Host: &api.HostRoot{Paths: []string{"/bin", "/lib", "/lib64", "/usr"}}},
		ReadonlyRoot: true,
		Args:         []string{"sleep", "1000"}, Env: []string{"PATH=/bin"}, User: api.User{Name: "65534:65534"},
		Security: sandbox.Security{Capabilities: sandbox.DefaultCapabilities(), NoNewPrivileges: true},
		Cgroup:   "/bed/" + pod + "." + name, Net: sandbox.OnHost,
	}
	edit(&podSpec, spec)
	task, err := b.Reserve(podSpec, name, pod+"/"+name)
	if err != nil {
		return nil, nil, err
	}
	b.tb.Cleanup(func() {
		if err := task.Destroy(); err != nil {
			b.tb.Error(err)
		}
	})
	return task, spec, nil
}

func (b *bed) start(pod, name string, edit func(*sandbox.PodSpec, *sandbox.TaskSpec)) (*sandbox.Task, sandbox.Started, error) {
	task, spec, err := b.reserve(pod, name, edit)
	if err != nil {
		return nil, sandbox.Started{}, err
	}
	started, err := task.Start(context.Background(), spec)
	return task, started, err
}

// sh returns all that a script prints in a task.
func (b *bed) sh(task *sandbox.Task, script string) string {
	b.tb.Helper()
	session, err := task.Exec(context.Background(), []string{"sh", "-c", "exec 2>&1; " + script}, false)
	if err != nil {
		b.tb.Fatal(err)
	}
	var out bytes.Buffer
	if _, err := session.Wait(&out, io.Discard); err != nil {
		b.tb.Fatal(err)
	}
	return strings.TrimSpace(out.String())
}

func TestDeviceOpensOnlyAsGranted(t *testing.T) {
	b := newBed(t)
	// Like /dev/kmsg, but open to all, so that only the cgroup can refuse.
	node := filepath.Join(t.TempDir(), "kmsg")
	if err := unix.Mknod(node, unix.S_IFCHR|0o666, int(unix.Mkdev(1, 11))); err != nil {
		t.Fatal(err)
	}
	if err := os.Chmod(node, 0o666); err != nil {
		t.Fatal(err)
	}
	for access, want := range map[string]string{"rw": "opened", "r": "Operation not permitted"} {
		task, _, err := b.start("pod", access, func(_ *sandbox.PodSpec, spec *sandbox.TaskSpec) {
			spec.Devices = []sandbox.Device{{HostPath: node, Path: "/dev/given", Access: access}}
		})
		if err != nil {
			t.Fatal(err)
		}
		if got := b.sh(task, "true >>/dev/given && echo opened"); !strings.HasSuffix(got, want) {
			t.Errorf("with access %q, opening for writing gave %q, want %q", access, got, want)
		}
	}
}

func TestCommandThatCannotRunIsExplainedAndFinal(t *testing.T) {
	b := newBed(t)
	dir := t.TempDir()
	for name, text := range map[string]string{"crlf": "#!/bin/sh\r\ntrue\r\n", "bare": "true\n"} {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o755); err != nil {
			t.Fatal(err)
		}
	}
	for command, want := range map[string]string{
		"no-such-program": "was not found at /bin/no-such-program",
		"sleep 10":        "put its arguments in args",
		"/usr":            "permission denied",
		dir + "/crlf":     "its interpreter does not",
		dir + "/bare":     "needs a #! line",
	} {
		_, _, err := b.start("pod", "task", func(_ *sandbox.PodSpec, spec *sandbox.TaskSpec) {
			spec.Args, spec.Root.Host.Paths = []string{command}, append(spec.Root.Host.Paths, dir)
		})
		if err == nil || !strings.Contains(err.Error(), want) || !final.Is(err) {
			t.Errorf("%s: got %v, want a final error with %q", command, err, want)
		}
	}
}

func TestInitPassesSignalsOnAndReportsTheCommandsEnd(t *testing.T) {
	b := newBed(t)
	task, _, err := b.start("pod", "task", func(_ *sandbox.PodSpec, spec *sandbox.TaskSpec) { spec.PID, spec.Init = sandbox.Private, true })
	if err != nil {
		t.Fatal(err)
	}
	if got := b.sh(task, "cat /proc/1/comm"); got != "podns-init" {
		t.Errorf("PID 1 is %q", got)
	}
	// As PID 1 itself, sleep would ignore this.
	if err := task.Stop(context.Background(), unix.SIGTERM, time.Minute); err != nil {
		t.Fatal(err)
	}
	if exit, _ := task.Exit(); exit.Code != 128+int(unix.SIGTERM) {
		t.Errorf("exit: %+v", exit)
	}
}

func TestSessionIsFilteredOnceAndBorrowsNothing(t *testing.T) {
	b := newBed(t)
	for _, trace := range []bool{false, true} {
		task, _, err := b.start(fmt.Sprint("trace-", trace), "task", func(pod *sandbox.PodSpec, spec *sandbox.TaskSpec) {
			pod.Settings.Trace, spec.NoNewPrivileges = trace, false
		})
		if err != nil {
			t.Fatal(err)
		}
		const fields = "grep -E '^(Cap|Seccomp)' "
		session, first := b.sh(task, fields+"/proc/self/status"), testenv.Run(t, "sh", "-c", fmt.Sprint(fields, "/proc/", task.Record().Pid, "/status"))
		if session != strings.TrimSpace(first) || !strings.Contains(session, "Seccomp_filters:\t1") || !strings.Contains(session, "CapBnd:\t00000000a80405fb") {
			t.Errorf("with trace %t, a session has\n%s\nand its task\n%s", trace, session, first)
		}
	}
}

// BenchmarkPod starts and removes a pod of two tasks on a group network, and reports
// the time of each.
func BenchmarkPod(b *testing.B) {
	bed := newBed(b)
	phases := map[string]time.Duration{}
	for i := 0; b.Loop(); i++ {
		pod := fmt.Sprint("pod", i)
		network, _, err := bed.CreateNetwork(pod, "", bed.allocDir)
		if err != nil {
			b.Fatal(err)
		}
		var (
			starts errgroup.Group
			tasks  [2]*sandbox.Task
			first  [2]sandbox.Started
		)
		began := time.Now()
		for j := range tasks {
			starts.Go(func() (err error) {
				tasks[j], first[j], err = bed.start(pod, fmt.Sprint(j), func(p *sandbox.PodSpec, spec *sandbox.TaskSpec) {
					p.GroupNetwork, p.Settings.Share.PID, spec.Net = network, false, sandbox.InPod
				})
				return err
			})
		}
		if err := starts.Wait(); err != nil {
			b.Fatal(err)
		}
		phases["start"] += time.Since(began)
		for _, phase := range append(first[0].Phases, first[1].Phases...) {
			phases[phase.Name] += phase.Took / 2
		}

		began = time.Now()
		for _, task := range tasks {
			starts.Go(task.Destroy)
		}
		if err := starts.Wait(); err != nil {
			b.Fatal(err)
		}
		if err := bed.DestroyNetwork(pod); err != nil {
			b.Fatal(err)
		}
		phases["stop"] += time.Since(began)
		time.Sleep(100 * time.Millisecond) // a pod seldom starts while the kernel is still warm from the last
	}
	b.ReportMetric(0, "ns/op")
	for name, took := range phases {
		b.ReportMetric(took.Seconds()*1000/float64(b.N), name+"-ms")
	}
}
