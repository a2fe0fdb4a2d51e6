package sandbox

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"syscall"

	"github.com/opencontainers/cgroups"
	"github.com/opencontainers/cgroups/manager"

	"podns/internal/failpoint"
)

// ensureShim starts the pod's shim, unless it is running.
func (p *pod) ensureShim() error {
	if p.shim.Running() {
		return nil
	}
	exe, err := p.m.shimBinary()
	if err != nil {
		return err
	}
	pid, err := p.shim.Spawn(exe, p.m.staging())
	if errors.Is(err, os.ErrPermission) {
		return fmt.Errorf("%w: data_dir must be on a mount that allows programs", err)
	} else if err != nil {
		return err
	}
	failpoint.Hit("pod.shim-spawned")
	if err := joinShimCgroup(pid); err != nil {
		return errors.Join(err, p.shim.Quit())
	}
	return nil
}

const noProcess = -1

// joinShimCgroup moves a shim to the cgroup that all shims share. It is outside the
// agent's, which may be killed whole, and outside Nomad's tree, whose cgroups Nomad
// kills when their tasks end.
func joinShimCgroup(pid int) error {
	path := "/podns"
	if cgroups.IsCgroup2UnifiedMode() {
		path = "/podns.slice"
	}
	group, err := manager.New(&cgroups.Cgroup{Path: path, Resources: &cgroups.Resources{}})
	if err == nil {
		err = group.Apply(pid)
	}
	if err != nil {
		return fmt.Errorf("use the cgroup %q: %w", path, err)
	}
	return nil
}

// shimBinary returns a copy of the executable in the data directory. Pods outlive
// upgrades, so they must not run the file that operators replace. Tasks of any user
// execute it too, whatever the mode of the original.
func (m *Manager) shimBinary() (string, error) {
	info, err := os.Stat(m.Executable)
	if err != nil {
		return "", err
	}
	build := sha256.Sum256(fmt.Append(nil, info.Sys().(*syscall.Stat_t).Ino, info.Size(), info.ModTime().UnixNano()))
	path := filepath.Join(m.Data, "bin", fmt.Sprintf("podns-%.6x", build))

	m.shimMu.Lock()
	defer m.shimMu.Unlock()
	if copied, err := os.Stat(path); err == nil && copied.Size() == info.Size() {
		return path, nil
	}
	removeIdleBinaries(filepath.Dir(path))
	if err := copyBinary(m.Executable, path); err != nil {
		return "", fmt.Errorf("copy podns to data_dir: %w", err)
	}
	return path, nil
}

// removeIdleBinaries relies on the kernel refusing to open a running program for writing.
func removeIdleBinaries(dir string) {
	names, _ := list(dir)
	for _, name := range names {
		if file, err := os.OpenFile(filepath.Join(dir, name), os.O_WRONLY, 0); err == nil {
			file.Close()
			os.Remove(file.Name())
		}
	}
}

func copyBinary(from, to string) error {
	if err := os.MkdirAll(filepath.Dir(to), 0o700); err != nil {
		return err
	}
	source, err := os.Open(from)
	if err != nil {
		return err
	}
	defer source.Close()
	// A child forked meanwhile would hold the file open, and exec would call it busy.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	partial, err := os.Create(to + ".partial")
	if err != nil {
		return err
	}
	defer os.Remove(partial.Name())
	_, err = io.Copy(partial, source)
	if err := errors.Join(err, partial.Chmod(0o555), partial.Sync(), partial.Close()); err != nil {
		return err
	}
	return os.Rename(partial.Name(), to)
}
