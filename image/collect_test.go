package image

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"podns/internal/final"
	"podns/test/testenv"
)

func collect(t *testing.T, s *Store, minIdle time.Duration) Collected {
	t.Helper()
	result, err := s.Collect(minIdle)
	check(t, err)
	return result
}

func refsOf(infos []Info) (refs []string) {
	for _, info := range infos {
		refs = append(refs, info.Refs...)
	}
	return refs
}

// age makes everything in a store older.
func age(t *testing.T, s *Store, by time.Duration) {
	for _, path := range must(filepath.Glob(s.dir + "/*/*" + recordSuffix)) {
		check(t, os.Chtimes(path, time.Time{}, modified(path).Add(-by)))
	}
}

func TestImageGoesOnlyAfterItsIdleTime(t *testing.T) {
	s, r := newStore(t, Options{}), newRegistry(t)
	base := tarOf(file("base", "x"))
	a, b := r.push("a:1", imageOf(base, tarOf(file("a", "")))), r.push("b:1", imageOf(base, tarOf(file("b", ""))))
	acquire(t, s, "alloc/task one", Request{Ref: a})
	acquire(t, s, "alloc/two", Request{Ref: a})
	kept := acquire(t, s, "other", Request{Ref: b})

	s = must(Open(s.dir, Options{}))
	equal(t, "holders", must(s.Holders()), []string{"alloc/task one", "alloc/two", "other"})
	age(t, s, 2*time.Hour)
	check(t, s.Release("alloc/task one"))
	equal(t, "while held", collect(t, s, 0), Collected{})

	age(t, s, 2*time.Hour)
	acquire(t, s, "alloc/two", Request{Ref: b})
	next := collect(t, s, time.Hour).Next
	infos := must(s.List())
	equal(t, "images just after the last use", len(infos), 2)
	for _, info := range infos {
		if info.Refs[0] == a {
			equal(t, "next collection", next, info.LastUsed.Add(time.Hour))
			equal(t, "size", info.Size, 2*4096)
		} else {
			equal(t, "holders", info.Holders, []string{"alloc/two", "other"})
		}
	}

	age(t, s, 2*time.Hour)
	result := collect(t, s, time.Hour)
	equal(t, "removed", refsOf(result.Images), []string{a})
	equal(t, "freed", result.Freed, 4096)
	equal(t, "shared layer", fileOf(t, kept, "base"), "x")

	for _, holder := range []string{"alloc/two", "other", "other"} {
		check(t, s.Release(holder))
	}
	equal(t, "removed just after release", len(collect(t, s, time.Hour).Images), 0)
	collect(t, s, 0)
	wantEmpty(t, s)
}

func TestHeldImageOutlivesItsTag(t *testing.T) {
	s, r := newStore(t, Options{}), newRegistry(t)
	old := acquire(t, s, "old", Request{Ref: r.push("a:latest", saying("old"))})
	acquire(t, s, "new", Request{Ref: r.push("a:latest", saying("new"))})
	collect(t, s, 0)
	equal(t, "content", fileOf(t, old, "f"), "old")
}

func TestCollectionSparesARunningPull(t *testing.T) {
	s, r := newStore(t, Options{}), newRegistry(t)
	img := imageOf(tarOf(file("quick", "x")), tarOf(file("slow", "")))
	ref, resume := r.push("a:1", img), stall(t, r, img.blobs[1])
	done := start(t.Context(), s, "h", ref)
	await(t, "the quick layer", stored(s, img.diffIDs[0]))
	equal(t, "collected", collect(t, s, 0), Collected{})
	resume()
	check(t, <-done)
	r.Close()
	equal(t, "content", fileOf(t, acquire(t, s, "h", Request{Ref: ref}), "quick"), "x")
}

func TestAcquireRacesWithCollection(t *testing.T) {
	s, r := newStore(t, Options{}), newRegistry(t)
	var workers sync.WaitGroup
	for i := range 4 {
		holder := fmt.Sprint("h", i)
		ref := r.push(holder+":1", imageOf(tarOf(file("f", "shared")), tarOf(file("f", fmt.Sprint(i/2)))))
		workers.Go(func() {
			for range 30 {
				img := must(s.Acquire(t.Context(), holder, Request{Ref: ref}))
				must(s.Collect(0))
				for _, dir := range img.Layers {
					equal(t, "a held layer exists", exists(dir+"/f"), true)
				}
				must(0, s.Release(holder))
				must(s.Collect(0))
			}
		})
	}
	workers.Wait()
	wantEmpty(t, s)
}

func TestFullDisk(t *testing.T) {
	s, r := must(Open(tmpfs(t, "size=1m"), Options{})), newRegistry(t)
	small, big := tarOf(file("small", "x")), tarOf(file("big", strings.Repeat("0", 600<<10)))
	img := imageOf(small, big)
	req, resume := Request{Ref: r.push("a:1", img)}, stall(t, r, img.blobs[1])
	filler := writeFile(t, s.dir+"/filler", make([]byte, 600<<10), 0o600)
	done := start(t.Context(), s, "h", req.Ref)
	await(t, "the small layer", stored(s, img.diffIDs[0]))
	resume()
	err := <-done
	wantError(t, err, "no space left", "podns prune")
	equal(t, "final", final.Is(err), false)
	equal(t, "half a layer", exists(s.layerDir(img.diffIDs[1].String())), false)
	equal(t, "scratch", must(s.entries(tmpDir)), nil)
	equal(t, "the finished layer falls due", collect(t, s, time.Hour).Next.IsZero(), false)

	check(t, os.Remove(filler))
	acquire(t, s, "h", req)
	equal(t, "downloads of the finished layer", r.downloads(img.blobs[0]), 1)

	wantError(t, os.WriteFile(filler, make([]byte, 1<<20), 0o600), "no space left")
	check(t, s.Release("h"))
	collect(t, s, 0)
	wantEmpty(t, s)
}

func TestDamagedRecordsHeal(t *testing.T) {
	for _, kinds := range []string{refsDir, imagesDir, layersDir, "*"} {
		for _, damage := range []string{"", `{"version":1,"ima`, "{}"} {
			t.Run(kinds+" "+damage, func(t *testing.T) {
				s, req := newStore(t, Options{}), Request{Ref: newRegistry(t).push("a:1", saying("x"))}
				running := mount(t, acquire(t, s, "h", req))
				spoil := func() {
					for _, path := range must(filepath.Glob(s.path(kinds, "*"+recordSuffix))) {
						writeFile(t, path, []byte(damage), 0o600)
					}
				}
				spoil()
				must(s.List())
				_, err := s.Collect(0)
				equal(t, "collection complains", err != nil, kinds == imagesDir || kinds == "*")
				equal(t, "content", fileOf(t, acquire(t, s, "h", req), "f"), "x")
				equal(t, "running task", tree(t, running), map[string]string{"f": "644 0:0 x"})
				collect(t, s, 0)

				spoil()
				check(t, s.Release("h"))
				collect(t, s, 0)
				wantEmpty(t, s)
			})
		}
	}
}

func TestMissingLayerIsFetchedAgain(t *testing.T) {
	s, req := newStore(t, Options{}), Request{Ref: newRegistry(t).push("a:1", saying("x"))}
	check(t, os.RemoveAll(acquire(t, s, "h", req).Layers[0]))
	equal(t, "content", fileOf(t, acquire(t, s, "h", req), "f"), "x")
}

func TestCollectionKeepsWhatItCannotRead(t *testing.T) {
	s := newStore(t, Options{})
	img := acquire(t, s, "", Request{Ref: newRegistry(t).push("a:1", saying("x"))})
	check(t, os.Symlink("2 of the future", s.holdPath("h")))
	_, err := s.Collect(0)
	wantError(t, err, s.holdPath("h"))
	check(t, s.Release("h"))

	path := s.imagePath(img.ID)
	writeFile(t, path, bytes.Replace(must(os.ReadFile(path)), []byte(`"version": 1`), []byte(`"version": 2`), 1), 0o600)
	_, err = s.Collect(0)
	wantError(t, err, "newer podns")
	equal(t, "content", fileOf(t, img, "f"), "x")
}

func BenchmarkCachedStart(b *testing.B) {
	testenv.Root(b)
	s := must(Open(b.TempDir(), Options{}))

	var layers [][]byte
	for i := range 10 {
		layers = append(layers, tarOf(file(fmt.Sprint(i), "")))
	}
	req := Request{Ref: newRegistry(b).push("a:1", imageOf(layers...))}
	acquire(b, s, "", req)
	for b.Loop() {
		acquire(b, s, "alloc/task", req)
		check(b, s.Release("alloc/task"))
	}
}
