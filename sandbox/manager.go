// Package sandbox owns the life of pods: their records, namespaces, networks,
// shims and tasks. It knows nothing of Nomad.
//
// A [Manager] holds nothing that its death would lose. Whatever a pod acquires is
// recorded first, every step can be repeated after a crash, and the record goes last.
package sandbox

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"
	"golang.org/x/sys/unix"

	"podns/cni"
	"podns/cni/builtin"
	"podns/internal/final"
	"podns/sandbox/seccomp"
	"podns/shim/api"
)

// Options configure a [Manager].
type Options struct {
	Dirs
	// Executable is the podns binary that shims are to run.
	Executable string
	// NetNSDir is where group network namespaces are pinned, by allocation id.
	NetNSDir string
	CNI      cni.Config
	Network  builtin.Settings
	CDIDirs  []string

	Domain        string // of services
	CatalogSocket string

	Log hclog.Logger
	// Event hears what a task's owner should know. It must not block.
	Event func(podID string, task TaskRecord, message string)
	// Release frees what the caller keeps under [Task.Holder]. It may be called
	// more than once, and for a task that held nothing.
	Release func(holder string) error
	// Count hears of what an operator may want to graph.
	Count func(Occurrence)
}

// Occurrence is something that [Options.Count] hears of.
type Occurrence int

// The occurrences.
const (
	PodCollected Occurrence = iota
	CNIFailed
)

// Manager runs the pods of one data directory.
type Manager struct {
	Options
	network   *builtin.Network
	filters   seccomp.Compiler
	collector *collector
	dns       dnsTally
	discarded chan struct{} // tells that the trash has grown
	chores    sync.WaitGroup
	dataLock  *os.File
	ctx       context.Context // ends with Close
	cancel    context.CancelFunc

	shimMu sync.Mutex // serialises installing the shims' binary

	mu   sync.Mutex // guards pods; never held while a pod's own lock is awaited
	pods map[string]*pod
}

// Open takes the data directory for this process, picks up the pods in it, and
// collects them from then on.
func Open(opts Options) (_ *Manager, err error) {
	m := &Manager{Options: opts, network: builtin.New(opts.Network), pods: map[string]*pod{}, discarded: make(chan struct{}, 1)}
	m.dns.seen = map[string]api.DNSStats{}
	for _, dir := range []string{filepath.Join(m.Data, "pods"), m.trash(), filepath.Join(m.staging(), api.RootName)} {
		if err := os.MkdirAll(dir, 0o700); err != nil {
			return nil, fmt.Errorf("create state directory: %w", err)
		}
	}
	if m.dataLock, err = lockDir(m.Data); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			m.dataLock.Close()
		}
	}()
	if err := joinShimCgroup(noProcess); err != nil {
		return nil, err
	}
	// Before any pod comes, or the CNI role would use the default subnet. A full /run
	// must not keep running pods from being recovered, though.
	if err := m.network.Publish(); err != nil {
		m.Log.Error("cni/podns may not use the plugin's network settings", "error", err)
	}
	if m.collector, err = newCollector(m); err != nil {
		return nil, err
	}
	m.ctx, m.cancel = context.WithCancel(context.Background())
	go m.collector.run()
	go m.network.Watch(m.ctx, func(message string) { m.Log.Warn(message) })
	m.chores.Go(m.warmUp)
	m.chores.Go(m.emptyTrash)
	return m, nil
}

// warmUp does beforehand what the first start would otherwise wait for.
func (m *Manager) warmUp() {
	_, installErr := m.shimBinary()
	_, filterErr := m.filters.Compile("", DefaultCapabilities())
	if err := errors.Join(installErr, filterErr); err != nil {
		m.Log.Warn("prepare for the first pod", "error", err)
	}
}

// Close lets go of the data directory. Pods keep running.
func (m *Manager) Close() {
	m.cancel()
	<-m.collector.done
	m.chores.Wait()
	m.dataLock.Close()
}

// lockDir waits a moment, since a driver that Nomad has just replaced may still be dying.
func lockDir(dir string) (*os.File, error) {
	file, err := os.OpenFile(filepath.Join(dir, "lock"), os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, fmt.Errorf("lock data_dir: %w", err)
	}
	for deadline := time.Now().Add(2 * time.Second); ; time.Sleep(20 * time.Millisecond) {
		err = unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB)
		if err == nil {
			return file, nil
		}
		if !errors.Is(err, unix.EWOULDBLOCK) || time.Now().After(deadline) {
			break
		}
	}
	file.Close()
	if errors.Is(err, unix.EWOULDBLOCK) {
		return nil, fmt.Errorf("data_dir %q is in use by another Nomad agent's podns: give each agent its own data_dir", dir)
	}
	return nil, fmt.Errorf("lock data_dir %q: %w", dir, err)
}

// lock returns a pod's entry, locked and loaded. It has no record if there is no such pod.
func (m *Manager) lock(id string) (*pod, error) {
	if !isPlain(id) {
		return nil, final.Errorf("%q is not an allocation id", id)
	}
	for {
		m.mu.Lock()
		p := m.pods[id]
		if p == nil {
			p = newPod(m, id)
			m.pods[id] = p
		}
		m.mu.Unlock()

		p.mu.Lock()
		if p.dropped {
			p.mu.Unlock()
			continue
		}
		if err := p.load(); err != nil {
			p.unlock()
			return nil, err
		}
		return p, nil
	}
}

// Recover finds a task that was started earlier, perhaps by another process.
func (m *Manager) Recover(podID, name, id string) (*Task, error) {
	p, err := m.lock(podID)
	if err != nil {
		return nil, err
	}
	defer p.unlock()
	t := p.tasks[key(name)]
	if t == nil || t.id != id || t.unwanted {
		return nil, fmt.Errorf("task %q is gone", id)
	}
	t.claimed = true
	return t, nil
}
