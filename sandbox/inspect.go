package sandbox

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"podns/cni"
	"podns/internal/cgroup"
)

// CatalogPath is where shims reach the driver's catalog. They keep the path, so it
// is the same for every driver of a data directory.
func (d Dirs) CatalogPath() string {
	return filepath.Join(d.Run, fmt.Sprintf("catalog-%.6x.sock", sha256.Sum256([]byte(d.Data))))
}

// PodInfo is a pod as a bystander finds it. Its manager may change it at any moment.
type PodInfo struct {
	Record
	ShimPid     int // 0 if there is no shim
	Tasks       []TaskInfo
	OwnNetwork  bool // false if all tasks are on the host's network, or on none
	Interfaces  []cni.Interface
	Results     []cni.Result
	FailingDELs []cni.Failure

	// Over is the proof that the pod has ended, if there is any.
	Over string
	// Damage tells what could not be read.
	Damage error
}

// TaskInfo is a task of a [PodInfo].
type TaskInfo struct {
	TaskRecord
	Holder string // see [Task.Holder]
	Pids   []int
	Status Status
}

// Status is what a task is doing, going by its record and its processes.
type Status string

// The statuses, in order.
const (
	Starting Status = "starting"
	Running  Status = "running"
	Exiting  Status = "exiting"
	Exited   Status = "exited"
)

// Pods describes the pods of a data directory, oldest first. It takes no lock and
// changes nothing, so it works with or without a driver.
func (d Dirs) Pods() (pods []PodInfo, err error) {
	ids, err := d.podIDs()
	if err != nil {
		return nil, fmt.Errorf("list pods: %w", err)
	}
	for _, id := range ids {
		p, err := view(Options{Dirs: d}, id)
		if err == nil {
			pods = append(pods, p.info())
		} else if !missing(d.pod(id).data) {
			pods = append(pods, PodInfo{Record: Record{Identity: Identity{ID: id}}, Damage: err})
		}
	}
	slices.SortStableFunc(pods, func(a, b PodInfo) int { return a.Created.Compare(b.Created) })
	return pods, nil
}

// view reads a pod without taking charge of it. Nothing may be saved or removed through it.
func view(opts Options, id string) (_ *pod, err error) {
	p := newPod(&Manager{Options: opts}, id)
	if p.record, err = p.readRecord(); err != nil {
		return nil, err
	}
	keys, err := p.taskKeys()
	for _, key := range keys {
		t := newTask(p, key)
		if t.record, err = p.readTaskRecord(key); err != nil {
			t.record, err = TaskRecord{Name: key, State: TaskStarting}, nil // reserved, and waiting for its image
		}
		p.tasks[key] = t
	}
	return p, err
}

func (p *pod) info() PodInfo {
	info := PodInfo{Record: *p.record, Over: p.over(), OwnNetwork: p.wired() || p.record.GroupNetwork != ""}
	info.ShimPid, _ = p.shim.Pid()
	info.FailingDELs, info.Damage = cni.Failures(p.cni())
	for _, t := range p.tasks {
		pids, err := t.pids()
		info.Damage = errors.Join(info.Damage, err)
		task := TaskInfo{TaskRecord: t.record, Holder: t.Holder(), Pids: pids, Status: Exited}
		switch {
		case task.State == TaskStarting && info.Over == "":
			task.Status = Starting
		case exiting(task.Pid, info.ShimPid):
			task.Status = Exiting
		case len(pids) > 0:
			task.Status = Running
		}
		info.Tasks = append(info.Tasks, task)
	}
	slices.SortFunc(info.Tasks, func(a, b TaskInfo) int { return strings.Compare(a.Name, b.Name) })
	if p.wired() {
		var linksErr error
		info.Interfaces, linksErr = cni.Interfaces(p.net())
		info.Results, _ = cni.Results(p.cni()) // from the record that Failures has read
		info.Damage = errors.Join(info.Damage, linksErr)
	}
	return info
}

func (t *Task) pids() ([]int, error) {
	if t.record.Cgroup == "" {
		return nil, nil
	}
	group, err := cgroup.Open(t.record.Cgroup)
	if err != nil {
		return nil, err
	}
	return group.Pids()
}
