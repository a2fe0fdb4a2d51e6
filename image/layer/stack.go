package layer

import (
	"archive/tar"
	"context"
	"io"
	"maps"
	"os"
	"slices"
)

// Layer is an unpacked layer.
type Layer struct {
	Dir string
	Info
}

// Stack takes an image's layers, lowest first, and returns those to mount, topmost first.
func Stack(layers []Layer) (stack []Layer) {
	for _, l := range slices.Backward(layers) {
		// Overlayfs refuses a repeated directory, and the upper copy does all the lower would.
		if slices.ContainsFunc(stack, func(upper Layer) bool { return upper.Dir == l.Dir }) {
			continue
		}
		stack = append(stack, l)
		if l.Opaque {
			break
		}
	}
	return stack
}

// Repair writes one more layer as a tar archive, if one must go on top of a stack.
//
// Overlayfs shows a directory as the topmost layer has it. So a layer with "tmp/x"
// but no "tmp/" would take the sticky bit and more off /tmp. The repair layer has
// such directories as the image last described them. It also gives an image
// without layers the one lower directory that overlayfs needs.
func Repair(ctx context.Context, stack []Layer, to io.Writer) (needed bool, err error) {
	var root mergedDir
	for _, l := range stack {
		if err := ctx.Err(); err != nil {
			return false, err
		}
		root.copies = append(root.copies, dirCopy{l.Dir, l.impliedTree()})
	}
	r := repair{archive: tar.NewWriter(to)}
	if err := r.visit(ctx, root); err != nil {
		return false, err
	}
	if !r.needed && len(stack) > 0 {
		return false, nil
	}
	return true, r.archive.Close()
}

type repair struct {
	archive *tar.Writer
	pending []mergedDir // on the way to the one being visited, and not in the archive yet
	needed  bool
}

// visit writes the directories beneath dir that a mere implication covers, and their parents.
func (r *repair) visit(ctx context.Context, dir mergedDir) error {
	if len(dir.copies) < 2 {
		return nil // nothing is covered from here on
	}
	for _, base := range dir.suspects() {
		if err := ctx.Err(); err != nil {
			return err
		}
		child := dir.child(base)
		r.pending = append(r.pending, child)
		if child.describer() > 0 {
			if err := r.flush(ctx); err != nil {
				return err
			}
		}
		if err := r.visit(ctx, child); err != nil {
			return err
		}
		r.pending = r.pending[:max(0, len(r.pending)-1)]
	}
	return nil
}

func (r *repair) flush(ctx context.Context) error {
	for _, dir := range r.pending {
		if err := ctx.Err(); err != nil {
			return err
		}
		hdr, err := dirHeader(dir.copies[dir.describer()].layer+dir.name, dir.name[1:])
		if err != nil {
			return err
		}
		if err := r.archive.WriteHeader(hdr); err != nil {
			return err
		}
	}
	r.pending, r.needed = nil, true
	return nil
}

// mergedDir is a directory as overlayfs makes it up.
type mergedDir struct {
	name   string    // absolute, but empty for the root
	copies []dirCopy // topmost first
}

type dirCopy struct {
	layer string
	tree  *dirTree // nil if the layer implies nothing at or beneath the directory
}

// suspects lists the children at or beneath which a layer implies a directory.
func (d mergedDir) suspects() []string {
	var names []string
	for _, c := range d.copies[:len(d.copies)-1] { // the lowest covers nothing
		if c.tree != nil {
			names = slices.AppendSeq(names, maps.Keys(c.tree.below))
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// child descends by one element, and so never through a symbolic link.
func (d mergedDir) child(base string) mergedDir {
	child := mergedDir{name: d.name + "/" + base}
	for _, c := range d.copies {
		info, err := os.Lstat(c.layer + child.name)
		if err != nil {
			continue
		}
		if !info.IsDir() {
			break
		}
		child.copies = append(child.copies, dirCopy{c.layer, c.tree.child(base)})
		if isOpaque(c.layer + child.name) {
			break
		}
	}
	return child
}

// describer returns the index of the topmost copy that had an entry, else of the topmost.
func (d mergedDir) describer() int {
	return max(0, slices.IndexFunc(d.copies, func(c dirCopy) bool { return !c.tree.isImplied() }))
}
