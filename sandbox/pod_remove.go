package sandbox

import (
	"errors"
	"fmt"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"

	"podns/internal/failpoint"
	"podns/netns"
)

// remove ends the pod's tasks with reason, and releases all that the pod has. It
// can be repeated from any point. If a network cannot be released, everything else
// still is, and only the record stays for a retry.
func (p *pod) remove(reason string) error {
	for _, t := range p.tasks {
		if !t.claimed && !p.abandoned() {
			p.lose(t, reason)
		}
		t.unwanted = true
	}
	for _, t := range p.tasks {
		if err := p.removeTask(t, reason); err != nil {
			return err
		}
	}
	if err := os.Remove(p.inRun(recordName)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	failpoint.Hit("pod.removing")
	if err := p.shim.Quit(); err != nil {
		return err
	}
	failpoint.Hit("pod.shim-ended")

	detachErr := p.detach()
	if err := errors.Join(p.disconnect(), p.unpinGroupNetwork(), p.removeRunDir()); err != nil {
		return errors.Join(detachErr, err)
	}
	if detachErr != nil {
		return fmt.Errorf("%w: %w", errStillAttached, detachErr)
	}
	failpoint.Hit("pod.unpinned")
	if err := os.RemoveAll(p.data); err != nil {
		return err
	}
	p.record, p.networkKept = nil, false
	return nil
}

// abandoned reports whether nobody will ask about the pod again.
func (p *pod) abandoned() bool { return p.record.AllocDir != "" && missing(p.record.AllocDir) }

// removeUnwanted removes the tasks that nobody else will.
func (p *pod) removeUnwanted() (errs error) {
	for _, t := range p.tasks {
		if t.unwanted {
			errs = errors.Join(errs, p.removeTask(t, ""))
		}
	}
	return errs
}

// removeForGood is remove for a pod that is about to be made again. A DEL that still
// fails passes to the new pod, which tries it before its own ADDs and after its own
// DELs: in between, it would release what the new pod has under the same id.
func (p *pod) removeForGood(reason string) error {
	if err := p.remove(reason); errors.Is(err, errStillAttached) {
		p.m.Log.Warn("remove the allocation's earlier pod; will try again", "pod", p.id, "error", err)
		p.record, p.networkKept = nil, false
	} else if err != nil {
		return fmt.Errorf("remove the allocation's earlier pod: %w", err)
	}
	return nil
}

// endsLease reports whether a lease of the built-in network under the pod's id goes
// with the pod. Nomad's own does unless its namespace lives on: Nomad never repeats
// a DEL that failed.
func (p *pod) endsLease(ours bool) bool {
	if p.record.GroupNetwork == "" {
		return ours // which tells even if the record was damaged
	}
	_, err := netns.Inode(p.record.GroupNetwork)
	return errors.Is(err, netns.ErrGone) || p.abandoned() || p.holdsGroupNetwork()
}

// holdsGroupNetwork is false for a namespace that someone else has put in the place of ours.
func (p *pod) holdsGroupNetwork() bool {
	if !p.record.OwnsGroupNetwork {
		return false
	}
	current, err := netns.Inode(p.record.GroupNetwork)
	pinned, _ := netns.Inode(p.net())
	return errors.Is(err, netns.ErrGone) || err == nil && current == pinned
}

func (p *pod) unpinGroupNetwork() error {
	if !p.holdsGroupNetwork() {
		return nil
	}
	defer failpoint.Hit("network.withdrawn")
	return netns.Remove(p.record.GroupNetwork)
}

func (p *pod) removeRunDir() error {
	var errs []error
	for _, name := range []string{"net", "ipc", "uts", hostUTS} {
		errs = append(errs, netns.Remove(p.inRun(name)))
	}
	shm := p.inRun("shm")
	if err := unix.Unmount(shm, unix.MNT_DETACH); err != nil && !errors.Is(err, unix.EINVAL) && !errors.Is(err, unix.ENOENT) {
		errs = append(errs, &fs.PathError{Op: "unmount", Path: shm, Err: err})
	}
	if err := errors.Join(errs...); err != nil {
		return err
	}
	return os.RemoveAll(p.run)
}
