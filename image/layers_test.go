package image

import (
	"archive/tar"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"podns/internal/final"

	"golang.org/x/sys/unix"
)

// netBindService is a file capability, as setcap stores it.
const netBindService = "\x01\x00\x00\x02\x00\x04\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00"

func TestOddLayers(t *testing.T) {
	const plainDir = "755 0:0 dir"
	type layers = [][]byte
	type files = map[string]string
	for name, c := range map[string]struct {
		layers layers
		want   files
	}{
		"no layers":    {nil, files{}},
		"empty layers": {layers{tarOf(), tarOf(file("a", "1")), nil, tarOf()}, files{"a": "644 0:0 1"}},
		"repeated layer wins at its upper place": {
			layers{tarOf(file("a", "1")), tarOf(file("a", "2"), file("b", "2")), tarOf(file("a", "1"))},
			files{"a": "644 0:0 1", "b": "644 0:0 2"},
		},
		"whiteouts": {
			layers{tarOf(file("a", "1"), file("d/x", "1"), file("keep", "1")), tarOf(file(".wh.a", ""), file(".wh.d", ""))},
			files{"keep": "644 0:0 1"},
		},
		"opaque marker after its siblings": {
			layers{tarOf(file("d/old", "1")), tarOf(dir("d"), file("d/new", "2"), file("d/.wh..wh..opq", ""))},
			files{"d": plainDir, "d/new": "644 0:0 2"},
		},
		"opaque root": {
			layers{tarOf(file("old", "1")), tarOf(file(".wh..wh..opq", ""), file("new", "2"))},
			files{"new": "644 0:0 2"},
		},
		"whiteout spares its own layer": {
			layers{
				tarOf(file("a/old", "1"), file("b/old", "1"), file("c/old", "1"), file("f", "1")),
				tarOf(file(".wh.a", ""), dir("a"), dir("b"), file(".wh.b", ""), file(".wh.c", ""), file("c/new", "2"), file("f", "2"), file(".wh.f", "")),
			},
			files{"a": plainDir, "b": plainDir, "c": plainDir, "c/new": "644 0:0 2", "f": "644 0:0 2"},
		},
		"aufs bookkeeping": {layers{tarOf(dir(".wh..wh.plnk"), file(".wh..wh.plnk/1", ""), file(".wh..wh.aufs", ""))}, files{}},
		"implied parents keep what a lower layer said": {
			layers{
				tarOf(dir("var").owned(0o750, 0, 4), dir("var/tmp").owned(0o1777, 0, 0), dir("home").owned(0o700, 7, 7).xattr("trusted.note", "x")),
				tarOf(file("var/tmp/a", "1"), file("home/sub/b", "2")),
			},
			files{
				"var": "750 0:4 dir", "var/tmp": "1777 0:0 dir", "var/tmp/a": "644 0:0 1",
				"home": `700 7:7 dir trusted.note="x"`, "home/sub": plainDir, "home/sub/b": "644 0:0 2",
			},
		},
		"implied parents do not bring back what was deleted": {
			layers{
				tarOf(dir("a").owned(0o700, 7, 7), dir("b").owned(0o700, 7, 7)),
				tarOf(file(".wh.a", ""), file("b/x", "1")),
				tarOf(file("a/x", "1"), file(".wh.b", "")),
			},
			files{"a": plainDir, "a/x": "644 0:0 1"},
		},
		"repair that equals a layer": {
			layers{tarOf(dir("d").owned(0o700, 1, 1)), tarOf(file("d/x", "1"))},
			files{"d": "700 1:1 dir", "d/x": "644 0:0 1"},
		},
		"implied parent in a setgid directory": {
			layers{tarOf(dir("g").owned(0o2770, 0, 9), file("g/sub/x", "1"))},
			files{"g": "2770 0:9 dir", "g/sub": plainDir, "g/sub/x": "644 0:0 1"},
		},
		"directory after its content": {
			layers{tarOf(dir("d").owned(0o777, 1, 1)), tarOf(file("d/x", "1"), dir("d").owned(0o500, 3, 3))},
			files{"d": "500 3:3 dir", "d/x": "644 0:0 1"},
		},
		"types change": {
			layers{tarOf(file("a/x", "1"), file("b", "1")), tarOf(file("a", "2"), dir("b"), file("c/x", "1"), symlink("c", "a"))},
			files{"a": "644 0:0 2", "b": plainDir, "c": "777 0:0 -> a"},
		},
		"hard links": {
			layers{tarOf(file("a", "1"), hardlink("d/b", "/a"), hardlink("a", "a"), file("c", "1"), hardlink("e", "c"), file("c", "2"))},
			files{"a": "644 0:0 1 links=2", "d": plainDir, "d/b": "644 0:0 1 links=2", "c": "644 0:0 2", "e": "644 0:0 1"},
		},
		"entry beneath an absolute link": {
			layers{tarOf(dir("usr"), symlink("lib", "/usr"), file("lib/x", "1"))},
			files{"usr": plainDir, "lib": "777 0:0 -> /usr", "usr/x": "644 0:0 1"},
		},
		"setuid and capabilities outlast the owner": {
			layers{tarOf(file("su", "1").owned(0o6755, 5, 6), file("ping", "1").owned(0o755, 5, 6).xattr("security.capability", netBindService))},
			files{"su": "6755 5:6 1", "ping": fmt.Sprintf("755 5:6 1 security.capability=%q", netBindService)},
		},
		"attributes that Linux cannot hold": {
			layers{tarOf(file("a", "1").xattr("com.apple.provenance", "x"), symlink("l", "a").xattr("user.x", "x"))},
			files{"a": "644 0:0 1", "l": "777 0:0 -> a"},
		},
		"attributes of overlayfs have no effect": {
			layers{
				tarOf(file("d/x", "1"), file("hidden/y", "1")),
				tarOf(dir("d").xattr("trusted.overlay.opaque", "y"), file(".wh.hidden", ""), dir("e").xattr("trusted.overlay.redirect", "/hidden")),
			},
			files{"d": plainDir, "d/x": "644 0:0 1", "e": plainDir},
		},
		"devices": {
			layers{tarOf(
				entry{Header: tar.Header{Typeflag: tar.TypeChar, Name: "null", Mode: 0o666, Devmajor: 1, Devminor: 3}},
				entry{Header: tar.Header{Typeflag: tar.TypeBlock, Name: "loop", Mode: 0o660, Gid: 6, Devmajor: 7, Devminor: 300}},
				entry{Header: tar.Header{Typeflag: tar.TypeFifo, Name: "fifo", Mode: 0o600}},
			)},
			files{"null": "666 0:0 Dc 1,3", "loop": "660 0:6 D 7,300", "fifo": "600 0:0 p 0,0"},
		},
		"odd names and headers": {
			layers{tarOf(
				entry{Header: tar.Header{Typeflag: tar.TypeXGlobalHeader, PAXRecords: map[string]string{"comment": "x"}}},
				file("/abs", "1"), file("./d/../dot", "1"), file("a:b,c\n\xff", "1"),
			)},
			files{"abs": "644 0:0 1", "dot": "644 0:0 1", "a:b,c\n\xff": "644 0:0 1"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			defer unix.Umask(unix.Umask(0o077))
			s, r := newStore(t, Options{}), newRegistry(t)
			img := acquire(t, s, "", Request{Ref: r.push("odd:1", imageOf(c.layers...))})
			equal(t, "files", tree(t, mount(t, img)), c.want)
		})
	}
}

func TestLayerKeepsTimesButNotItsRoot(t *testing.T) {
	s, r := newStore(t, Options{}), newRegistry(t)
	entries := []entry{dir("./").owned(0o700, 5, 5), dir("d"), file("d/sub/x", ""), symlink("d/l", "nowhere")}
	then := time.Unix(1_000_000_000, 0)
	for i := range entries {
		entries[i].ModTime = then
	}
	root := acquire(t, s, "", Request{Ref: r.push("a:1", imageOf(tarOf(entries...)))}).Layers[0]
	for _, name := range []string{"d", "d/sub/x", "d/l"} {
		equal(t, "time of "+name, must(os.Lstat(filepath.Join(root, name))).ModTime(), then)
	}
	equal(t, "root", tree(t, filepath.Dir(root))[filepath.Base(root)], "755 0:0 dir")
}

func TestLayerCannotReachOutside(t *testing.T) {
	outside := tmpfs(t, "")
	victim := writeFile(t, outside+"/victim", []byte("host"), 0o600)
	before, modifiedBefore := tree(t, outside), modified(victim)
	climb := strings.Repeat("../", 12) + outside[1:]
	for name, c := range map[string]struct {
		entries []entry
		refusal string // empty if the entries are legal, and land inside
	}{
		"dot dot":               {[]entry{file(climb+"/victim", "x")}, "leads out"},
		"hard link by dot dot":  {[]entry{hardlink("l", climb+"/victim")}, "leads out"},
		"absolute hard link":    {[]entry{hardlink("l", victim)}, "not in the same layer"},
		"hard link via link":    {[]entry{symlink("d", outside), hardlink("l", "d/victim")}, "not in the same layer"},
		"whiteout of parent":    {[]entry{file(".wh...", "")}, "names no file"},
		"file as parent":        {[]entry{file("f", ""), file("f/x", "")}, "not a directory"},
		"link loop":             {[]entry{symlink("a", "b"), symlink("b", "a"), file("a/x", "")}, "too many levels"},
		"owner that wraps to 0": {[]entry{file("f", "").owned(0o4755, 1<<32, 0)}, "out of range"},
		"absolute link":         {entries: []entry{symlink("d", outside), file("d/victim", "x"), file("d/new", "x")}},
		"relative link":         {entries: []entry{symlink("d", climb), file("d/victim", "x")}},
		"file over link":        {entries: []entry{symlink("l", victim), file("l", "x")}},
		"directory over link":   {entries: []entry{symlink("l", outside), dir("l").owned(0o777, 5, 5), file("l/victim", "x")}},
		"link over directory":   {entries: []entry{dir("d"), dir("d/victim"), symlink("d", outside), file("d/new", "x")}},
		"whiteouts via link":    {entries: []entry{symlink("d", outside), file("d/.wh.victim", ""), file("d/.wh..wh..opq", "")}},
		"attributes of a link":  {entries: []entry{symlink("l", victim).owned(0o777, 5, 5).xattr("trusted.x", "x"), hardlink("h", "l").owned(0o777, 5, 5)}},
		"link as root":          {entries: []entry{symlink(".", outside), file("victim", "x")}},
	} {
		t.Run(name, func(t *testing.T) {
			s, r := newStore(t, Options{}), newRegistry(t)
			req := Request{Ref: r.push("a:1", imageOf(tarOf(c.entries...)))}
			if c.refusal == "" {
				acquire(t, s, "", req)
			} else {
				equal(t, "final", final.Is(refusal(t, s, req, c.refusal)), true)
				wantEmpty(t, s)
			}
			equal(t, "outside", tree(t, outside), before)
			equal(t, "time", modified(victim), modifiedBefore)
		})
	}
}

func TestMostLayersMount(t *testing.T) {
	s, r := newStore(t, Options{}), newRegistry(t)
	layers := [][]byte{tarOf(dir("d").owned(0o1777, 0, 0), file("d/0", ""))}
	for i := 1; i <= maxLayers; i++ {
		layers = append(layers, tarOf(file("d/"+strconv.Itoa(i), "")))
	}
	wantRefusal(t, s, Request{Ref: r.push("a:over", imageOf(layers...))}, "128 layers", "squash")

	img := acquire(t, s, "", Request{Ref: r.push("a:most", imageOf(layers[:maxLayers]...))})
	equal(t, "directories, with the repair", len(img.Layers), maxLayers+1)
	equal(t, "files", len(tree(t, mount(t, img))), maxLayers+1)
}

func TestOtherUsersCannotReachLayers(t *testing.T) {
	dir := tmpfs(t, "mode=755")
	check(t, os.Mkdir(filepath.Join(dir, layersDir), 0o755))
	img := acquire(t, must(Open(dir, Options{})), "", Request{Ref: newRegistry(t).push("a:1", saying("x"))})
	reachable := func(path string) bool {
		cmd := exec.Command("test", "-e", path)
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 65534, Gid: 65534}}
		return cmd.Run() == nil
	}
	equal(t, "the layers' parent", reachable(filepath.Dir(img.Layers[0])), true)
	equal(t, "a file in a layer", reachable(img.Layers[0]+"/f"), false)
}

func TestMaxSize(t *testing.T) {
	half := func(name string) []byte { return tarOf(file(name, strings.Repeat("0", 600<<10))) }
	var empties []entry
	for i := range 300 {
		empties = append(empties, file(strconv.Itoa(i), ""))
	}
	s, r := newStore(t, Options{MaxSize: 1 << 20}), newRegistry(t)
	acquire(t, s, "", Request{Ref: r.push("a:fits", imageOf(half("a")))})
	for name, img := range map[string]testImage{
		// Only the header is there, so any other error means that reading went on.
		"by its header":      imageOf(tarOf(file("big", strings.Repeat("0", 2<<20)))[:512]),
		"with stored layers": imageOf(half("a"), half("b")),
		"of empty files":     imageOf(tarOf(empties...)),
	} {
		t.Run(name, func(t *testing.T) {
			wantRefusal(t, s, Request{Ref: r.push("a:big", img)}, "max_size of 1MiB")
		})
	}
	bomb := archiveFile(t, gzipped(make([]byte, 16<<20)))
	wantRefusal(t, s, Request{Ref: "a:1", Archive: bomb}, "max_size")
}
