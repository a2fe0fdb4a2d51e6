package image

import (
	"bytes"
	"fmt"
	"io"
	"sync"
	"sync/atomic"
	"testing"

	"podns/image/registry"
	"podns/internal/final"
)

func (i testImage) ociArchive(annotations string) []byte {
	index := fmt.Sprintf(`{"schemaVersion":2,"manifests":[{"digest":%q,"annotations":{%s}}]}`, digestOf(i.manifest()), annotations)
	entries := []entry{file("./index.json", index)}
	for _, b := range append([][]byte{i.manifest(), i.configFile()}, i.blobs...) {
		entries = append(entries, file("./blobs/sha256/"+digestOf(b).Hex, string(b)))
	}
	return tarOf(entries...)
}

func linkedArchive(img testImage, target string) []byte {
	return tarOf(
		file("c", string(img.configFile())), file("1/layer.tar", string(img.blobs[0])), symlink("2/layer.tar", target),
		file("manifest.json", `[{"Config":"c","Layers":["2/layer.tar"]}]`),
	)
}

func TestLoad(t *testing.T) {
	img := saying("x")
	pinned := "app@" + digestOf(img.manifest()).String()
	const refName = `"org.opencontainers.image.ref.name":`
	for name, c := range map[string]struct {
		archive      []byte
		ref, refusal string
	}{
		"docker":                 {archive: img.savedAs("docker.io/library/app:latest"), ref: "app"},
		"docker, linked layer":   {archive: linkedArchive(img, "../1/layer.tar"), ref: "any:1"},
		"docker, other name":     {img.savedAs("app:2"), "app:1", `only "app:2"`},
		"docker, by digest":      {img.savedAs("app:1"), pinned, "by its tag"},
		"docker, link to host":   {linkedArchive(img, "/etc/passwd"), "app:1", "lacks"},
		"docker, link to itself": {linkedArchive(img, "layer.tar"), "app:1", "lacks"},
		"OCI, by name":           {archive: img.ociArchive(refName + `"app:1"`), ref: "app:1"},
		"OCI, by tag":            {archive: img.ociArchive(refName + `"1"`), ref: "app:1"},
		"OCI, by digest":         {archive: img.ociArchive(""), ref: pinned},
		"OCI, other name":        {img.ociArchive(refName + `"1","io.containerd.image.name":"b:1"`), "app:1", `only "b:1"`},
		"OCI, other digest":      {saying("y").ociArchive(""), pinned, "lacks"},
		"a root filesystem":      {tarOf(file("bin/sh", "")), "app:1", "docker save"},
		"truncated":              {img.savedAs("app:1")[:600], "app:1", "unexpected EOF"},
	} {
		t.Run(name, func(t *testing.T) {
			s := newStore(t, Options{})
			req := Request{Ref: c.ref, Archive: archiveFile(t, c.archive)}
			if c.refusal != "" {
				equal(t, "final", final.Is(refusal(t, s, req, "load image", c.refusal)), true)
				wantEmpty(t, s)
				return
			}
			loaded := acquire(t, s, "", req)
			equal(t, "content", fileOf(t, loaded, "f"), "x")
			req.Progress = func(Progress) { t.Error("the same archive was unpacked again") }
			equal(t, "second load", acquire(t, s, "", req), loaded)
		})
	}
}

func TestSimultaneousLoadsUnpackOnce(t *testing.T) {
	s, archive := newStore(t, Options{}), archiveFile(t, saying("x").savedAs("a:1"))
	var (
		loads    sync.WaitGroup
		unpacked atomic.Int32
	)
	count := func(p Progress) {
		if p.LayersDone == p.Layers {
			unpacked.Add(1)
		}
	}
	for range 8 {
		loads.Go(func() { must(s.Acquire(t.Context(), "", Request{Ref: "a:1", Archive: archive, Progress: count})) })
	}
	loads.Wait()
	equal(t, "times unpacked", unpacked.Load(), 1)
}

func FuzzArchive(f *testing.F) {
	img := saying("x")
	img.config = `{"Cmd":"sh","Entrypoint":null,"Volumes":{"/a":null}}`
	for _, seed := range [][]byte{img.savedAs("app:1"), img.ociArchive(""), linkedArchive(img, "layer.tar"), nil} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		a, err := indexArchive(bytes.NewReader(data))
		if err != nil {
			return
		}
		if names, err := a.names(); err == nil && len(names) > len(data) {
			t.Errorf("%d images in %d bytes", len(names), len(data))
		}
		p, err := a.plan(t.Context(), must(registry.ParseRef("app:1")))
		if err != nil {
			return
		}
		if _, diffIDs, err := parseConfig(p.config); err == nil && len(diffIDs) > maxLayers {
			t.Errorf("%d layers were accepted", len(diffIDs))
		}
		for _, b := range p.layers {
			if body, err := b.open(t.Context()); err == nil {
				if content, _ := io.ReadAll(body); !bytes.Contains(data, content) {
					t.Errorf("a layer has bytes from outside the archive: %q", content)
				}
			}
		}
	})
}
