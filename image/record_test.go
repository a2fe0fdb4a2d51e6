package image

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"podns/image/layer"
	"podns/internal/final"
	"podns/internal/state"
)

// The fixture is what nodes have on their disks. Never regenerate it.
func TestReadsTheFirstFormat(t *testing.T) {
	dir := t.TempDir()
	check(t, os.CopyFS(dir, os.DirFS("testdata/store-v1")))
	s := must(Open(dir, Options{}))
	equal(t, "holders", must(s.Holders()), []string{"alloc/web"})

	public := acquire(t, s, "", Request{Ref: "registry.test/app:1"})
	equal(t, "config", public.Config, Config{
		User: "app", Env: []string{"A=1"}, Entrypoint: []string{"/init"}, Cmd: []string{"run"}, WorkingDir: "/w",
		StopSignal: "SIGUSR1", Volumes: []string{"/v"}, Labels: map[string]string{"k": "v"}, HasHealthcheck: true,
	})
	record, _ := s.readLayer(saying("public").diffIDs[0].String())
	equal(t, "public layer", record.Public, true)

	private := acquire(t, s, "", Request{Ref: "registry.test/ann/app:1", Auth: loginOf("ann")})
	equal(t, "private file", string(must(os.ReadFile(private.Layers[0]+"/d/f"))), "private")
	archive := tarOf(file("d/f", "private"))
	record, _ = s.readLayer(digestOf(archive).String())
	equal(t, "private layer", record.Info, layer.Info{Size: 8192, Implied: []string{"/d"}})
	equal(t, "its length", record.TarSize, int64(len(archive)))
	equal(t, "its origins", len(record.Origins), 1)
	equal(t, "public", record.Public, false)

	equal(t, "collected", refsOf(collect(t, s, 0).Images), []string{private.Ref})
	equal(t, "held file", string(must(os.ReadFile(public.Layers[0]+"/f"))), "public")
}

// The first release reads the fixture, and so whatever has the same bytes.
func TestWritesTheFirstFormat(t *testing.T) {
	const fixture = "testdata/store-v1"
	s := must(Open(t.TempDir(), Options{}))
	rewrite[refRecord](t, fixture, s, refsDir)
	rewrite[imageRecord](t, fixture, s, imagesDir)
	rewrite[layerRecord](t, fixture, s, layersDir)

	stored := filepath.Join(fixture, holdsDir, fileName("alloc/web"))
	h := must(readHold(stored))
	check(t, s.hold(h.holder, h.image))
	equal(t, "hold", must(os.Readlink(s.holdPath(h.holder))), must(os.Readlink(stored)))
}

func rewrite[T any, R state.Record[T]](t *testing.T, from string, to *Store, kind string) {
	t.Helper()
	paths := must(filepath.Glob(filepath.Join(from, kind, "*"+recordSuffix)))
	equal(t, kind, len(paths), 2)
	for _, path := range paths {
		again := to.path(kind, filepath.Base(path))
		check(t, state.Write[T, R](again, must(readRecord[T, R](path))))
		equal(t, path, string(must(os.ReadFile(again))), string(must(os.ReadFile(path))))
	}
}

func TestNewerRecordIsRefusedAndKept(t *testing.T) {
	headers := map[string]struct{ text, cause string }{
		"a need":                 {`"version": 2, "needs": ["moat"]`, `needs "moat"`},
		"a need in version 1":    {`"version": 1, "needs": ["moat"]`, `needs "moat"`},
		"a version":              {`"version": 3`, "format 3"},
		"fields of another type": {`"version": 2, "needs": ["moat"], "ref": 1, "id": 1, "diff_id": 1`, `needs "moat"`},
	}
	for _, kind := range []string{refsDir, imagesDir, layersDir} {
		for name, header := range headers {
			t.Run(kind+" with "+name, func(t *testing.T) {
				s, r, content := newStore(t, Options{}), newRegistry(t), saying("x")
				ref := r.push("a:1", content)
				img := acquire(t, s, "", Request{Ref: ref})
				path := must(filepath.Glob(s.path(kind, "*"+recordSuffix)))[0]
				newer := strings.Replace(string(must(os.ReadFile(path))), `"version": 1`, header.text, 1)
				writeFile(t, path, []byte(newer), 0o600)

				again, forced := Request{Ref: ref}, Request{Ref: ref, ForcePull: true}
				renamed := Request{Ref: r.push("b:1", content)}
				loaded := Request{Ref: "c:1", Archive: archiveFile(t, content.savedAs("c:1"))}
				readers := map[string][]Request{
					refsDir:   {again, forced},
					imagesDir: {again, forced, renamed, loaded},
					layersDir: {renamed, loaded},
				}
				for _, req := range readers[kind] {
					err := refusal(t, s, req, path, "newer podns", header.cause, "upgrade podns")
					equal(t, "final", final.Is(err), true)
				}
				equal(t, "holders", must(s.Holders()), []string{})

				_, err := s.Collect(0)
				equal(t, "collection stops", errors.Is(err, state.ErrNewer), kind == imagesDir)
				equal(t, "record", string(must(os.ReadFile(path))), newer)
				if kind != refsDir {
					equal(t, "content", fileOf(t, img, "f"), "x")
				}

				check(t, os.Remove(path))
				equal(t, "content after the remedy", fileOf(t, acquire(t, s, "", again), "f"), "x")
				collect(t, s, 0)
				wantEmpty(t, s)
			})
		}
	}
}

func TestNewerNameOfAnArchiveIsRefused(t *testing.T) {
	s := newStore(t, Options{})
	req := Request{Ref: "a:1", Archive: archiveFile(t, saying("x").savedAs("a:1"))}
	acquire(t, s, "", req)
	path := writeFile(t, must(s.entries(refsDir))[0], []byte(`{"version": 2, "needs": ["moat"]}`), 0o600)
	wantRefusal(t, s, req, path, `needs "moat"`)
}

func TestNewerHoldIsNotReplaced(t *testing.T) {
	s, req := newStore(t, Options{}), Request{Ref: newRegistry(t).push("a:1", saying("x"))}
	path := s.holdPath("h")
	check(t, os.Symlink("2 future", path))
	_, err := s.Acquire(t.Context(), "h", req)
	wantError(t, err, path, "newer podns")
	_, err = s.Collect(0)
	wantError(t, err, path, "newer podns")
	equal(t, "hold", must(os.Readlink(path)), "2 future")
	equal(t, "images", len(must(s.List())), 1)
}

func TestDamagedHoldIsReplaced(t *testing.T) {
	s, req := newStore(t, Options{}), Request{Ref: newRegistry(t).push("a:1", saying("x"))}
	for _, text := range []string{"1", "1 image", "one image h"} {
		check(t, os.Symlink(text, s.holdPath("h")))
		_, err := s.Holders()
		wantError(t, err, s.holdPath("h"), "damaged")
		acquire(t, s, "h", req)
		equal(t, "holders", must(s.Holders()), []string{"h"})
		check(t, s.Release("h"))
	}
}
