package layer

import (
	"archive/tar"
	"bytes"
	"maps"
	"os"
	"path"
	"slices"
)

// Layer is an unpacked layer.
type Layer struct {
	Dir string
	Info
}

// Stack takes an image's layers, lowest first, and returns the directories to
// mount, topmost first. If repair is not nil, it is one more layer, as a tar
// archive, that must go on top of those.
//
// Overlayfs shows a directory as the topmost layer has it. So a layer with "tmp/x"
// but no "tmp/" would take the sticky bit and more off /tmp. The repair layer has
// such directories as the image last described them. It also gives an image
// without layers the one lower directory that overlayfs needs.
func Stack(layers []Layer) (dirs []string, repair []byte, err error) {
	var visible stack
	for _, l := range slices.Backward(layers) {
		// Overlayfs refuses a repeated directory, and the upper copy does all the lower would.
		if slices.Contains(dirs, l.Dir) {
			continue
		}
		dirs, visible = append(dirs, l.Dir), append(visible, l)
		if l.Opaque {
			break
		}
	}
	damaged := visible.damagedDirs()
	if len(damaged) == 0 && len(dirs) > 0 {
		return dirs, nil, nil
	}
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	for _, name := range damaged {
		hdr, err := dirHeader(visible.merged(name).describer(name).Dir+name, name[1:])
		if err != nil {
			return nil, nil, err
		}
		if err := w.WriteHeader(hdr); err != nil {
			return nil, nil, err
		}
	}
	err = w.Close()
	return dirs, archive.Bytes(), err
}

// stack is a list of layers, topmost first.
type stack []Layer

// damagedDirs lists the directories that a mere implication covers, and their parents.
func (s stack) damagedDirs() []string {
	damaged := map[string]bool{}
	for _, l := range s {
		for _, name := range l.Implied {
			merged := s.merged(name)
			if len(merged) == 0 || merged.describer(name).Dir == merged[0].Dir {
				continue
			}
			for ; name != "/"; name = path.Dir(name) {
				damaged[name] = true
			}
		}
	}
	return slices.Sorted(maps.Keys(damaged))
}

// merged returns the layers whose directories overlayfs merges at an absolute name.
// It descends one element at a time, and so never through a symbolic link.
func (s stack) merged(name string) stack {
	if name == "/" {
		return s
	}
	var merged stack
	for _, l := range s.merged(path.Dir(name)) {
		info, err := os.Lstat(l.Dir + name)
		if err != nil {
			continue
		}
		if !info.IsDir() {
			break
		}
		merged = append(merged, l)
		if isOpaque(l.Dir + name) {
			break
		}
	}
	return merged
}

// describer returns the topmost layer that has an entry for a directory, else the topmost.
func (s stack) describer(name string) Layer {
	for _, l := range s {
		if _, implied := slices.BinarySearch(l.Implied, name); !implied {
			return l
		}
	}
	return s[0]
}
