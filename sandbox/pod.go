package sandbox

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"sync"
	"time"

	"podns/internal/failpoint"
	"podns/netns"
	"podns/sandbox/shimctl"
)

// pod is a manager's entry for an allocation.
//
//	              CreateNetwork            Reserve
//	no record ──────────────────▶ network ─────────▶ settled ◀─┐ tasks come
//	    │  ▲                         │                ▲  │  └──┘ and go
//	    │  └──────── removing ◀──────┴────────────────│──┘ proof that it is over
//	    └─────────────────────────────────────────────┘
//	                       Reserve
//
// Removing is not stored: it begins by deleting the run directory's record, which
// is itself proof that the pod is over.
type pod struct {
	m *Manager
	podDirs
	id   string
	shim shimctl.Client

	// mu serialises all changes to the pod. It is not held while a task's image is
	// pulled or its container starts, so the tasks of a pod start side by side.
	mu      sync.Mutex
	loaded  bool
	dropped bool // from the manager's map; whoever waited must look again
	record  *Record
	tasks   map[string]*Task // by key
	// networkKept means that DestroyNetwork came under running tasks and was ignored.
	networkKept bool
	// lost says, by task key, why a task was removed that its owner may start again.
	lost map[string]string
}

func newPod(m *Manager, id string) *pod {
	dirs := m.pod(id)
	return &pod{m: m, podDirs: dirs, id: id, shim: shimctl.Client{Dir: dirs.run}, tasks: map[string]*Task{}, lost: map[string]string{}}
}

func (p *pod) unlock() {
	if p.record == nil && len(p.lost) == 0 && !p.dropped {
		p.dropped = true
		p.m.mu.Lock()
		delete(p.m.pods, p.id)
		p.m.mu.Unlock()
	}
	p.mu.Unlock()
}

// lose notes why a task goes without its owner hearing of it. The first reason stands.
func (p *pod) lose(t *Task, reason string) {
	if _, known := p.lost[t.key]; known {
		return
	}
	p.lost[t.key] = reason
	time.AfterFunc(lossMemory, func() {
		p.mu.Lock()
		defer p.unlock()
		delete(p.lost, t.key)
	})
}

// lossMemory bounds the wait for a lost task's next start, which may never come.
const lossMemory = time.Hour

// load picks up what an earlier process left.
func (p *pod) load() error {
	if p.loaded || missing(p.data) {
		p.loaded = true
		return nil
	}
	record, err := p.readRecord()
	if undecided(err) {
		return err
	} else if err != nil {
		p.m.Log.Warn("removing pod", "pod", p.id, "reason", err)
		record = &Record{Identity: Identity{ID: p.id}}
	}
	keys, err := p.taskKeys()
	if err != nil {
		return err
	}
	tasks, damage := map[string]*Task{}, map[string]error{}
	for _, key := range keys {
		t := newTask(p, key)
		if t.record, damage[key] = p.readTaskRecord(key); undecided(damage[key]) {
			return damage[key]
		}
		t.id, tasks[key] = t.record.ID, t
	}
	p.loaded, p.record, p.tasks = true, record, tasks
	p.m.collector.watch(record)
	if p.stale() == "" {
		if err := p.mendRecord(record); err != nil {
			p.m.Log.Warn("mend the pod's record", "pod", p.id, "error", err)
		}
	}
	p.resumeTasks(damage)
	return nil
}

// resumeTasks watches the tasks that were started and removes the others. damage
// says, by key, why a task's record could not be read.
func (p *pod) resumeTasks(damage map[string]error) {
	interrupted := false
	for key, t := range p.tasks {
		switch {
		case p.stale() != "":
			p.lose(t, p.stale())
		case damage[key] != nil && !errors.Is(damage[key], fs.ErrNotExist):
			p.lose(t, "the task's record was damaged")
		case t.record.State != TaskStarted:
			p.lose(t, "podns was interrupted while starting or removing the task")
		default:
			t.watch()
			continue
		}
		t.unwanted, interrupted = true, true
	}
	if err := p.removeUnwanted(); err != nil {
		p.m.Log.Warn("remove tasks; will try again", "pod", p.id, "error", err)
		p.m.collector.retry(p.id, firstRetry)
	} else if interrupted {
		p.rehomeShim()
	}
}

// rehomeShim finishes a spawn that left the shim in the agent's cgroup. The shim must
// have answered a call, or the kernel would name its spawner instead.
func (p *pod) rehomeShim() {
	pid, err := p.shim.Pid()
	if err == nil {
		err = joinShimCgroup(pid)
	}
	if err != nil && !errors.Is(err, shimctl.ErrGone) {
		p.m.Log.Warn("move the shim out of the agent's cgroup", "pod", p.id, "error", err)
	}
}

// stale says why the record no longer describes a pod, or nothing.
func (p *pod) stale() string {
	switch {
	case p.record.BootID == "":
		return "the pod's record was damaged"
	case rebootedSince(p.record.BootID):
		return "the node has rebooted"
	case missing(p.inRun(recordName)):
		return "podns was interrupted while making or removing the pod"
	}
	return ""
}

// busy reports whether a task runs or is about to.
func (p *pod) busy() bool {
	for _, t := range p.tasks {
		if t.checkRunning() == nil {
			return true
		}
	}
	return false
}

// over says why the pod is over, or nothing. It goes by proof alone: never by age,
// idleness or an error.
func (p *pod) over() string {
	r := p.record
	switch {
	case r == nil:
		return ""
	case p.stale() != "":
		return p.stale()
	case p.abandoned():
		return "the allocation's directory is gone"
	case r.GroupNetwork == "":
		if len(p.tasks) == 0 {
			return "its last task has ended"
		}
		return ""
	}
	current, err := netns.Inode(r.GroupNetwork)
	if errors.Is(err, netns.ErrGone) && !p.busy() {
		return "the group's network namespace is gone"
	}
	if pinned, pinErr := netns.Inode(p.net()); err == nil && pinErr == nil && pinned != current {
		return replacedReason
	}
	return ""
}

const replacedReason = "the group's network namespace was replaced, as Nomad does after a failed CNI CHECK, so the pod restarts in the new one"

// settle makes the pod that spec describes, or checks spec against the one that is there.
func (p *pod) settle(spec PodSpec, task string) error {
	reason := p.over()
	if r := p.record; r != nil && spec.GroupNetwork != "" && spec.GroupNetwork != r.GroupNetwork {
		reason = replacedReason
	}
	if reason != "" {
		if err := p.removeForGood(reason); err != nil {
			return err
		}
	}
	if p.record != nil && p.record.Settings != nil {
		return p.record.Settings.Agree(p.record.FirstTask, spec.Settings)
	}

	record := Record{GroupNetwork: spec.GroupNetwork}
	if p.record != nil {
		record = *p.record
	}
	record.Identity, record.Settings, record.FirstTask = spec.Identity, &spec.Settings, task
	record.Lookups, record.Ports = spec.Lookups, spec.Ports
	record.Hostname = cmp.Or(record.Hostname, spec.Hostname)
	return p.save(record)
}

// save stores the pod's record, and claims the pod if it is new.
func (p *pod) save(record Record) error {
	if p.record == nil {
		boot, err := bootID()
		if err != nil {
			return fmt.Errorf("record pod: %w", err)
		}
		record.Version, record.BootID, record.Created = recordVersion, boot, time.Now()
		if err := os.MkdirAll(p.data, 0o700); err != nil { // removeForGood may have left it
			return fmt.Errorf("record pod: %w", err)
		}
		// A record of no boot: should the rest fail, the pod is over and gets removed.
		p.record = &Record{Identity: Identity{ID: p.id}}
		failpoint.Hit("pod.claimed")
	}
	if err := p.writeRecord(&record); err != nil {
		return fmt.Errorf("record pod: %w", err)
	}
	p.record = &record
	p.m.collector.watch(p.record)
	failpoint.Hit("pod.recorded")
	return nil
}
