package image

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/klauspost/compress/zstd"
)

func preload(t *testing.T, s *Store, archive []byte, tenants ...string) {
	t.Helper()
	_, err := s.Load(t.Context(), archiveFile(t, archive), "", tenants)
	check(t, err)
}

func piped(t *testing.T, data []byte) *os.File {
	r, w, err := os.Pipe()
	check(t, err)
	t.Cleanup(func() { r.Close() })
	go func() {
		_, _ = w.Write(data) // a refusal need not read it all
		w.Close()
	}()
	return r
}

// savedByDocker25 has an OCI layout, and docker's own list beside its index.
func (i testImage) savedByDocker25(name string) []byte {
	blob := func(data []byte) string { return "blobs/sha256/" + digestOf(data).Hex }
	return tarOf(
		dir("blobs/"), file(blob(i.blobs[0]), string(i.blobs[0])),
		file(blob(i.configFile()), string(i.configFile())), file(blob(i.manifest()), string(i.manifest())),
		file("index.json", fmt.Sprintf(`{"schemaVersion":2,"manifests":[{"digest":%q,"annotations":{"io.containerd.image.name":%q}}]}`, digestOf(i.manifest()), name)),
		file("manifest.json", fmt.Sprintf(`[{"Config":%q,"RepoTags":[%q],"Layers":[%q]}]`, blob(i.configFile()), name, blob(i.blobs[0]))),
		file("oci-layout", `{"imageLayoutVersion":"1.0.0"}`),
	)
}

func TestOperatorsArchives(t *testing.T) {
	r, img := newRegistry(t), saying("x")
	app, pinned := r.host()+"/app:latest", r.host()+"/app@"+digestOf(img.manifest()).String()
	forged := saying("y")
	forged.diffIDs = img.diffIDs
	const refName = `"org.opencontainers.image.ref.name":`
	for label, c := range map[string]struct {
		archive       []byte
		name, refusal string
	}{
		"docker":              {archive: img.savedAs(app)},
		"docker 25":           {archive: img.savedByDocker25(app)},
		"docker 25, a digest": {archive: img.savedByDocker25(app), name: pinned},
		"OCI":                 {archive: img.ociArchive(refName + `"` + app + `"`)},
		"gzip":                {archive: gzipped(img.savedAs(app))},
		"zstd":                {archive: must(zstd.NewWriter(nil)).EncodeAll(img.savedByDocker25(app), nil)},
		"given a name":        {archive: linkedArchive(img, "../1/layer.tar"), name: app},
		"a tag given a name":  {archive: img.ociArchive(refName + `"latest"`), name: app},
		"no name":             {archive: linkedArchive(img, "../1/layer.tar"), refusal: "has no name"},
		"only a tag":          {archive: img.ociArchive(refName + `"latest"`), refusal: "has no name"},
		"another name":        {archive: img.savedAs("b:1"), name: app, refusal: `only "b:1"`},
		"malformed name":      {archive: img.savedAs("B:1"), refusal: "invalid image name"},
		"forged":              {archive: forged.savedAs(app), refusal: "damaged or forged"},
		"no image":            {archive: tarOf(file("manifest.json", "[]")), refusal: "holds no image"},
		"docker export":       {archive: tarOf(file("bin/sh", "")), refusal: "docker save"},
		"empty":               {refusal: "docker save"},
		"text":                {archive: []byte("Error: no such image\n"), refusal: "docker save"},
		"truncated":           {archive: img.savedAs(app)[:600], refusal: "unexpected EOF"},
		"truncated gzip":      {archive: gzipped(img.savedAs(app))[:100], refusal: "unexpected EOF"},
	} {
		t.Run(label, func(t *testing.T) {
			for _, input := range []*os.File{archiveFile(t, c.archive), piped(t, c.archive)} {
				s := newStore(t, Options{})
				done, err := s.Load(t.Context(), input, c.name, nil)
				if c.refusal != "" {
					wantError(t, err, c.refusal)
					wantEmpty(t, s)
					continue
				}
				check(t, err)
				found := acquire(t, s, "", Request{Ref: done[0].Ref, Tenant: "any", Auth: loginOf("ann")})
				equal(t, "loaded", done, []Loaded{{Ref: cmp.Or(c.name, app), ID: found.ID}})
				equal(t, "content", fileOf(t, found, "f"), "x")
			}
		})
	}
	equal(t, "requests to the registry", r.count("", ""), 0)
}

func TestEveryNameOfAnArchiveIsLoaded(t *testing.T) {
	s, host, a, b := newStore(t, Options{}), newRegistry(t).host(), saying("a"), saying("b")
	done, err := s.Load(t.Context(), archiveFile(t, tarOf(
		file("a.json", string(a.configFile())), file("a.tar", string(a.blobs[0])),
		file("b.json", string(b.configFile())), file("b.tar", string(b.blobs[0])),
		file("manifest.json", fmt.Sprintf(`[
			{"Config":"a.json","Layers":["a.tar"],"RepoTags":["%[1]s/a:1","%[1]s/a:2"]},
			{"Config":"a.json","Layers":["a.tar"],"RepoTags":null},
			{"Config":"b.json","Layers":["b.tar"],"RepoTags":["%[1]s/b:1"]}]`, host)),
	)), "", nil)
	equal(t, "the unnamed image is reported", errors.Is(err, ErrUnnamed), true)
	equal(t, "names", len(done), 3)
	for name, want := range map[string]string{"/a:1": "a", "/a:2": "a", "/b:1": "b"} {
		equal(t, name, fileOf(t, acquire(t, s, "", Request{Ref: host + name}), "f"), want)
	}
}

func TestLoadedImageIsOnlyForItsTenants(t *testing.T) {
	s, r, private := newStore(t, Options{}), newRegistry(t), saying("private")
	ref := r.host() + "/app:1"
	preload(t, s, private.savedAs(ref), "ann", "bob")
	acquire(t, s, "", Request{Ref: ref, Tenant: "bob"})
	wantRefusal(t, s, Request{Ref: ref, Tenant: "eve"}, "404")
	thief := saying("nothing")
	thief.diffIDs = private.diffIDs
	wantRefusal(t, s, Request{Ref: r.push("thief:1", thief), Tenant: "eve"}, "forged")

	preload(t, s, saying("common").savedAs(ref))
	for tenant, want := range map[string]string{"ann": "private", "eve": "common"} {
		equal(t, tenant, fileOf(t, acquire(t, s, "", Request{Ref: ref, Tenant: tenant}), "f"), want)
	}
}

func TestNoJobReplacesALoadedName(t *testing.T) {
	s, r := newStore(t, Options{}), newRegistry(t)
	ref := r.push("app:latest", saying("pulled"))
	content := func(req Request) string { return fileOf(t, acquire(t, s, "", req), "f") }
	preload(t, s, saying("loaded").savedAs(ref))
	equal(t, "with force_pull", content(Request{Ref: ref, ForcePull: true}), "pulled")
	equal(t, "with load", content(Request{Ref: ref, Archive: archiveFile(t, saying("own").savedAs(ref))}), "own")
	equal(t, "by name", content(Request{Ref: ref}), "loaded")
}

func TestLoadedImageStaysUntilItIsUnloadedOrReplaced(t *testing.T) {
	s, ref := newStore(t, Options{}), newRegistry(t).host()+"/app:1"
	preload(t, s, saying("old").savedAs(ref), "ann")
	preload(t, s, saying("new").savedAs(ref), "ann")
	collected := must(s.Collect(0))
	equal(t, "images removed", len(collected.Images), 1)
	img := acquire(t, s, "task", Request{Ref: ref, Tenant: "ann"})

	_, err := s.Unload(ref, nil)
	equal(t, "it was not loaded for all", errors.Is(err, ErrNotLoaded), true)
	equal(t, "unloaded", must(s.Unload(ref, []string{"ann"})), []Loaded{{Ref: ref, ID: img.ID, Tenant: "ann"}})
	wantRefusal(t, s, Request{Ref: ref, Tenant: "ann"}, "404")
	must(s.Collect(0))
	equal(t, "what the running task has", fileOf(t, img, "f"), "new")
	check(t, s.Release("task"))
	must(s.Collect(0))
	wantEmpty(t, s)
}

func TestLoadedImageOutlastsAFailureToReadItsName(t *testing.T) {
	s, ref := newStore(t, Options{}), newRegistry(t).host()+"/app:1"
	preload(t, s, saying("x").savedAs(ref))
	path, aside := must(s.entries(refsDir))[0], filepath.Join(s.dir, "aside")
	check(t, os.Rename(path, aside))
	check(t, os.Symlink(path, path)) // stands in for EIO or EMFILE
	_, err := s.Collect(0)
	wantError(t, err, path)
	equal(t, "images listed", len(must(s.List())), 1)

	check(t, os.Rename(aside, path))
	equal(t, "content", fileOf(t, acquire(t, s, "", Request{Ref: ref}), "f"), "x")
}
