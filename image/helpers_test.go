package image

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/types"
	"golang.org/x/sys/unix"

	"podns/image/registry"
	"podns/test/testenv"
)

func TestMain(m *testing.M) {
	registry.Backoff = []time.Duration{time.Millisecond, time.Millisecond, time.Millisecond}
	os.Exit(m.Run())
}

func check(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

// must is for steps of a test's setup that have no reason to fail.
func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func equal[T any](tb testing.TB, what string, got, want T) {
	tb.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		tb.Errorf("%s (-want +got):\n%s", what, diff)
	}
}

func wantError(tb testing.TB, err error, parts ...string) {
	tb.Helper()
	if err == nil {
		tb.Fatalf("no error, want one with %q", parts)
	}
	for _, part := range parts {
		if !strings.Contains(err.Error(), part) {
			tb.Errorf("error lacks %q: %v", part, err)
		}
	}
}

// tmpfs spares the tests from syncing a disk that others are writing to.
func tmpfs(tb testing.TB, options string) string {
	tb.Helper()
	testenv.Root(tb)
	dir := must(os.MkdirTemp("", "image")) // TempDir's name can have commas, which overlayfs splits at
	check(tb, unix.Mount("tmpfs", dir, "tmpfs", 0, options))
	tb.Cleanup(func() { check(tb, errors.Join(unix.Unmount(dir, unix.MNT_DETACH), os.Remove(dir))) })
	return dir
}

func newStore(tb testing.TB, opts Options) *Store {
	tb.Helper()
	return must(Open(tmpfs(tb, ""), opts))
}

func acquire(tb testing.TB, s *Store, holder string, req Request) *Image {
	tb.Helper()
	img, err := s.Acquire(tb.Context(), holder, req)
	check(tb, err)
	return img
}

func refusal(tb testing.TB, s *Store, req Request, parts ...string) error {
	tb.Helper()
	_, err := s.Acquire(tb.Context(), "refused", req)
	wantError(tb, err, parts...)
	return err
}

func wantRefusal(tb testing.TB, s *Store, req Request, parts ...string) {
	tb.Helper()
	_ = refusal(tb, s, req, parts...)
}

// mount mounts an image as a task gets it.
func mount(tb testing.TB, img *Image) string {
	tb.Helper()
	dir := tmpfs(tb, "")
	for _, name := range []string{"upper", "work", "root"} {
		check(tb, os.Mkdir(filepath.Join(dir, name), 0o755))
	}
	var lower []string
	for _, l := range img.Layers {
		lower = append(lower, filepath.Base(l))
	}
	options := fmt.Sprintf("lowerdir=%s,upperdir=%s/upper,workdir=%s/work", strings.Join(lower, ":"), dir, dir)
	back := must(os.Getwd())
	check(tb, os.Chdir(filepath.Dir(img.Layers[0])))
	err := unix.Mount("overlay", dir+"/root", "overlay", 0, options)
	check(tb, os.Chdir(back))
	check(tb, err)
	return dir + "/root"
}

func fileOf(tb testing.TB, img *Image, name string) string {
	tb.Helper()
	data, err := os.ReadFile(filepath.Join(mount(tb, img), name))
	check(tb, err)
	return string(data)
}

// tree describes everything below root, one line for each path.
func tree(tb testing.TB, root string) map[string]string {
	tb.Helper()
	lines := map[string]string{}
	check(tb, filepath.Walk(root, func(path string, info fs.FileInfo, err error) error {
		if err != nil || path == root {
			return err
		}
		stat := info.Sys().(*syscall.Stat_t)
		line := fmt.Sprintf("%o %d:%d", stat.Mode&0o7777, stat.Uid, stat.Gid)
		switch mode := info.Mode(); {
		case mode.IsDir():
			line += " dir"
		case mode.IsRegular():
			line += " " + string(must(os.ReadFile(path)))
			if stat.Nlink > 1 {
				line += fmt.Sprintf(" links=%d", stat.Nlink)
			}
		case mode&fs.ModeSymlink != 0:
			line += " -> " + must(os.Readlink(path))
		default:
			line += fmt.Sprintf(" %s %d,%d", strings.Trim(mode.Type().String(), "-"), unix.Major(stat.Rdev), unix.Minor(stat.Rdev))
		}
		buffer := make([]byte, 1024)
		for name := range strings.SplitSeq(string(buffer[:must(unix.Llistxattr(path, buffer))]), "\x00") {
			if name != "" && name != "security.selinux" {
				line += fmt.Sprintf(" %s=%q", name, buffer[:must(unix.Lgetxattr(path, name, buffer))])
			}
		}
		lines[path[len(root)+1:]] = line
		return nil
	}))
	return lines
}

// wantEmpty checks that a store holds nothing at all.
func wantEmpty(tb testing.TB, s *Store) {
	tb.Helper()
	equal(tb, "left in the store", must(filepath.Glob(s.dir+"/*/*")), nil)
}

type entry struct {
	tar.Header
	body string
}

func file(name, body string) entry {
	return entry{tar.Header{Typeflag: tar.TypeReg, Name: name, Mode: 0o644, Size: int64(len(body))}, body}
}

func dir(name string) entry {
	return entry{Header: tar.Header{Typeflag: tar.TypeDir, Name: name, Mode: 0o755}}
}

func symlink(name, target string) entry {
	return entry{Header: tar.Header{Typeflag: tar.TypeSymlink, Name: name, Linkname: target}}
}

func hardlink(name, target string) entry {
	return entry{Header: tar.Header{Typeflag: tar.TypeLink, Name: name, Linkname: target, Mode: 0o644}}
}

func (e entry) owned(mode int64, uid, gid int) entry {
	e.Mode, e.Uid, e.Gid = mode, uid, gid
	return e
}

func (e entry) xattr(name, value string) entry {
	e.PAXRecords = map[string]string{"SCHILY.xattr." + name: value}
	return e
}

func tarOf(entries ...entry) []byte {
	var out bytes.Buffer
	w := tar.NewWriter(&out)
	for _, e := range entries {
		must(0, w.WriteHeader(&e.Header))
		must(io.WriteString(w, e.body))
	}
	must(0, w.Close())
	return out.Bytes()
}

func gzipped(data []byte) []byte {
	var out bytes.Buffer
	w := must(gzip.NewWriterLevel(&out, gzip.BestSpeed))
	must(w.Write(data))
	must(0, w.Close())
	return out.Bytes()
}

// testImage is an image in parts, which a test can falsify before it is served.
type testImage struct {
	diffIDs []v1.Hash
	blobs   [][]byte
	config  string // the "config" object
}

func imageOf(layers ...[]byte) testImage {
	img := testImage{config: "{}"}
	for _, l := range layers {
		img.diffIDs = append(img.diffIDs, digestOf(l))
		img.blobs = append(img.blobs, gzipped(l))
	}
	return img
}

// saying is an image whose file "f" has the given content.
func saying(text string) testImage { return imageOf(tarOf(file("f", text))) }

func (i testImage) configFile() []byte {
	return fmt.Appendf(nil, `{"os":"linux","architecture":%q,"config":%s,"rootfs":{"type":"layers","diff_ids":%s}}`,
		runtime.GOARCH, i.config, must(json.Marshal(i.diffIDs)))
}

func describe(kind types.MediaType, data []byte) v1.Descriptor {
	return v1.Descriptor{MediaType: kind, Digest: digestOf(data), Size: int64(len(data))}
}

func (i testImage) manifest() []byte {
	m := v1.Manifest{SchemaVersion: 2, MediaType: types.OCIManifestSchema1, Config: describe(types.OCIConfigJSON, i.configFile())}
	for _, b := range i.blobs {
		m.Layers = append(m.Layers, describe(types.OCILayer, b))
	}
	return must(json.Marshal(m))
}

// savedAs returns the image as "docker save" writes it.
func (i testImage) savedAs(tag string) []byte {
	entries, names := []entry{file("config.json", string(i.configFile()))}, []string{}
	for n, b := range i.blobs {
		names = append(names, fmt.Sprintf("%d/layer.tar", n))
		entries = append(entries, file(names[n], string(b)))
	}
	list := fmt.Sprintf(`[{"Config":"config.json","RepoTags":[%q],"Layers":%s}]`, tag, must(json.Marshal(names)))
	return tarOf(append(entries, file("manifest.json", list))...)
}

func writeFile(tb testing.TB, path string, data []byte, mode fs.FileMode) string {
	tb.Helper()
	check(tb, os.MkdirAll(filepath.Dir(path), 0o755))
	check(tb, os.WriteFile(path, data, mode))
	return path
}

func open(tb testing.TB, path string) *os.File {
	tb.Helper()
	f := must(os.Open(path))
	tb.Cleanup(func() { check(tb, f.Close()) })
	return f
}

func archiveFile(tb testing.TB, data []byte) *os.File {
	tb.Helper()
	return open(tb, writeFile(tb, filepath.Join(tb.TempDir(), "archive"), data, 0o600))
}
