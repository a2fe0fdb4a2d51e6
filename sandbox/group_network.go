package sandbox

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"podns/cni"
	"podns/internal/failpoint"
	"podns/netns"
)

// CreateNetwork makes a group's network namespace, unless it is there. allocDir may
// be empty if it is not known. The path is the one that Nomad itself would use, so
// either can take over from the other under running pods.
//
// It returns no path after a [Manager.DestroyNetwork] that was ignored.
func (m *Manager) CreateNetwork(id, hostname, allocDir string) (path string, created bool, err error) {
	p, err := m.lock(id)
	if err != nil {
		return "", false, err
	}
	defer p.unlock()
	if p.networkKept {
		p.networkKept = false
		return "", false, nil
	}

	path = filepath.Join(m.NetNSDir, id)
	_, err = netns.Inode(path)
	created = errors.Is(err, netns.ErrGone)
	reason := p.over()
	if p.record != nil && reason == "" && (created || p.record.GroupNetwork != path) {
		reason = replacedReason
	}
	if reason != "" {
		if err := p.removeForGood(reason); err != nil {
			return "", false, err
		}
		_, err = netns.Inode(path)
		created = errors.Is(err, netns.ErrGone)
	}
	if err := p.ownGroupNetwork(path, hostname, allocDir, created); err != nil {
		if p.record != nil && len(p.tasks) == 0 {
			err = errors.Join(err, p.remove(""))
		}
		m.collector.collectLocked(p, firstRetry)
		return "", false, fmt.Errorf("create network namespace: %w", err)
	}
	return path, created, nil
}

func (p *pod) ownGroupNetwork(path, hostname, allocDir string, create bool) error {
	if err := shareDir(filepath.Dir(path)); err != nil {
		return err
	}
	record := Record{Identity: Identity{ID: p.id, AllocDir: allocDir}, GroupNetwork: path, Hostname: hostname}
	if p.record != nil {
		record = *p.record
	}
	if !record.OwnsGroupNetwork {
		record.OwnsGroupNetwork = true
		if err := p.save(record); err != nil {
			return err
		}
	}
	if !create {
		return p.pinNetwork()
	}
	if err := errors.Join(netns.Remove(path), netns.Create(p.net())); err != nil {
		return err
	}
	failpoint.Hit("network.created")
	if err := netns.Pin(p.net(), path); err != nil {
		return err
	}
	failpoint.Hit("network.published")
	return nil
}

var shareMu sync.Mutex // keeps shareDir from mounting twice

// shareDir makes dir a shared mount, as "ip netns" does. If another program did so
// after us, its bind mount would hide our pins and they could never be removed.
func shareDir(dir string) error {
	shareMu.Lock()
	defer shareMu.Unlock()
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	err := unix.Mount("", dir, "", unix.MS_SHARED|unix.MS_REC, "")
	if errors.Is(err, unix.EINVAL) {
		err = errors.Join(unix.Mount(dir, dir, "", unix.MS_BIND|unix.MS_REC, ""), unix.Mount("", dir, "", unix.MS_SHARED|unix.MS_REC, ""))
	}
	if err != nil {
		return fmt.Errorf("share %q: %w", dir, err)
	}
	return nil
}

// DestroyNetwork removes a pod along with its group's network, unless that is in
// use. Nomad asks for that after a failed CNI CHECK, and then to create it again.
func (m *Manager) DestroyNetwork(id string) error {
	p, err := m.lock(id)
	if err != nil {
		return err
	}
	defer p.unlock()
	if p.record != nil && p.networkInUse() {
		p.networkKept = true
		return nil
	}
	if p.record != nil {
		if err := p.remove("the group's network was destroyed"); err != nil {
			m.Log.Warn("remove pod; will try again", "pod", id, "error", err)
			m.collector.retry(id, firstRetry)
		} else {
			m.collector.forget(id)
		}
	}
	// Still there if the record that said it was ours was lost.
	return netns.Remove(filepath.Join(m.NetNSDir, id))
}

// networkInUse also goes by eth0, for the sake of other drivers' tasks: when an
// allocation really ends, Nomad unplugs it first. Before any task has come, eth0 may be
// what an interrupted ADD left.
func (p *pod) networkInUse() bool {
	for _, t := range p.tasks {
		if t.claimed && t.checkRunning() == nil {
			return true
		}
	}
	return netns.Do(p.net(), checkCarrier) == nil && (p.wired() || inhabited(p.net()))
}

// inhabited reports whether any process is in the network namespace at path.
func inhabited(path string) bool {
	inode, err := netns.Inode(path)
	pids, _ := list("/proc")
	return err == nil && slices.ContainsFunc(pids, func(pid string) bool {
		other, err := netns.Inode(filepath.Join("/proc", pid, "ns", "net"))
		return err == nil && other == inode
	})
}

func checkCarrier() error {
	link, err := netlink.LinkByName(cni.Primary)
	if err == nil && link.Attrs().RawFlags&unix.IFF_LOWER_UP == 0 {
		return unix.ENOLINK
	}
	return err
}

// LocateAllocDirs tells pods that [Manager.CreateNetwork] made without an allocation
// directory that theirs is in root, so that they can be collected.
func (m *Manager) LocateAllocDirs(root string) error {
	ids, errs := m.podIDs()
	for _, id := range ids {
		if r, err := m.pod(id).readRecord(); err == nil && r.AllocDir == "" {
			errs = errors.Join(errs, m.locateAllocDir(id, filepath.Join(root, id)))
		}
	}
	return errs
}

func (m *Manager) locateAllocDir(id, dir string) error {
	p, err := m.lock(id)
	if err != nil {
		return err
	}
	defer p.unlock()
	defer m.collector.collectLocked(p, firstRetry)
	if p.record == nil || p.record.AllocDir != "" || p.stale() != "" {
		return nil
	}
	record := *p.record
	record.AllocDir = dir
	return p.save(record)
}
