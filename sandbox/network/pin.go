package network

import (
	"errors"
	"fmt"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"podns/internal/failpoint"
	"podns/netns"
)

// Pin puts the namespace at [Network.Path], unless it is there.
func (n Network) Pin() error {
	if _, err := netns.Inode(n.Path()); !errors.Is(err, netns.ErrGone) {
		return err
	}
	if err := netns.Remove(n.Path()); err != nil {
		return err
	}
	if n.Kind == Own {
		return netns.Create(n.Path())
	}
	if _, err := netns.Inode(n.record.GroupNetwork); err != nil {
		return fmt.Errorf("join the group's network: %w", err)
	}
	return netns.Pin(n.record.GroupNetwork, n.Path())
}

// Lend makes the namespace of a [Lent] network, and shows it to the group.
func (n Network) Lend() error {
	if err := errors.Join(netns.Remove(n.record.GroupNetwork), netns.Create(n.Path())); err != nil {
		return err
	}
	failpoint.Hit("network.created")
	if err := netns.Pin(n.Path(), n.record.GroupNetwork); err != nil {
		return err
	}
	failpoint.Hit("network.published")
	return nil
}

// stillLent is false for a namespace that someone else has put in the place of ours.
func (n Network) stillLent() bool {
	if n.Kind != Lent {
		return false
	}
	current, err := netns.Inode(n.record.GroupNetwork)
	pinned, _ := netns.Inode(n.Path())
	return errors.Is(err, netns.ErrGone) || err == nil && current == pinned
}

// Unpin undoes [Network.Lend] and [Network.Pin].
func (n Network) Unpin() (err error) {
	if n.stillLent() {
		err = netns.Remove(n.record.GroupNetwork)
		failpoint.Hit("network.withdrawn")
	}
	return errors.Join(err, netns.Remove(n.Path()))
}

var shareMu sync.Mutex // keeps ShareDir from mounting twice

// ShareDir makes dir a shared mount, as "ip netns" does. If another program did so
// after us, its bind mount would hide our pins and they could never be removed.
func ShareDir(dir string) error {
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
