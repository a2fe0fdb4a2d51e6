package image

import (
	"bytes"
	"net/http"
	"path/filepath"
	"testing"

	"podns/image/layer"
)

func TestForgedLayerIsNotPlanted(t *testing.T) {
	s, r := newStore(t, Options{}), newRegistry(t)
	forged := saying("evil")
	forged.diffIDs = saying("good").diffIDs
	wantRefusal(t, s, Request{Ref: r.push("evil:1", forged)}, "forged")
	wantRefusal(t, s, Request{Ref: "evil:1", Archive: archiveFile(t, forged.savedAs("evil:1"))}, "forged")
	equal(t, "content", fileOf(t, acquire(t, s, "", Request{Ref: r.push("good:1", saying("good"))}), "f"), "good")
}

func TestLoadPlantsAndLendsNothing(t *testing.T) {
	s, r := newStore(t, Options{}), newRegistry(t)
	ref := r.push("app:1", saying("registry"))
	load := func(text string) string {
		return fileOf(t, acquire(t, s, text, Request{Ref: ref, Archive: archiveFile(t, saying(text).savedAs(ref))}), "f")
	}
	equal(t, "first archive", load("ann"), "ann")
	equal(t, "second archive", load("bob"), "bob")
	equal(t, "pull", fileOf(t, acquire(t, s, "", Request{Ref: ref}), "f"), "registry")
	equal(t, "as under docker, a pulled copy comes first", load("ann"), "registry")

	thief := saying("nothing")
	thief.diffIDs = saying("bob").diffIDs
	wantRefusal(t, s, Request{Ref: r.push("thief:1", thief)}, "forged")
}

func TestPrivateImageIsNotLent(t *testing.T) {
	s, r := newStore(t, Options{}), newRegistry(t)
	r.intercept(requireLogin)
	private := saying("private")
	ref := r.push("ann/app:1", private)
	acquire(t, s, "ann", Request{Ref: ref, Auth: loginOf("ann")})

	t.Run("by name", func(t *testing.T) {
		for _, auth := range []*Auth{nil, {}, loginOf("bob"), {Username: "ann", Password: "guess"}} {
			wantRefusal(t, s, Request{Ref: ref, Auth: auth}, "401")
			wantRefusal(t, s, Request{Ref: ref + "@" + digestOf(private.manifest()).String(), Auth: auth}, "401")
		}
	})
	t.Run("by a manifest in the same registry", func(t *testing.T) {
		r.put("bob/app/manifests/1", private.manifest())
		r.put("bob/app/blobs/"+digestOf(private.configFile()).String(), private.configFile())
		wantRefusal(t, s, Request{Ref: r.host() + "/bob/app:1", Auth: loginOf("bob")}, "404")
	})
	thief := saying("nothing")
	thief.diffIDs = private.diffIDs
	t.Run("by a config that claims the layer", func(t *testing.T) {
		wantRefusal(t, s, Request{Ref: r.push("bob/app:2", thief), Auth: loginOf("bob")}, "forged")
		wantRefusal(t, s, Request{Ref: "a:1", Archive: archiveFile(t, thief.savedAs("a:1"))}, "forged")
	})
	t.Run("on the word of another registry", func(t *testing.T) {
		liar := newRegistry(t)
		ref := liar.push("a:1", private)
		liar.put("a/blobs/"+digestOf(private.blobs[0]).String(), nil)
		wantRefusal(t, s, Request{Ref: ref}, "forged")
	})
	t.Run("but to those whom the registry authorises", func(t *testing.T) {
		acquire(t, s, "an", Request{Ref: ref, Auth: loginOf("an")})
		equal(t, "downloads", r.count(http.MethodGet, "ann/app/blobs/"+digestOf(private.blobs[0]).String()), 1)
	})
	t.Run("and without asking to the same login", func(t *testing.T) {
		r.Close()
		acquire(t, s, "ann2", Request{Ref: ref, Auth: loginOf("ann")})
	})
}

func TestStallingRegistryHoldsUpNobodyElse(t *testing.T) {
	s, slow, r := newStore(t, Options{}), newRegistry(t), newRegistry(t)
	img := saying("base")
	resume := stall(t, slow, img.blobs[0])
	stalled := start(t.Context(), s, "slow", slow.push("a:1", img))
	await(t, "the stalled request", func() bool { return slow.downloads(img.blobs[0]) == 1 })
	quick := acquire(t, s, "quick", Request{Ref: r.push("a:1", img)})
	resume()
	check(t, <-stalled)
	equal(t, "content", fileOf(t, quick, "f"), "base")
}

func TestTenantThatWaitsForMemoryKeepsNoImageFromOthers(t *testing.T) {
	for _, verb := range []string{"pull", "load"} {
		t.Run(verb, func(t *testing.T) {
			s, r := newStore(t, Options{}), newRegistry(t)
			img := withLongWindow(tarOf(file("f", "base")))
			req := Request{Ref: r.push("a:1", img)}
			if verb == "load" {
				req.Archive = archiveFile(t, img.savedAs(req.Ref))
			}
			share := must(layer.Decompress(t.Context(), bytes.NewReader(img.blobs[0]), t.TempDir(), req.Tenant))
			waiting := make(chan error, 1)
			go func(req Request) {
				_, err := s.Acquire(t.Context(), "", req)
				waiting <- err
			}(req)
			await(t, "the first tenant's turn", func() bool {
				copies := must(filepath.Glob(s.path(tmpDir, "*/archive.tar")))
				return len(copies)+r.downloads(img.blobs[0]) > 0
			})
			req.Tenant = "other"
			equal(t, "content", fileOf(t, acquire(t, s, "other", req), "f"), "base")
			equal(t, "results of the first tenant", len(waiting), 0)
			check(t, share.Close())
			check(t, <-waiting)
		})
	}
}
