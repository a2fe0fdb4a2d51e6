package sandbox

import (
	"crypto/rand"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"podns/internal/rmtree"
)

func (d Dirs) trash() string { return filepath.Join(d.Data, "trash") }

// discard removes a directory that a task has filled. Deleting that can take minutes,
// so it is only moved to the trash, which [Manager.emptyTrash] empties.
func (m *Manager) discard(dir string) error {
	if err := os.Remove(dir); err == nil || errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if os.Rename(dir, filepath.Join(m.trash(), rand.Text())) != nil {
		return rmtree.Remove(dir) // on a full disk, there may be no room for another name
	}
	select {
	case m.discarded <- struct{}{}:
	default:
	}
	return nil
}

// emptyTrash runs until the manager is closed.
func (m *Manager) emptyTrash() {
	for {
		names, err := list(m.trash())
		for _, name := range names {
			err = errors.Join(err, rmtree.Remove(filepath.Join(m.trash(), name)))
		}
		var again <-chan time.Time
		if err != nil {
			m.Log.Warn("delete what tasks wrote; will try again", "error", err)
			again = time.After(lastRetry)
		}
		select {
		case <-m.ctx.Done():
			return
		case <-m.discarded:
		case <-again:
		}
	}
}
