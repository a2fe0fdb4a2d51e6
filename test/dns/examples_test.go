//go:build e2e

package dns

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/hashicorp/nomad/api"

	"podns/test/cluster"
	"podns/test/testenv"
)

func (p pair) upstreamFollowsRedis(t *testing.T) {
	c := p.near.Cluster
	spec := c.Parse(t, cluster.Example(t, "upstreams.nomad.hcl"))
	for group, node := range map[string]*cluster.Node{"client": p.near, "cache": p.far} {
		spec.LookupTaskGroup(group).Constrain(api.NewConstraint("${node.unique.name}", "=", node.Name))
	}
	job := c.Submit(t, spec)
	allocs := job.Allocs(t, 2)
	if allocs[0].Node != p.near {
		slices.Reverse(allocs)
	}
	counter, first := allocs[0].WaitRunning(t), allocs[1]

	// Each Redis has a run_id of its own.
	waitReached := func(redis *cluster.Alloc) {
		t.Helper()
		redis.WaitRunning(t)
		testenv.Eventually(t, func() error {
			direct := redis.Exec(t, "redis", "/bin/sh", "-c", "redis-cli -p $NOMAD_PORT_redis get visits; redis-cli -p $NOMAD_PORT_redis info | grep run_id").Stdout
			visits, id, _ := strings.Cut(direct, "\n")
			through := counter.Exec(t, "count", "redis-cli", "info").Stdout
			if visits == "" || id == "" || !strings.Contains(through, id) {
				return fmt.Errorf("this Redis says %q, and the upstream's %.600q", direct, through)
			}
			return nil
		})
	}
	waitReached(first)
	c.Nomad(t, "alloc", "stop", "-detach", first.ID)
	waitReached(job.Allocs(t, 3)[2])
	if restarts := counter.Info(t).TaskStates["count"].Restarts; restarts != 0 {
		t.Errorf("the client restarted %d times", restarts)
	}
}

func (p pair) prometheusScrapesTwoNamespaces(t *testing.T) {
	prometheus := p.near.Run(t, cluster.Example(t, "prometheus.nomad.hcl"))
	want := map[string]string{
		"default/shop":    run(t, p.near, "default", web("shop", "metrics")).Addr(t, "http"),
		"billing/invoice": run(t, p.far, "billing", web("invoice", "v2", "metrics")).Addr(t, "http"),
	}
	run(t, p.far, "billing", web("untagged"))

	testenv.Eventually(t, func() error {
		var answer struct {
			Data struct {
				Result []struct {
					Metric struct{ Namespace, Service, Instance string }
				}
			}
		}
		testenv.Must(t, json.Unmarshal([]byte(prometheus.WaitHTTP(t, "http", "/api/v1/query?query=visits")), &answer))
		scraped := map[string]string{}
		for _, series := range answer.Data.Result {
			scraped[series.Metric.Namespace+"/"+series.Metric.Service] = series.Metric.Instance
		}
		if !maps.Equal(scraped, want) {
			return fmt.Errorf("scraped %v, want %v", scraped, want)
		}
		return nil
	})
}

func (p pair) haproxyFollowsSRVRecords(t *testing.T) {
	proxy := p.near.Run(t, cluster.Example(t, "haproxy-srv.nomad.hcl"))
	url := "http://" + proxy.Addr(t, "http")
	waitBalanced := func(backends ...*cluster.Alloc) {
		t.Helper()
		want := map[string]bool{}
		for _, backend := range backends {
			want[backend.ID] = true
		}
		testenv.Eventually(t, func() error {
			reached := map[string]bool{}
			for range 2 * len(backends) {
				page, err := cluster.Get(url)
				if err != nil {
					return err
				}
				reached[page] = true
			}
			if !maps.Equal(reached, want) {
				return fmt.Errorf("reached %v, want %v", reached, want)
			}
			return nil
		})
	}

	own, billing := run(t, p.near, "default", web("api")), run(t, p.far, "billing", web("api"))
	waitBalanced(own, billing)
	pid := p.near.PID(t, "/usr/sbin/haproxy")
	added := run(t, p.far, "billing", web("api"))
	waitBalanced(own, billing, added)
	billing.Job.Stop(t)
	waitBalanced(own, added)
	if now := p.near.PID(t, "/usr/sbin/haproxy"); now != pid {
		t.Errorf("HAProxy's pid went from %d to %d", pid, now)
	}
}
