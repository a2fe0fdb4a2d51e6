package rootfs

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// Host is a root that shows some of the host's paths, read-only. Nothing is copied.
type Host struct {
	Paths []string `json:"paths"` // absolute and clean; those that the host lacks are left out
}

func (h *Host) mount(root string) error {
	// Sorting puts a directory before what it holds.
	var placed []string
	for _, path := range slices.Sorted(slices.Values(h.Paths)) {
		if Covers(placed, path) {
			continue
		}
		source, err := filepath.EvalSymlinks(path)
		if errors.Is(err, fs.ErrNotExist) {
			continue
		}
		if err == nil {
			err = h.place(source, path, filepath.Join(root, path))
		}
		if err != nil {
			return fmt.Errorf("host_root %q: %w", path, err)
		}
		placed = append(placed, path)
	}
	return nil
}

func (h *Host) place(source, path, target string) error {
	if err := os.MkdirAll(filepath.Dir(target), 0o755); err != nil {
		return err
	}
	// A link such as /bin stays one, so that relative links beneath it still work.
	if source != path && Covers(h.Paths, source) {
		return os.Symlink(source, target)
	}
	tree, err := clone(source, []string{"ro", "nosuid", "nodev"})
	if err != nil {
		return err
	}
	defer tree.Close()
	return attach(tree, target)
}

// Covers reports whether a clean path is one of dirs, or lies beneath one.
func Covers(dirs []string, path string) bool {
	return slices.ContainsFunc(dirs, func(dir string) bool {
		return path == dir || strings.HasPrefix(path, strings.TrimSuffix(dir, "/")+"/")
	})
}
