package sandbox

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"

	"podns/cni"
	"podns/internal/failpoint"
	"podns/netns"
)

// remove ends the pod's tasks with reason, and releases all that the pod has. It
// can be repeated from any point. If a network cannot be released, everything else
// still is, and only the record stays for a retry.
func (p *pod) remove(reason string) error {
	for _, t := range p.tasks {
		if !t.claimed && p.record.AllocDir != "" && !missing(p.record.AllocDir) {
			p.lost[t.key] = reason
		}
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

	networkErr := p.releaseNetworks()
	if err := errors.Join(p.unpinGroupNetwork(), p.removeRunDir()); err != nil || networkErr != nil {
		return errors.Join(networkErr, err)
	}
	failpoint.Hit("pod.unpinned")
	if err := os.RemoveAll(p.data); err != nil {
		return err
	}
	p.record, p.networkKept = nil, false
	return nil
}

// removeForGood is remove for a pod that is about to be made again. A DEL that was
// retried later would release what the new pod has under the same id.
func (p *pod) removeForGood(reason string) (err error) {
	for range cni.MaxDetachTries {
		if err = p.remove(reason); err == nil {
			return nil
		}
	}
	return fmt.Errorf("remove the allocation's earlier pod: %w", err)
}

func (p *pod) releaseNetworks() error {
	err := cni.Detach(context.Background(), p.cni(), p.net())
	if err != nil {
		p.m.Count(CNIFailed)
	}
	if errors.Is(err, cni.ErrAbandoned) {
		p.m.Log.Warn("release networks", "pod", p.id, "error", err)
		err = nil
	}
	failpoint.Hit("pod.detached")
	// On a group network, a lease under this id is Nomad's to release while the allocation lasts.
	if r := p.record; r.BootID != "" && (r.GroupNetwork == "" || r.AllocDir != "" && missing(r.AllocDir)) {
		err = errors.Join(err, p.m.network.Del(p.id))
	}
	return err
}

// unpinGroupNetwork leaves alone a namespace that someone else has put in its place.
func (p *pod) unpinGroupNetwork() error {
	if !p.record.OwnsGroupNetwork {
		return nil
	}
	current, err := netns.Inode(p.record.GroupNetwork)
	if pinned, _ := netns.Inode(p.net()); err == nil && current != pinned {
		return nil
	}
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
