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

	"podns/test/testenv"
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

// filler is an endless stream whose content does not matter.
type filler struct{}

func (filler) Read(p []byte) (int, error) { return len(p), nil }

func TestSkippedDataHasALimit(t *testing.T) {
	testenv.Root(t)
	const size = 4 << 30
	var header bytes.Buffer
	testenv.Must(t, tar.NewWriter(&header).WriteHeader(&tar.Header{Name: aufsPrefix + "skipped", Size: size}))
	_, err := Unpack(t.Context(), io.MultiReader(&header, io.LimitReader(filler{}, size)), t.TempDir()+"/layer", unlimited)
	if err == nil || !strings.Contains(err.Error(), "more than 4 GiB of tar headers") {
		t.Errorf("got %v, want a refusal", err)
	}
}

func TestHeadersAreOverheadAndContentIsNot(t *testing.T) {
	const limit = 32 << 10
	archive := func(hdr tar.Header) []byte {
		var b bytes.Buffer
		w := tar.NewWriter(&b)
		testenv.Must(t, w.WriteHeader(&hdr))
		_, err := w.Write(make([]byte, hdr.Size))
		testenv.Must(t, errors.Join(err, w.Flush()))
		return b.Bytes()
	}
	comment := map[string]string{"comment": strings.Repeat("a", limit/4)}
	extended := archive(tar.Header{Name: "f", PAXRecords: comment})
	for name, c := range map[string]struct {
		part []byte
		want error
	}{
		"global headers":            {archive(tar.Header{Typeflag: tar.TypeXGlobalHeader, PAXRecords: comment}), errTooMuchOverhead},
		"extended headers":          {extended, errTooMuchOverhead},
		"extended headers, no file": {extended[:len(extended)-512], errTooMuchOverhead},
		"content":                   {archive(tar.Header{Name: "f", Size: 2 * limit}), io.EOF},
	} {
		entries := newEntryReader(bytes.NewReader(bytes.Repeat(c.part, 5)), limit)
		var err error
		for err == nil {
			if _, err = entries.Next(); err == nil {
				_, err = io.Copy(io.Discard, entries)
			}
		}
		if !errors.Is(err, c.want) {
			t.Errorf("%s: got %v, want %v", name, err, c.want)
		}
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
