package discovery_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"podns/shim/api"
	"podns/shim/discovery"
	"podns/test/testenv"
)

func TestCatalogFileFollowsServicesButNoLinks(t *testing.T) {
	agent, socket := newNode(t)
	agent.set("billing", "api", "[fd00::1]:90")
	agent.set("secret", "vault", "10.0.0.3:1")
	p := startPod(t, socket, api.Discovery{Lookups: []string{"billing"}, Catalog: []string{"*"}})
	testenv.Must(t, p.catalogHas("["))
	testenv.Eventually(t, func() error { return p.catalogHas(`"[fd00::1]:90"`) })
	testenv.Must(t, p.catalogHas(`"tags": ",a,b,"`))

	victim := tempFile(t, "services.json", "untouched")
	dir := filepath.Join(p.config.AllocDir, "podns")
	for _, c := range []struct{ link, target, instance string }{
		{dir, filepath.Dir(victim), "10.0.0.1:1"},
		{dir + "/services.json", victim, "10.0.0.1:2"},
		{dir + "/.services.tmp", victim, "10.0.0.1:3"},
	} {
		testenv.Must(t, os.RemoveAll(c.link))
		testenv.Must(t, os.Symlink(c.target, c.link))
		agent.set("default", "web", c.instance)
		testenv.Eventually(t, func() error { return p.catalogHas(c.instance) })
		if data, _ := os.ReadFile(victim); string(data) != "untouched" {
			t.Fatalf("%s was followed", c.link)
		}
	}
	if p.catalogHas("vault") == nil {
		t.Error("the file lists a namespace that is not granted")
	}
}

func TestStartRefusesWhatIsNotGranted(t *testing.T) {
	for _, config := range []api.Discovery{
		{Namespace: "default", Catalog: []string{"billing"}},
		{Namespace: "default", NetNS: "unused", Upstreams: []api.Upstream{{Service: "api", Namespace: "billing", Port: 1}}},
	} {
		if _, err := discovery.Start(config, nil); err == nil || !strings.Contains(err.Error(), `lookups = ["billing"]`) {
			t.Errorf("%+v: got %v", config, err)
		}
	}
}
