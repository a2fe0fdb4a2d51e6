// Package paths answers small questions about paths.
package paths

import (
	"errors"
	"io/fs"
	"os"
	"slices"
	"strings"
)

// Covers reports whether a clean path is one of dirs, or lies beneath one.
func Covers(dirs []string, path string) bool {
	return slices.ContainsFunc(dirs, func(dir string) bool {
		return path == dir || strings.HasPrefix(path, strings.TrimSuffix(dir, "/")+"/")
	})
}

// Missing is true only on proof: another error says nothing either way.
func Missing(path string) bool {
	_, err := os.Lstat(path)
	return errors.Is(err, fs.ErrNotExist)
}

// List returns the sorted names in a directory. It takes a missing one for an empty one.
func List(dir string) (names []string, err error) {
	entries, err := os.ReadDir(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	return names, err
}
