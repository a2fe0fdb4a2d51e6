//go:build e2e

package dns

import (
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/hashicorp/nomad/api"

	"podns/test/cluster"
	"podns/test/testenv"
)

// readCatalog returns the targets in a pod's catalog file, by "namespace/service".
func readCatalog(t *testing.T, alloc *cluster.Alloc) map[string][]string {
	t.Helper()
	data, err := os.ReadFile(alloc.Path("alloc/podns/services.json"))
	testenv.Must(t, err)
	var groups []struct {
		Targets []string
		Labels  struct{ Namespace, Service string }
	}
	testenv.Must(t, json.Unmarshal(data, &groups))
	targets := map[string][]string{}
	for _, group := range groups {
		name := group.Labels.Namespace + "/" + group.Labels.Service
		targets[name] = append(targets[name], group.Targets...)
	}
	return targets
}

func waitCatalog(t *testing.T, alloc *cluster.Alloc, service string, want ...string) {
	t.Helper()
	testenv.Eventually(t, func() error {
		if got := readCatalog(t, alloc)[service]; !slices.Equal(got, want) {
			return fmt.Errorf("the catalog file has %s at %q, want %q", service, got, want)
		}
		return nil
	})
}

func (p pair) catalogFileOnTheHostsNetwork(t *testing.T) {
	group := client(map[string]string{"podns_catalog": "billing"})
	group.Mode = ""
	reader := run(t, p.near, "default", group)
	wantOutput(t, reader, "readlink /proc/self/ns/net", p.near.Sh(t, "readlink /proc/self/ns/net"))

	report := run(t, p.far, "billing", web("report"))
	waitCatalog(t, reader, "billing/report", report.Addr(t, "http"))
	testenv.WantContains(t, reader.Sh(t, "main", "cat /alloc/podns/services.json"), report.Addr(t, "http"))
	report.Job.Stop(t)
	waitCatalog(t, reader, "billing/report")
}

func (p pair) changeShowsInAllThreeWays(t *testing.T) {
	pod := run(t, p.near, "default", client(map[string]string{"podns_upstreams": "brief.billing:8080", "podns_catalog": "billing"}))
	wantOutput(t, pod, status("brief.billing.service.nomad"), "NXDOMAIN")
	brief := run(t, p.far, "billing", web("brief"))
	waitCatalog(t, pod, "billing/brief", brief.Addr(t, "http"))
	waitOutput(t, pod, address("brief.billing"), p.far.Addr)
	waitOutput(t, pod, "curl -s 127.0.0.1:8080", brief.ID)

	// The instance keeps running, so only the catalog can turn clients away.
	services := p.near.Cluster.API.Services()
	registered, _, err := services.Get("brief", &api.QueryOptions{Namespace: "billing"})
	testenv.Must(t, err)
	_, err = services.Delete("brief", registered[0].ID, &api.WriteOptions{Namespace: "billing"})
	testenv.Must(t, err)
	deleted := time.Now()
	waitCatalog(t, pod, "billing/brief")
	t.Logf("the change showed after %v", time.Since(deleted).Round(time.Millisecond))
	wantOutput(t, pod, status("brief.billing.service.nomad"), "NXDOMAIN")
	wantOutput(t, pod, "curl -s 127.0.0.1:8080 || echo refused", "refused")
}
