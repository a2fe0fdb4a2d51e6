package sandbox

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"podns/cni"
	"podns/internal/failpoint"
	"podns/internal/state"
)

// recordVersion is the format of [Record] and [TaskRecord]. Adding a field does not change it.
const recordVersion = 1

// DefaultRunDir holds what ends with a boot. The agents of a node share it.
const DefaultRunDir = "/run/podns"

// Dirs are the two places where a node keeps its pods:
//
//	<Data>/pods/<id>/     exists before anything of the pod does, and goes last
//	    pod.json
//	    cni/              what the operator's plugins were asked, to undo it
//	    tasks/<key>/      what the task writes to an image's root
//	<Data>/trash/         such directories, until they are deleted
//	<Run>/pods/<id>/
//	    pod.json          a second copy, should the first be damaged
//	    net ipc uts shm/  pinned namespaces, and /dev/shm
//	    shim.sock
//	    tasks/<key>.json
type Dirs struct{ Data, Run string }

func (d Dirs) pod(id string) podDirs {
	return podDirs{data: filepath.Join(d.Data, "pods", id), run: filepath.Join(d.Run, "pods", id)}
}

// podIDs lists the pods that the data directory claims.
func (d Dirs) podIDs() ([]string, error) { return list(filepath.Join(d.Data, "pods")) }

// staging is the empty directory that roots are built on, each in its own mount namespace.
func (d Dirs) staging() string { return filepath.Join(d.Run, "staging") }

type podDirs struct{ data, run string }

func (d podDirs) inRun(name string) string     { return filepath.Join(d.run, name) }
func (d podDirs) net() string                  { return d.inRun("net") }
func (d podDirs) cni() string                  { return filepath.Join(d.data, "cni") }
func (d podDirs) scratch(key string) string    { return filepath.Join(d.data, "tasks", key) }
func (d podDirs) taskRecord(key string) string { return filepath.Join(d.run, "tasks", key+".json") }
func (d podDirs) taskKeys() ([]string, error)  { return list(filepath.Join(d.data, "tasks")) }

// Record is what is stored about a pod.
type Record struct {
	Version int `json:"version"`
	Identity
	BootID  string    `json:"boot_id"`
	Created time.Time `json:"created"`

	// GroupNetwork is the group's network namespace. The pod lasts as long as that does.
	GroupNetwork     string `json:"group_network,omitempty"`
	OwnsGroupNetwork bool   `json:"owns_group_network,omitempty"`
	Hostname         string `json:"hostname,omitempty"`

	// Settings and the fields below are unset until the first task comes.
	Settings  *Settings  `json:"settings,omitempty"`
	FirstTask string     `json:"first_task,omitempty"`
	Lookups   []string   `json:"lookups,omitempty"`
	Ports     []cni.Port `json:"ports,omitempty"`
}

// TaskRecord is what is stored about one start of a task.
type TaskRecord struct {
	Version int       `json:"version"`
	ID      string    `json:"id"`
	Name    string    `json:"name"`
	State   TaskState `json:"state"`

	// Set before the task is started.
	Cgroup string            `json:"cgroup,omitempty"`
	Ports  []cni.Port        `json:"ports,omitempty"` // published by the pod's own network
	Image  string            `json:"image,omitempty"`
	Labels map[string]string `json:"labels,omitempty"`

	// Set once it has been. Pid is for display: processes are reached through the cgroup.
	Pid     int       `json:"pid,omitempty"`
	Started time.Time `json:"started,omitzero"`
}

// TaskState is how far a task has come. Whether one that was started still runs is not
// stored, since it may end while no driver is there.
type TaskState string

// The states, in order.
const (
	TaskStarting TaskState = "starting"
	TaskStarted  TaskState = "started"
	TaskRemoving TaskState = "removing"
)

const recordName = "pod.json"

// errNewer protects what a later release wrote from being taken for damage.
var errNewer = errors.New("written by a newer podns: upgrade, or stop the allocation with the version that started it")

// undecided reports whether a failure to read a record leaves open that it is whole.
func undecided(err error) bool {
	errno, failed := errors.AsType[unix.Errno](err)
	return failed && errno != unix.ENOENT || errors.Is(err, errNewer)
}

func (d podDirs) writeRecord(r *Record) error {
	if err := state.WriteJSONForBoot(filepath.Join(d.data, recordName), r); err != nil {
		return err
	}
	failpoint.Hit("pod.half-recorded")
	if err := os.MkdirAll(d.inRun("tasks"), 0o700); err != nil {
		return err
	}
	return state.WriteJSONForBoot(d.inRun(recordName), r)
}

// readRecord returns the first copy that is whole.
func (d podDirs) readRecord() (*Record, error) {
	r, err := readCopy(d.data)
	if err == nil || errors.Is(err, errNewer) {
		return r, err
	}
	r, secondErr := readCopy(d.run)
	if undecided(secondErr) {
		return nil, secondErr
	} else if secondErr != nil {
		return nil, errors.Join(err, secondErr)
	}
	return r, nil
}

// mendRecord replaces a damaged copy, so that the next damage finds two again.
func (d podDirs) mendRecord(r *Record) (errs error) {
	for _, dir := range []string{d.data, d.run} {
		if _, err := readCopy(dir); err != nil && !errors.Is(err, errNewer) {
			errs = errors.Join(errs, state.WriteJSONForBoot(filepath.Join(dir, recordName), r))
		}
	}
	return errs
}

func readCopy(dir string) (*Record, error) {
	id := filepath.Base(dir)
	r, err := state.ReadJSON[Record](filepath.Join(dir, recordName))
	if err := checkRecord(r.Version, r.ID == id, err); err != nil {
		return nil, fmt.Errorf("record of pod %q: %w", id, err)
	}
	return &r, nil
}

func (d podDirs) readTaskRecord(taskKey string) (TaskRecord, error) {
	r, err := state.ReadJSON[TaskRecord](d.taskRecord(taskKey))
	if err := checkRecord(r.Version, key(r.Name) == taskKey, err); err != nil {
		return TaskRecord{}, fmt.Errorf("record of task %q in pod %q: %w", taskKey, filepath.Base(d.run), err)
	}
	// The first release stored no state, and cleared the pid when it began a removal.
	switch {
	case r.State != "":
	case r.Pid != 0:
		r.State = TaskStarted
	case r.Started.IsZero():
		r.State = TaskStarting
	default:
		r.State = TaskRemoving
	}
	return r, nil
}

// checkRecord puts the version first, since a later format need not decode as this one.
func checkRecord(version int, inPlace bool, readErr error) error {
	switch {
	case version > recordVersion:
		return errNewer
	case readErr != nil:
		return readErr
	case version < 1 || !inPlace:
		return errors.New("it is damaged")
	}
	return nil
}

// key turns a task's name, which may be nearly any text, into a file name and container id.
func key(name string) string {
	const maxPlain = 64
	if len(name) <= maxPlain && isPlain(name) {
		return name
	}
	return fmt.Sprintf("+%.12x", sha256.Sum256([]byte(name)))
}

func isPlain(name string) bool {
	const plain = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_"
	return name != "" && strings.Trim(name, plain) == ""
}

func bootID() (string, error) {
	const path = "/proc/sys/kernel/random/boot_id"
	text, err := os.ReadFile(path)
	id := strings.TrimSpace(string(text))
	if err == nil && id == "" {
		err = fmt.Errorf("%s is empty: unmount what covers it", path)
	}
	return id, err
}

// rebootedSince is true only on proof.
func rebootedSince(boot string) bool {
	now, err := bootID()
	return err == nil && now != boot
}

// list takes a missing directory for an empty one.
func list(dir string) (names []string, err error) {
	entries, err := os.ReadDir(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	return names, err
}

// missing is true only on proof: another error says nothing either way.
func missing(path string) bool {
	_, err := os.Lstat(path)
	return errors.Is(err, fs.ErrNotExist)
}
