package rmtree_test

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	"podns/internal/rmtree"
	"podns/test/testenv"
)

func wantGone(t *testing.T, path string) {
	t.Helper()
	testenv.Must(t, rmtree.Remove(path))
	if _, err := os.Lstat(path); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("%s is still there: %v", path, err)
	}
}

func TestTreeDeeperThanTheOpenFilesLimitIsRemoved(t *testing.T) {
	tree := t.TempDir()
	testenv.Nest(t, tree, 3000)
	for i := range 600 {
		branch := filepath.Join(tree, fmt.Sprint(i))
		testenv.Must(t, os.Mkdir(branch, 0o755))
		testenv.Nest(t, branch, i%20)
	}
	testenv.LimitOpenFiles(t, 64)
	wantGone(t, tree)
}

func TestLinksAreRemovedAndNotFollowed(t *testing.T) {
	tree, outside := t.TempDir(), t.TempDir()
	testenv.Nest(t, outside, 1)
	for _, name := range []string{"named", "inside"} {
		testenv.Must(t, os.Symlink(outside, filepath.Join(tree, name)))
	}
	wantGone(t, filepath.Join(tree, "named"))
	wantGone(t, tree)
	wantGone(t, tree)
	if left, err := os.ReadDir(outside); len(left) != 2 {
		t.Errorf("the links' target holds %v: %v", left, err)
	}
}
