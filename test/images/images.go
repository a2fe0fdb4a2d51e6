// Package images builds container images for tests from the programs that the machine
// has installed, and serves them from the reference registry on a node's loopback.
//
//	registry := images.Serve(t, node)
//	name := registry.Push(t, "redis:1", images.Image{
//		Layers: []images.Layer{images.Busybox(t), images.Programs(t, "redis-server")},
//		Config: images.Config{Cmd: []string{"redis-server"}},
//	})
package images

import (
	"archive/tar"
	"bytes"
	"io"
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/static"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"podns/test/testenv"
)

// Config holds an image's Entrypoint, Cmd, User, Env and so on.
type Config = v1.Config

// An Image is its layers, lowest first, and its config.
type Image struct {
	Layers []Layer
	Config Config
}

// A Layer maps absolute paths to files. Directories above them need no entry.
type Layer map[string]File

// A File is an entry of a layer. The zero value is an empty file of root's.
type File struct {
	Content  string
	Link     string // makes it a symbolic link to this
	Dir      bool
	Mode     int64 // as for chmod; if 0, then 0644, or 0755 for a directory
	UID, GID int
	Xattrs   map[string]string
}

// Script is an executable shell script.
func Script(text string) File { return File{Content: "#!/bin/sh\n" + text + "\n", Mode: 0o755} }

// Shell is an image of [Busybox] with more layers on top, whose command is sh.
func Shell(tb testing.TB, layers ...Layer) Image {
	tb.Helper()
	return Image{Layers: append([]Layer{Busybox(tb)}, layers...), Config: Config{Cmd: []string{"sh"}}}
}

// Busybox is a layer with busybox's commands in /bin, a /tmp, and the users root and
// nobody. That busybox prefers its own commands to programs of the same name on PATH.
func Busybox(tb testing.TB) Layer {
	tb.Helper()
	layer := Layer{
		"/etc/passwd": {Content: "root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/nonexistent:/bin/false\n"},
		"/etc/group":  {Content: "root:x:0:\nnogroup:x:65534:\n"},
		"/root":       {Dir: true, Mode: 0o700},
		"/tmp":        {Dir: true, Mode: 0o1777},
	}
	for command := range strings.FieldsSeq(testenv.Run(tb, "busybox", "--list")) {
		layer["/bin/"+command] = File{Link: "busybox"}
	}
	layer["/bin/busybox"] = hostFile(tb, lookPath(tb, "busybox"))
	return layer
}

var library = regexp.MustCompile(`(/\S+) \(0x`)

// Programs is a layer with programs from PATH in /usr/bin, and the libraries they link.
func Programs(tb testing.TB, names ...string) Layer {
	tb.Helper()
	layer := Layer{}
	for _, name := range names {
		path := lookPath(tb, name)
		layer["/usr/bin/"+filepath.Base(name)] = hostFile(tb, path)
		linked, _ := exec.Command("ldd", path).Output() // it fails for a static program
		for _, match := range library.FindAllStringSubmatch(string(linked), -1) {
			layer[match[1]] = hostFile(tb, match[1])
		}
	}
	return layer
}

// HostFiles is a layer with the machine's files of these names, and all beneath them.
func HostFiles(tb testing.TB, paths ...string) Layer {
	tb.Helper()
	layer := Layer{}
	for _, root := range paths {
		testenv.Must(tb, filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
			if err == nil && !entry.IsDir() {
				layer[path] = hostFile(tb, path)
			}
			return err
		}))
	}
	return layer
}

func lookPath(tb testing.TB, name string) string {
	tb.Helper()
	path, err := exec.LookPath(name)
	testenv.Must(tb, err)
	return path
}

func hostFile(tb testing.TB, path string) File {
	tb.Helper()
	info, err := os.Stat(path)
	testenv.Must(tb, err)
	content, err := os.ReadFile(path)
	testenv.Must(tb, err)
	return File{Content: string(content), Mode: int64(info.Mode().Perm())}
}

// Save writes the image to a file, as "docker save" would.
func (img Image) Save(tb testing.TB, path, tag string) {
	tb.Helper()
	ref, err := name.NewTag(tag)
	testenv.Must(tb, err)
	testenv.Must(tb, tarball.WriteToFile(path, ref, img.build(tb)))
}

// build leaves the layers uncompressed, which spares the tests some seconds.
func (img Image) build(tb testing.TB) v1.Image {
	tb.Helper()
	built, err := mutate.ConfigFile(mutate.MediaType(empty.Image, types.OCIManifestSchema1), &v1.ConfigFile{
		OS: "linux", Architecture: runtime.GOARCH, Config: img.Config, RootFS: v1.RootFS{Type: "layers"},
	})
	testenv.Must(tb, err)
	for _, layer := range img.Layers {
		built, err = mutate.AppendLayers(built, static.NewLayer(layer.tar(tb), types.OCIUncompressedLayer))
		testenv.Must(tb, err)
	}
	return mutate.ConfigMediaType(built, types.OCIConfigJSON)
}

// tar returns the same bytes for the same files, so that images share the layer.
func (l Layer) tar(tb testing.TB) []byte {
	tb.Helper()
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	for _, path := range slices.Sorted(maps.Keys(l)) {
		testenv.Must(tb, w.WriteHeader(l[path].header(path)))
		_, err := io.WriteString(w, l[path].Content)
		testenv.Must(tb, err)
	}
	testenv.Must(tb, w.Close())
	return archive.Bytes()
}

func (f File) header(path string) *tar.Header {
	h := &tar.Header{
		Name: strings.TrimPrefix(path, "/"), Linkname: f.Link, Size: int64(len(f.Content)),
		Mode: 0o644, Uid: f.UID, Gid: f.GID, PAXRecords: map[string]string{},
	}
	switch {
	case f.Dir:
		h.Typeflag, h.Mode = tar.TypeDir, 0o755
	case f.Link != "":
		h.Typeflag = tar.TypeSymlink
	}
	if f.Mode != 0 {
		h.Mode = f.Mode
	}
	for name, value := range f.Xattrs {
		h.PAXRecords["SCHILY.xattr."+name] = value
	}
	return h
}
