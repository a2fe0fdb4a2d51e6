package image

import (
	"os"
	"testing"

	"podns/image/layer"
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
