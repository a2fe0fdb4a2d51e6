package image

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"podns/internal/final"

	"golang.org/x/sys/unix"
)

func TestDeepLayerHasASmallRecordAndIsRepaired(t *testing.T) {
	s, r := newStore(t, Options{}), newRegistry(t)
	deep := strings.Repeat("d/", 900)
	served := imageOf(
		tarOf(dir(deep).owned(0o1777, 7, 7), dir(deep+"\xff").owned(0o700, 8, 8), dir("\xfe").owned(0o700, 9, 9)),
		tarOf(file(deep+"\xff/f", "x"), file("\xfe/f", "x")),
	)
	// The upper layer is stacked from its record, as it is when another image has brought it.
	acquire(t, s, "", Request{Ref: r.push("upper:1", testImage{served.diffIDs[1:], served.blobs[1:], "{}"})})
	if size := must(os.Stat(s.layerDir(served.diffIDs[1].String()) + recordSuffix)).Size(); size > 900*64 {
		t.Errorf("the record of 900 directories has %d bytes", size)
	}
	files := tree(t, mount(t, acquire(t, s, "", Request{Ref: r.push("a:1", served)})))
	equal(t, "deep directory", files[deep[:len(deep)-1]], "1777 7:7 dir")
	equal(t, "deep directory whose name is not UTF-8", files[deep+"\xff"], "700 8:8 dir")
	equal(t, "directory whose name is not UTF-8", files["\xfe"], "700 9:9 dir")
}

func TestPathsHaveALimit(t *testing.T) {
	deep, long := strings.Repeat("d/", 600), strings.Repeat(strings.Repeat("n", 199)+"/", 10)
	for name, c := range map[string]struct {
		entries []entry
		refusal string
	}{
		"deep":            {[]entry{file(deep+deep+"f", "")}, "more than 1024 levels"},
		"deep by a link":  {[]entry{symlink("l", deep), file("l/"+deep+"f", "")}, "more than 1024 levels"},
		"long":            {[]entry{file(long+long+"f", "")}, "more than 3840 bytes"},
		"long by a link":  {[]entry{symlink("l", long), file("l/"+long+"f", "")}, "more than 3840 bytes"},
		"long hard link":  {[]entry{hardlink("l", long+long+"f")}, "more than 3840 bytes"},
		"links that roam": {[]entry{symlink("a", strings.Repeat("x/../", 800)), file("a/a/a/f", "")}, "more than 1024 levels"},
	} {
		t.Run(name, func(t *testing.T) {
			s, r := newStore(t, Options{}), newRegistry(t)
			err := refusal(t, s, Request{Ref: r.push("a:1", imageOf(tarOf(c.entries...)))}, c.refusal)
			equal(t, "final", final.Is(err), true)
			wantEmpty(t, s)
		})
	}
}

func TestDeepLayersGoWithFewDescriptors(t *testing.T) {
	s, r := newStore(t, Options{}), newRegistry(t)
	deep := file(strings.Repeat("d/", 300)+"f", "")
	var usual syscall.Rlimit
	check(t, syscall.Getrlimit(unix.RLIMIT_NOFILE, &usual))
	check(t, syscall.Setrlimit(unix.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 200, Max: usual.Max}))
	defer func() { check(t, syscall.Setrlimit(unix.RLIMIT_NOFILE, &usual)) }()

	wantRefusal(t, s, Request{Ref: r.push("failed:1", imageOf(tarOf(deep, file("../f", ""))))}, "leads out")
	wantEmpty(t, s)
	acquire(t, s, "", Request{Ref: r.push("replaced:1", imageOf(tarOf(deep, file("d", ""), deep.named("e/"), hardlink("e", "d"))))})
	acquire(t, s, "", Request{Ref: r.push("stored:1", imageOf(tarOf(deep)))})
	collect(t, s, 0)
	wantEmpty(t, s)
}

func (e entry) named(prefix string) entry {
	e.Name = prefix + e.Name
	return e
}

func TestHolesStayHoles(t *testing.T) {
	const size, middle = 32 << 20, 16<<20 + 4090
	source := must(os.Create(tmpfs(t, "") + "/sparse"))
	must(source.WriteAt([]byte("across two blocks"), middle))
	check(t, source.Truncate(size))
	want := must(io.ReadAll(source))
	check(t, source.Close())
	for name, flags := range map[string][]string{
		"GNU":      {"--sparse", "--format=gnu"},
		"PAX":      {"--sparse", "--format=pax"},
		"as zeros": nil,
	} {
		t.Run(name, func(t *testing.T) {
			s, r := newStore(t, Options{}), newRegistry(t)
			archive := must(exec.Command("tar", append(flags, "--create", "--transform=s,.*/,,", source.Name())...).Output())
			img := imageOf()
			img.diffIDs, img.blobs = append(img.diffIDs, digestOf(archive)), [][]byte{archive}
			path := acquire(t, s, "", Request{Ref: r.push("a:1", img)}).Layers[0] + "/sparse"
			equal(t, "same content", bytes.Equal(must(os.ReadFile(path)), want), true)
			equal(t, "bytes on disk", must(os.Stat(path)).Sys().(*syscall.Stat_t).Blocks*512, int64(2*os.Getpagesize()))
		})
	}
}

// withLongWindow is an image whose layer asks for the most memory that zstd may have.
func withLongWindow(archive []byte) testImage {
	cmd := exec.Command("zstd", "--long", "-1")
	cmd.Stdin = bytes.NewReader(archive)
	img := imageOf()
	img.diffIDs, img.blobs = append(img.diffIDs, digestOf(archive)), [][]byte{must(cmd.Output())}
	return img
}

func TestStalledDownloadsHoldNoDecoder(t *testing.T) {
	s, slow, r := newStore(t, Options{}), newRegistry(t), newRegistry(t)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	var stalled []<-chan error
	for i := range 4 {
		img := withLongWindow(tarOf(file("f", strconv.Itoa(i))))
		slow.intercept(func(w http.ResponseWriter, req *http.Request) bool {
			if !asksFor(req, img.blobs[0]) {
				return false
			}
			must(w.Write(img.blobs[0][:len(img.blobs[0])-1]))
			w.(http.Flusher).Flush()
			<-req.Context().Done()
			return true
		})
		arrived, done := make(chan Progress, 100), make(chan error, 1)
		req := Request{Ref: slow.push(fmt.Sprint("a:", i), img), Progress: func(p Progress) { arrived <- p }}
		go func() {
			_, err := s.Acquire(ctx, "", req)
			done <- err
		}()
		await(t, "the first bytes", func() bool { return len(arrived) > 0 })
		stalled = append(stalled, done)
	}
	quick := acquire(t, s, "", Request{Ref: r.push("a:1", withLongWindow(tarOf(file("f", "quick"))))})
	equal(t, "content", fileOf(t, quick, "f"), "quick")
	cancel()
	for _, done := range stalled {
		wantError(t, <-done, "canceled")
	}
}

func TestMaxSizeBoundsADownloadThatIsKeptOnDisk(t *testing.T) {
	s, r := newStore(t, Options{MaxSize: 1 << 20}), newRegistry(t)
	img := withLongWindow(tarOf(file("f", "")))
	const skip16MiB = "\x50\x2a\x4d\x18\x00\x00\x00\x01"
	img.blobs[0] = append(append(img.blobs[0], skip16MiB...), make([]byte, 16<<20)...)
	wantRefusal(t, s, Request{Ref: r.push("a:1", img)}, "max_size")
	wantRefusal(t, s, Request{Ref: "a:1", Archive: archiveFile(t, img.blobs[0])}, "max_size")
}

func BenchmarkDeepLayer(b *testing.B) {
	ref := newRegistry(b).push("a:1", imageOf(tarOf(file(strings.Repeat("d/", 900)+"f", ""))))
	for b.Loop() {
		acquire(b, newStore(b, Options{}), "", Request{Ref: ref})
	}
}

// BenchmarkTenLongWindows reports the peak memory of the process, so run it alone.
func BenchmarkTenLongWindows(b *testing.B) {
	r := newRegistry(b)
	for i := range 10 {
		script := fmt.Sprintf("yes %d | head -c 200M >f; tar -cf t f; sha256sum t >&2; zstd --long -1 <t", i)
		var sum strings.Builder
		cmd := exec.Command("sh", "-ec", script)
		cmd.Dir, cmd.Stderr = b.TempDir(), &sum
		img := saying("")
		img.blobs[0] = must(cmd.Output())
		img.diffIDs[0].Hex = strings.Fields(sum.String())[0]
		check(b, os.RemoveAll(cmd.Dir))
		r.push(fmt.Sprint("a:", i), img)
	}
	for b.Loop() {
		s := must(Open(b.TempDir(), Options{}))
		var pulls []<-chan error
		for i := range 10 {
			pulls = append(pulls, start(b.Context(), s, "", fmt.Sprint(r.host(), "/a:", i)))
		}
		for _, done := range pulls {
			check(b, <-done)
		}
	}
	var usage unix.Rusage
	check(b, unix.Getrusage(unix.RUSAGE_SELF, &usage))
	b.ReportMetric(float64(usage.Maxrss>>10), "peak-MiB")
}
