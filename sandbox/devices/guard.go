package devices

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"podns/internal/paths"
)

// ErrForgeable is the error for a device node that may not be the operator's.
var ErrForgeable = errors.New("a task could have made this node")

// Guard tells the host's own device nodes from those that a task could have made.
// Root in a task can make a node for any device wherever it can write, so a grant for
// a path says nothing of the device that is found there.
type Guard struct {
	// Writable lists the paths that tasks are known to write. Host volumes are not known.
	Writable []string
}

// CheckPath is as much of a [Guard] as can be judged away from the node.
// The path must be free of symbolic links.
func CheckPath(path string) error {
	if !paths.Covers([]string{"/dev"}, path) || paths.Covers([]string{"/dev/shm"}, path) {
		return fmt.Errorf("%w, as %s is not among the host's devices: name a node in /dev, or a link to one", ErrForgeable, path)
	}
	return nil
}

// check judges the node that was opened at path, on the given file system.
func (g *Guard) check(path string, node specs.LinuxDevice, fileSystem uint64) error {
	if err := CheckPath(path); err != nil {
		return err
	}
	dir := filepath.Dir(path)
	// Only who has every device already can write to /dev itself, and nobody to devpts.
	if dir == "/dev" || dir == "/dev/pts" {
		return nil
	}
	if names := kernelNames(node); slices.Contains(names, path) {
		return nil
	} else if len(names) > 0 {
		return fmt.Errorf("%w, which the kernel calls %s: name that, or a link to it", ErrForgeable, names[0])
	}

	// The kernel has no name for NVIDIA's devices, nor for one whose module is not loaded yet.
	var dev unix.Stat_t
	if err := unix.Stat("/dev", &dev); err != nil {
		return os.NewSyscallError("stat /dev", err)
	}
	if dev.Dev != fileSystem {
		return fmt.Errorf("%w, as %s is not on the file system of /dev: name a node that is", ErrForgeable, dir)
	}
	if slices.ContainsFunc(g.Writable, func(granted string) bool { return granted != "/dev" && paths.Covers([]string{granted}, dir) }) {
		return fmt.Errorf("%w, as jobs may write %s: in the plugin's host_paths, replace that directory with its nodes", ErrForgeable, dir)
	}
	return nil
}

// kernelNames returns the paths in /dev that sysfs gives for a device's numbers.
func kernelNames(node specs.LinuxDevice) (paths []string) {
	class := map[string]string{"b": "block", "c": "char"}[node.Type]
	dir := fmt.Sprintf("/sys/dev/%s/%d:%d", class, node.Major, node.Minor)
	uevent, _ := os.ReadFile(filepath.Join(dir, "uevent"))
	for line := range strings.Lines(string(uevent)) {
		if name, ok := strings.CutPrefix(line, "DEVNAME="); ok {
			paths = append(paths, "/dev/"+strings.TrimSpace(name))
		}
	}
	// Without udev, these are nodes rather than links.
	if name, err := os.ReadFile(filepath.Join(dir, "dm", "name")); err == nil {
		paths = append(paths, "/dev/mapper/"+strings.TrimSpace(string(name)))
	}
	return paths
}
