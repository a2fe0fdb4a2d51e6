package policy

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"podns/internal/paths"
)

// ReadOnly ends a host path that may only be read.
const ReadOnly = ":ro"

// PathNeed spells the need for a host path. A path that may be written keeps a
// final slash if its own name could be taken for the suffix.
func PathNeed(path string, readOnly bool) string {
	switch {
	case readOnly:
		return path + ReadOnly
	case strings.HasSuffix(path, ReadOnly):
		return path + "/"
	default:
		return path
	}
}

func normalizePath(entry string) (string, error) {
	dir, readOnly := strings.CutSuffix(entry, ReadOnly)
	if !readOnly {
		dir = strings.TrimSuffix(dir, ":rw")
	}
	if !filepath.IsAbs(dir) || strings.Contains(dir, "*") {
		return "", fmt.Errorf("%q is not an absolute path, optionally ending in :ro; it covers all beneath it without a *", entry)
	}
	return PathNeed(filepath.Clean(dir), readOnly), nil
}

func splitPath(entry string) (path string, readOnly bool) {
	path, readOnly = strings.CutSuffix(entry, ReadOnly)
	return filepath.Clean(path), readOnly
}

// Writable lists the paths that any namespace may write, but for "/": who may write
// everywhere has no need to plant anything.
func Writable(grants []Grant) (paths []string) {
	for _, g := range grants {
		for _, entry := range g.HostPaths {
			if dir, readOnly := splitPath(entry); !readOnly && dir != "/" {
				paths = append(paths, dir, resolve(dir, nil))
			}
		}
	}
	return paths
}

// coversPath reports whether has, which is a sum of some of all the grants, covers a need.
func coversPath(all []Grant, has Grant, need string) bool {
	writable := Writable(all)
	wanted, onlyReads := splitPath(need)
	return slices.ContainsFunc(has.HostPaths, func(entry string) bool {
		dir, readOnly := splitPath(entry)
		return (onlyReads || !readOnly) && paths.Covers([]string{resolve(dir, writable)}, wanted)
	})
}

// resolve follows the links in a granted path, such as /var/run, but none in a
// directory that tasks can write: they could redirect the grant.
func resolve(dir string, writable []string) string {
	resolved := "/"
	for name := range strings.SplitSeq(dir, "/") {
		next := filepath.Join(resolved, name)
		if target, err := filepath.EvalSymlinks(next); err == nil && !paths.Covers(writable, resolved) {
			next = target
		}
		resolved = next
	}
	return resolved
}
