package layer

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"podns/internal/testenv"
)

func unlimited(int64) error { return nil }

// countdown is a context that ends once it has been consulted often enough.
type countdown struct {
	context.Context
	left int
}

func (c *countdown) Err() error {
	if c.left--; c.left < 0 {
		return context.Canceled
	}
	return nil
}

func TestOneEntryIsCancellable(t *testing.T) {
	testenv.Root(t)
	dir := t.TempDir()
	testenv.Run(t, "sh", "-ec", `cd "$0"; truncate -s 1G f; tar --sparse -cf sparse.tar f`, dir)
	sparse, err := os.ReadFile(dir + "/sparse.tar")
	testenv.Must(t, err)
	for name, archive := range map[string]io.Reader{
		"deep":   archiveOf("0 " + strings.Repeat("d/", 100) + "f"),
		"sparse": bytes.NewReader(sparse),
	} {
		if _, err := Unpack(&countdown{t.Context(), 10}, archive, filepath.Join(dir, name), unlimited); !errors.Is(err, context.Canceled) {
			t.Errorf("%s: got %v, want a cancellation", name, err)
		}
	}
}

func TestRepairTakesAFewStepsForEachDirectory(t *testing.T) {
	testenv.Root(t)
	const depth = 200
	deep := strings.Repeat("d/", depth)
	var layers []Layer
	for _, script := range []string{"5 " + deep, "0 " + deep + "f"} {
		dir := t.TempDir() + "/layer"
		info, err := Unpack(t.Context(), archiveOf(script), dir, unlimited)
		testenv.Must(t, err)
		layers = append(layers, Layer{dir, info})
	}
	if _, err := Repair(&countdown{t.Context(), depth / 2}, Stack(layers), io.Discard); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v, want a cancellation", err)
	}
	if needed, err := Repair(&countdown{t.Context(), 3 * depth}, Stack(layers), io.Discard); !needed || err != nil {
		t.Errorf("got %v, %v, want a repair", needed, err)
	}
}

func TestUncountedWorkHasALimit(t *testing.T) {
	testenv.Root(t)
	root := t.TempDir()
	rootDir, err := os.Open(root)
	testenv.Must(t, err)
	defer rootDir.Close()
	u := unpacker{
		root: root, rootDir: rootDir, cancelled: t.Context().Err, reserve: unlimited, buffer: make([]byte, bufferSize),
		treeSize: maxImplied - 1, holes: maxHoles - blockSize,
	}
	add := func(name string, zeros int64) error {
		return u.add(&tar.Header{Typeflag: tar.TypeReg, Name: name, Size: zeros}, bytes.NewReader(make([]byte, zeros)))
	}
	testenv.Must(t, add("last/f", blockSize))
	if err := add("more/f", 0); !errors.Is(err, errTooManyImplied) {
		t.Errorf("one more directory: %v", err)
	}
	if err := add("last/g", blockSize); !errors.Is(err, errTooManyHoles) {
		t.Errorf("one more hole: %v", err)
	}
}

// FuzzImpliedDirsSurviveTheRecord reads its input as names, in which "L" is a long element.
func FuzzImpliedDirsSurviveTheRecord(f *testing.F) {
	f.Add("a a/b a-b c/d/e")
	f.Add("L/L L/L/a/a/a L/L/b L/L/b/c/d m L/a z/L/L/L \xff a/\xff/a")
	f.Fuzz(func(t *testing.T, script string) {
		var tree dirTree
		for name := range strings.FieldsSeq(script) {
			if name = filepath.Join("/", strings.ReplaceAll(name, "L", strings.Repeat("l", 200))); name != "/" {
				tree.mark(name)
			}
		}
		var info Info
		info.Implied, info.ImpliedSteps = tree.lists()
		if !reflect.DeepEqual(info.impliedTree(), &tree) {
			t.Errorf("%q and %q do not give the tree back", info.Implied, info.ImpliedSteps)
		}
	})
}
