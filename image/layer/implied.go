package layer

import (
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"
	"unicode/utf8"
)

const (
	// maxImplied bounds the memory that a layer's implied directories take.
	maxImplied = 200_000
	// maxSpelled is the longest name that a record spells out.
	maxSpelled = 256
)

var errTooManyImplied = fmt.Errorf("more than %d directories have no entry of their own, or lead to one that has none; "+
	"build the layer with a tool that lists directories", maxImplied)

// A dirTree holds a layer's implied directories and their parents. It takes room for
// the last element of each, where a list of names would grow with the square of the depth.
type dirTree struct {
	implied bool
	below   map[string]*dirTree
}

// child returns nil if the tree, which may be nil too, lacks the name.
func (t *dirTree) child(base string) *dirTree {
	if t == nil {
		return nil
	}
	return t.below[base]
}

func (t *dirTree) isImplied() bool { return t != nil && t.implied }

// grow returns a child, which it adds if need be.
func (t *dirTree) grow(base string) (child *dirTree, added bool) {
	if child = t.below[base]; child != nil {
		return child, false
	}
	if t.below == nil {
		t.below = map[string]*dirTree{}
	}
	child = &dirTree{}
	t.below[strings.Clone(base)] = child // or it would keep the whole name alive
	return child, true
}

// mark notes that an absolute name is implied, and returns by how much the tree grew.
func (t *dirTree) mark(name string) (grown int) {
	for base := range strings.SplitSeq(strings.TrimPrefix(name, "/"), "/") {
		var added bool
		if t, added = t.grow(base); added {
			grown++
		}
	}
	t.implied = true
	return grown
}

// unmark notes that an absolute name has an entry.
func (t *dirTree) unmark(name string) {
	for base := range strings.SplitSeq(strings.TrimPrefix(name, "/"), "/") {
		if t = t.child(base); t == nil {
			return
		}
	}
	t.implied = false
}

// lists returns the tree as [Info] keeps it.
func (t *dirTree) lists() (names []string, steps [][]byte) {
	var (
		way   []string // from where the last step ended
		visit func(t *dirTree, dir string)
	)
	visit = func(t *dirTree, dir string) {
		for _, base := range slices.Sorted(maps.Keys(t.below)) {
			child, name := t.below[base], dir+"/"+base
			way = append(way, base)
			switch {
			case !child.implied:
			case len(name) <= maxSpelled && utf8.ValidString(name):
				names = append(names, name)
			default:
				steps, way = append(steps, []byte(path.Join(way...))), nil
			}
			visit(child, name)
			if last := len(way) - 1; last >= 0 && way[last] == base {
				way = way[:last]
			} else {
				way = append(way, "..")
			}
		}
	}
	visit(t, "")
	slices.Sort(names)
	return names, steps
}

// impliedTree undoes [dirTree.lists].
func (i Info) impliedTree() *dirTree {
	root := &dirTree{}
	for _, name := range i.Implied {
		root.mark(name)
	}
	trail := []*dirTree{root}
	for _, step := range i.ImpliedSteps {
		for base := range strings.SplitSeq(string(step), "/") {
			if base == ".." {
				trail = trail[:max(1, len(trail)-1)]
			} else {
				child, _ := trail[len(trail)-1].grow(base)
				trail = append(trail, child)
			}
		}
		trail[len(trail)-1].implied = true
	}
	return root
}
