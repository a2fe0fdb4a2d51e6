package sandbox

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"time"

	"podns/cni"
	"podns/internal/failpoint"
	"podns/internal/final"
	"podns/internal/state"
	"podns/shim/api"
)

// Reserve records a task, and its pod if it is the first, and ends any earlier
// instance of it. From then on, the caller may acquire things under [Task.Holder].
// The task must be destroyed, whether or not it is started.
func (m *Manager) Reserve(spec PodSpec, name, id string) (_ *Task, err error) {
	p, err := m.lock(spec.ID)
	if err != nil {
		return nil, err
	}
	defer p.unlock()
	defer func() {
		if err != nil {
			m.collector.collectLocked(p, firstRetry)
		}
	}()

	t := newTask(p, key(name))
	t.id, t.claimed, t.record = id, true, TaskRecord{Version: recordVersion, ID: id, Name: name, State: TaskStarting}
	if earlier := p.tasks[t.key]; earlier != nil {
		if earlier.checkRunning() == nil {
			p.lose(earlier, "podns or Nomad was interrupted while starting the task, so the instance that had started was ended")
		}
		if err := p.removeTask(earlier, "the task was started again"); err != nil {
			return nil, err
		}
	}
	if err := p.settle(spec, name); err != nil {
		return nil, err
	}
	if err := os.MkdirAll(p.scratch(t.key), 0o700); err != nil {
		return nil, fmt.Errorf("record task: %w", err)
	}
	p.tasks[t.key] = t
	failpoint.Hit("task.reserved")
	if reason, ok := p.lost[t.key]; ok {
		delete(p.lost, t.key)
		t.event("Starting afresh: " + reason)
	}
	return t, nil
}

// Started tells of a successful start.
type Started struct {
	Addrs  []netip.Addr // of eth0, if the task is on the pod's network
	Phases []Phase
}

// Phase is a part of a start, and how long it took.
type Phase struct {
	Name string
	Took time.Duration
}

// stopwatch divides time into phases.
type stopwatch struct {
	last   time.Time
	phases []Phase
}

func (s *stopwatch) lap(name string) {
	now := time.Now()
	s.phases, s.last = append(s.phases, Phase{name, now.Sub(s.last)}), now
}

// Start runs a reserved task, first giving its pod whatever it is the first to need.
func (t *Task) Start(ctx context.Context, spec *TaskSpec) (Started, error) {
	p, watch := t.pod, &stopwatch{last: time.Now()}
	request, interfaces, err := t.prepare(ctx, spec, watch)
	if err != nil {
		return Started{}, err
	}
	pid, err := p.shim.Start(ctx, t.key, request)
	if err != nil {
		return Started{}, err
	}
	failpoint.Hit("task.running")
	watch.lap("container")

	p.mu.Lock()
	defer p.unlock()
	if p.tasks[t.key] != t {
		return Started{}, errRemoved
	}
	t.record.State, t.record.Pid, t.record.Started = TaskStarted, pid, time.Now()
	if err := state.WriteJSONForBoot(p.taskRecord(t.key), t.record); err != nil {
		return Started{}, err
	}
	t.watch()
	failpoint.Hit("task.started")
	return Started{Addrs: primaryAddrs(interfaces), Phases: watch.phases}, nil
}

var errRemoved = errors.New("the pod was removed while the task was starting")

func (t *Task) prepare(ctx context.Context, spec *TaskSpec, watch *stopwatch) (*api.Task, []cni.Interface, error) {
	p := t.pod
	p.mu.Lock()
	defer p.unlock()
	if p.tasks[t.key] != t {
		return nil, nil, errRemoved
	}
	if err := errors.Join(p.record.Settings.Admit(spec), t.recordSpec(spec)); err != nil {
		return nil, nil, err
	}
	// The shim boots while the rest is done.
	if err := p.ensureShim(); err != nil {
		return nil, nil, err
	}
	watch.lap("shim")
	interfaces, err := t.connect(ctx, spec)
	if err != nil {
		return nil, nil, err
	}
	watch.lap("network")
	request, err := p.describe(t.key, spec, interfaces)
	watch.lap("namespaces")
	return request, interfaces, err
}

func (t *Task) recordSpec(spec *TaskSpec) error {
	p := t.pod
	if p.record.GroupNetwork == "" && spec.Net == InPod {
		if err := p.checkPorts(t, spec.Ports); err != nil {
			return err
		}
		t.record.Ports = spec.Ports
	}
	t.record.Cgroup, t.record.Image, t.record.Labels = spec.Cgroup, spec.Image, spec.Labels
	defer failpoint.Hit("task.recorded")
	return state.WriteJSONForBoot(p.taskRecord(t.key), t.record)
}

// connect returns the interfaces that the task will have.
func (t *Task) connect(ctx context.Context, spec *TaskSpec) ([]cni.Interface, error) {
	p := t.pod
	// A group's network is completed even for a task that leaves it: the pause and
	// the upstreams live there, and other drivers' tasks may be in it.
	if spec.Net != InPod && p.record.GroupNetwork == "" {
		return nil, nil
	}
	if err := p.wire(ctx); err != nil || spec.Net != InPod {
		return nil, err
	}
	if len(t.record.Ports) > 0 {
		if err := p.publish(nil); err != nil {
			return nil, err
		}
	}
	interfaces, err := cni.Interfaces(p.net())
	if err == nil && len(p.record.Settings.Networks) > 0 {
		t.event(describeInterfaces(interfaces))
	}
	return interfaces, err
}

// describe turns a task's spec into the shim's terms.
func (p *pod) describe(key string, spec *TaskSpec, interfaces []cni.Interface) (*api.Task, error) {
	settings := p.record.Settings
	pl, err := p.place(spec)
	if err != nil {
		return nil, err
	}
	task := &api.Task{
		Container: api.Container{
			OCI: ociSpec(spec, settings, pl), Root: spec.Root, User: spec.User, Cpuset: spec.Cpuset, Search: spec.Search,
			Wall: settings.walls(spec),
			Init: spec.Init && !settings.SharesPIDs(spec), // where the pause is the init
		},
		SharePID: settings.SharesPIDs(spec), Terminal: spec.Terminal, OpenStdin: spec.OpenStdin,
		Stdout: spec.Stdout, Stderr: spec.Stderr,
		Discovery: p.discoveryConfig(),
	}
	c := &task.Container
	c.OCI.Process.Env = api.WithDefault(slices.Concat(spec.Env, addressEnv(interfaces)), "HOSTNAME", pl.hostname)
	if image := c.Root.Image; image != nil {
		image.Scratch = p.scratch(key)
	}
	if !spec.NoSeccomp {
		if c.Filter, err = p.m.filters.Compile(spec.SeccompProfile, spec.Capabilities); err != nil {
			return nil, final.Mark(err)
		}
	}
	if err := addDevices(c.OCI, spec, p.m.CDIDirs); err != nil {
		return nil, err
	}
	// A device's hooks are programs of the host, so they need its mounts.
	if c.OCI.Hooks == nil {
		if c.Root.Template, err = template(p.m.staging()); err != nil {
			return nil, err
		}
	}
	return task, p.addEtc(task, spec, pl.hostname, primaryAddrs(interfaces))
}

func (p *pod) discoveryConfig() api.Discovery {
	r := p.record
	config := api.Discovery{
		Namespace: r.Namespace, Lookups: r.Lookups, Domain: p.m.Domain, CatalogSocket: p.m.CatalogSocket,
		Catalog: r.Settings.Catalog, AllocDir: filepath.Join(r.AllocDir, "alloc"),
	}
	if p.wired() {
		config.NetNS, config.DNS, config.Upstreams = p.net(), r.Settings.DNS, r.Settings.Upstreams
	}
	return config
}
