package sandbox

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"

	"podns/cni"
	"podns/internal/final"
	"podns/internal/privilege"
	"podns/internal/resolvconf"
	"podns/shim/api"
)

// PodSpec is what each task says about the pod that it belongs to.
type PodSpec struct {
	Identity
	// GroupNetwork is the path of the group's network namespace, if it has one.
	GroupNetwork string
	// Hostname applies unless the settings or [Manager.CreateNetwork] give one.
	Hostname string
	Settings Settings
	Lookups  []string   // other namespaces whose services the pod may find
	Ports    []cni.Port // all of the group's, for plugins that ask
}

// Identity says whose a pod is.
type Identity struct {
	ID string `json:"id"`
	// AllocDir exists for as long as the pod may be needed. It holds alloc/.
	AllocDir  string `json:"alloc_dir,omitempty"`
	Namespace string `json:"namespace,omitempty"`
	Job       string `json:"job,omitempty"`
	Group     string `json:"group,omitempty"`
}

// Share says which namespaces a pod's tasks have in common, beyond the network.
type Share struct {
	PID bool `json:"pid"`
	IPC bool `json:"ipc"`
	UTS bool `json:"uts"`
}

func (s Share) String() string {
	var names []string
	for i, shared := range []bool{s.PID, s.IPC, s.UTS} {
		if shared {
			names = append(names, []string{"pid", "ipc", "uts"}[i])
		}
	}
	if names == nil {
		return "none"
	}
	return strings.Join(names, ",")
}

// Settings are fixed by a pod's first task.
type Settings struct {
	Share     Share             `json:"share"`
	Hostname  string            `json:"hostname,omitempty"`
	Trace     bool              `json:"trace,omitempty"`
	Networks  []Network         `json:"networks,omitempty"`
	Sysctl    map[string]string `json:"sysctl,omitempty"`
	ShmSize   int64             `json:"shm_size"`
	DNS       bool              `json:"dns"`
	Upstreams []api.Upstream    `json:"upstreams,omitempty"`
	Catalog   []string          `json:"catalog,omitempty"`
	// Stated lists the keys that the job gave. The rest are the node's defaults,
	// which may change under a running pod without making its tasks disagree.
	Stated []string `json:"stated,omitempty"`
}

// Network is an extra network of a pod.
type Network struct {
	Name      string `json:"name"`
	Interface string `json:"interface"`
}

func (n Network) String() string { return n.Name + "@" + n.Interface }

// Values gives each setting as a job would write it, by its key.
func (s Settings) Values() map[string]string {
	var sysctl []string
	for _, key := range slices.Sorted(maps.Keys(s.Sysctl)) {
		sysctl = append(sysctl, key+"="+s.Sysctl[key])
	}
	return map[string]string{
		"podns_share":     s.Share.String(),
		"podns_hostname":  s.Hostname,
		"podns_trace":     strconv.FormatBool(s.Trace),
		"podns_networks":  joinSorted(s.Networks),
		"podns_sysctl":    strings.Join(sysctl, ","),
		"podns_shm_size":  strconv.FormatInt(s.ShmSize, 10),
		"podns_dns":       strconv.FormatBool(s.DNS),
		"podns_upstreams": joinSorted(s.Upstreams),
		"podns_catalog":   joinSorted(s.Catalog),
	}
}

// joinSorted gives a list one spelling, whatever its order and letter case.
func joinSorted[T Network | api.Upstream | string](items []T) string {
	var texts []string
	for _, item := range items {
		texts = append(texts, strings.ToLower(fmt.Sprint(item)))
	}
	slices.Sort(texts)
	return strings.Join(slices.Compact(texts), ",")
}

// Agree reports where a task's settings differ from s, which the task named first fixed.
func (s Settings) Agree(first string, task Settings) (err error) {
	fixed, wanted := s.Values(), task.Values()
	for _, key := range slices.Sorted(maps.Keys(fixed)) {
		if fixed[key] != wanted[key] && (slices.Contains(s.Stated, key) || slices.Contains(task.Stated, key)) {
			err = errors.Join(err, final.Errorf("tasks disagree on %s: task %q started the pod with %q, and this task has %q: set it once, in the group's meta",
				key, first, fixed[key], wanted[key]))
		}
	}
	return err
}

// Mode says which namespace of some kind a task is in.
type Mode int

// The modes.
const (
	InPod   Mode = iota // the pod's, if it shares that kind; else Private
	Private             // the task's own
	OnHost
)

// TaskSpec describes a task. Whether it may have all this is the caller's concern.
type TaskSpec struct {
	Root         api.Root // an image's Scratch and the files of /etc are filled in here
	ReadonlyRoot bool
	Mounts       []specs.Mount // sources of bind mounts must be free of symbolic links
	Devices      []Device
	CDIDevices   []string
	ShmSize      int64
	NoShm        bool

	Args, Env []string
	Search    []string // see [api.Container]
	WorkDir   string
	User      api.User
	Init      bool
	Terminal  bool
	OpenStdin bool

	Security
	Cgroup      string
	Cpuset      api.Cpuset
	Resources   specs.LinuxResources
	Rlimits     []specs.POSIXRlimit
	OOMScoreAdj int

	Net, PID, IPC, UTS, CgroupNS Mode

	Hostname   string // with a Private UTS
	Sysctl     map[string]string
	ExtraHosts []Host
	DNS        resolvconf.Task
	Ports      []cni.Port // to publish, where the pod makes its own network

	Stdout, Stderr api.Log
	Image          string            // for display, as are
	Labels         map[string]string // these
}

// Security is what confines a task.
type Security struct {
	Capabilities    []string // the bounding set, which root has
	Ambient         []string // what another user has
	NoNewPrivileges bool     // also set behind the wall
	SeccompProfile  string   // JSON; empty for the default
	NoSeccomp       bool
	AppArmorProfile string
	Unmasked        bool // nothing in /proc and /sys is hidden
	Privileged      bool // all devices, and /sys writable
}

// Device is a device of the host that a task may use.
type Device struct {
	HostPath, Path string
	Access         string       // letters of "rwm"
	Guard          *DeviceGuard // for a path that a job chose
}

// Host is a line of /etc/hosts. Address may be [HostGateway].
type Host struct{ Name, Address string }

// HostGateway stands for the host's address on the pod's network.
const HostGateway = "host-gateway"

// SharesPIDs reports whether the task is in the pod's pid namespace.
func (s Settings) SharesPIDs(task *TaskSpec) bool { return s.Share.PID && task.PID == InPod }

func (s Settings) walls(task *TaskSpec) bool { return s.SharesPIDs(task) && !s.Trace }

// Admit reports why a task cannot run in a pod with these settings, on this node.
func (s Settings) Admit(task *TaskSpec) error {
	if !s.walls(task) {
		return nil
	}
	const remedy = `set pid_mode = "private" in the task, or podns_trace = "true" in the group's meta`
	if !privilege.WallSupported() {
		return final.Errorf("tasks that share pids need the wall, and this kernel lacks Landlock ABI 2: boot Linux 5.19 or later with landlock among its security modules, or %s", remedy)
	}
	for _, capability := range []string{"CAP_SYS_ADMIN", "CAP_PERFMON"} {
		if slices.Contains(task.Capabilities, capability) {
			return final.Errorf("a task that is privileged or has %s could read through the wall between tasks that share pids: %s", capability, remedy)
		}
	}
	return nil
}
