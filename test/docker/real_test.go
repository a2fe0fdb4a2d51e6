//go:build e2e

package docker

import (
	"archive/tar"
	"compress/gzip"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/stream"
	"github.com/google/go-containerregistry/pkg/v1/types"
	"golang.org/x/sys/unix"

	"podns/test/cluster"
	"podns/test/images"
	"podns/test/testenv"
)

func TestTaskSeesWhatBuildahShows(t *testing.T) {
	node, registry := onNode(t)
	base := registry.Push(t, "base:1", images.Shell(t, images.Programs(t, "setcap"), images.Layer{
		"/list": {Content: compile(t, "list.c"), Mode: 0o755},
	}))
	const dir = "/opt/nomad/buildah"
	recipe, err := os.ReadFile("testdata/Containerfile")
	testenv.Must(t, err)
	node.WriteFile(t, dir+"/context/Containerfile", string(recipe))
	node.WriteFile(t, dir+"/context/noted", "")
	testenv.Must(t, unix.Setxattr(node.Path(dir+"/context/noted"), "user.note", []byte("a\x00b"), 0))

	image := registry.Host + "/built:1"
	want := node.Sh(t, fmt.Sprintf(`
		buildah() { command buildah --root %[1]s/storage --runroot %[1]s/run --storage-driver overlay "$@"; }
		export BUILDAH_ISOLATION=chroot
		buildah build --quiet --layers --tls-verify=false --from %[2]s --tag %[3]s %[1]s/context >&2
		buildah push --quiet --tls-verify=false %[3]s
		buildah run $(buildah from --pull=never %[3]s) /list /tree`, dir, base, image))
	testenv.WantContains(t, want, "security.capability=", "user.note=610062", "mode=106755 owner=0:42", "links=2")

	got := run(t, node, task(image, idle)).WaitRunning(t).Sh(t, "main", "/list /tree")
	sorted := func(text string) []string { return slices.Sorted(strings.SplitSeq(text, "\n")) }
	if diff := cmp.Diff(sorted(want), sorted(got)); diff != "" {
		t.Errorf("the files differ (-buildah +podns):\n%s", diff)
	}
}

// The gibibyte is one large file and many small ones, none of which can be compressed.
const (
	largeSize             = 896 << 20
	smallSize, smallFiles = 32 << 10, 4 << 10
)

func writeGibibyte(to io.Writer) error {
	archive, noise := tar.NewWriter(to), rand.NewChaCha8([32]byte{})
	add := func(name string, size int64) error {
		err := archive.WriteHeader(&tar.Header{Name: name, Size: size, Mode: 0o644})
		if err == nil {
			_, err = io.CopyN(archive, noise, size)
		}
		return err
	}
	for i := range smallFiles {
		if err := add("small/"+strconv.Itoa(i), smallSize); err != nil {
			return err
		}
	}
	if err := add("large", largeSize); err != nil {
		return err
	}
	return archive.Close()
}

// waitWhilePulling waits for as long as a pending task reports progress, which it does every minute.
func waitWhilePulling(t *testing.T, alloc *cluster.Alloc, task string) {
	t.Helper()
	for last, pending := int64(0), true; pending; {
		testenv.Eventually(t, func() error {
			state := alloc.Info(t).TaskStates[task]
			if state == nil || len(state.Events) == 0 || state.Events[len(state.Events)-1].Time == last {
				return fmt.Errorf("task %q reports no progress", task)
			}
			last, pending = state.Events[len(state.Events)-1].Time, state.State == "pending" && state.Restarts == 0
			return nil
		})
	}
}

func TestDriverPullsAGibibyteInUnder100MiB(t *testing.T) {
	t.Parallel()
	node := cluster.NewNode(t, defaultNode)
	registry := images.Serve(t, node)
	ref, err := name.ParseReference(registry.Push(t, "large:base", images.Shell(t)))
	testenv.Must(t, err)
	base, err := remote.Image(ref, remote.WithTransport(registry.Transport))
	testenv.Must(t, err)
	content, w := io.Pipe()
	go func() { w.CloseWithError(writeGibibyte(w)) }()
	large, err := mutate.AppendLayers(base, stream.NewLayer(content, stream.WithCompressionLevel(gzip.NoCompression), stream.WithMediaType(types.OCILayer)))
	testenv.Must(t, err)

	want := cluster.Probe{"stat -c %s /large": strconv.Itoa(largeSize), "ls /small | wc -l": strconv.Itoa(smallFiles)}
	alloc := run(t, node, task(registry.PushBuilt(t, "large:1", large), want.Script()))
	waitWhilePulling(t, alloc, "main")
	want.Check(t, alloc, "main")

	peakKiB, err := strconv.Atoi(node.Sh(t, fmt.Sprintf("awk '/^VmHWM/ { print $2 }' /proc/%d/status", node.PID(t, cluster.PluginDir+"/podns"))))
	testenv.Must(t, err)
	t.Logf("the driver's peak resident memory was %d MiB", peakKiB>>10)
	if peakKiB >= 100<<10 {
		t.Error("that is not under 100 MiB")
	}
}
