//go:build e2e

package cli

import (
	"fmt"
	"strconv"
	"strings"
	"testing"

	"podns/test/cluster"
	"podns/test/images"
	"podns/test/testenv"
)

func TestPullListPrune(t *testing.T) {
	t.Parallel()
	node := cluster.NewNode(t, cluster.NodeConfig{NoCNI: true, Plugin: `data_dir = "/opt/nomad/podns"`})
	registry := images.Serve(t, node)
	used := registry.Push(t, "used:1", images.Shell(t))
	unused := registry.Push(t, "unused:1", images.Shell(t, images.Layer{"/more": {Content: "more"}}))

	podns(t, node, "images", "--json").want(t, 0, "[]")
	onTerminal(t, node, "pull "+used, "").want(t, 0, "\r[", "of 1 layers", used+" is ")
	if o := podns(t, node, "pull", registry.Host+"/none:1", unused).want(t, failed, "none:1", unused+" is "); strings.Contains(o.Stderr, "\r") {
		t.Errorf("a bar without a terminal: %q", o.Stderr)
	}

	alloc := node.Run(t, cluster.Group{Tasks: []cluster.Task{{Name: "app", Script: idle, Config: "image = " + cluster.Quote(used)}}}.Job()).WaitRunning(t)
	for _, event := range alloc.Info(t).TaskStates["app"].Events {
		if strings.Contains(event.DisplayMessage, "Pulling") {
			t.Errorf("the driver pulled the image again: %s", event.DisplayMessage)
		}
	}
	podns(t, node, "images").want(t, 0, used, "by 1 task", unused, " ago")
	podns(t, node, "prune", "--unused-for", "1h").want(t, 0, "0 images removed")
	podns(t, node, "prune").want(t, 0, "removed "+unused, "1 image removed")
	if got, want := fmt.Sprint(decode[[]storedImage](t, podns(t, node, "images", "--json"))), fmt.Sprintf("[{[%s] [%s/app]}]", used, alloc.ID); got != want {
		t.Errorf("got the images %s, want %s", got, want)
	}
}

func TestLoadedImageNeedsNoRegistry(t *testing.T) {
	node := onSharedNode(t)
	const name, archive = "127.0.0.1:1/saved:latest", "/opt/saved.tar" // nothing listens there
	pushed := images.Serve(t, node).Push(t, "saved:1", images.Shell(t))
	node.Sh(t, fmt.Sprintf("skopeo copy --quiet --insecure-policy --src-tls-verify=false docker://%s docker-archive:%s:%s", pushed, archive, name))

	podns(t, node, "load", "--namespace", "", archive).want(t, usage, "leave the flag out")
	podns(t, node, "load", "/etc/passwd").want(t, failed, "docker save")
	onTerminal(t, node, "load", "").want(t, usage, "pipe one in")
	podns(t, node, "load", "--json", "--namespace", "other", archive).want(t, 0, name, `"namespace": "other"`)
	run(t, node.Command("sh", "-c", "gzip -1 <"+archive+" | "+installed+" load --namespace default")).want(t, 0, "loaded "+name, "for default")
	podns(t, node, "images").want(t, 0, name+" (loaded for default, other)")

	job := cluster.Group{Tasks: []cluster.Task{{Name: "app", Script: idle, Config: "image = " + cluster.Quote(name)}}}.Job()
	alloc := node.Run(t, job).WaitRunning(t)
	debugSh(t, alloc, "true", "--image", name).want(t, 0)

	podns(t, node, "unload", name).want(t, failed, "--namespace")
	podns(t, node, "unload", "--namespace", "default", "--namespace", "other", name).want(t, 0, "unloaded "+name)
}

func TestMetrics(t *testing.T) {
	t.Parallel()
	node := cluster.NewNode(t, cluster.NodeConfig{
		Plugin: "metrics { address = \":9464\" }\nimages { gc_delay = \"0s\" }\nallow { networks = [\"absent\"] }",
	})
	url := "http://" + node.Addr + ":9464/metrics"
	// want waits until each series is at least its value, or for a zero is just that.
	want := func(series map[string]float64) (page string) {
		t.Helper()
		testenv.Eventually(t, func() (err error) {
			if page, err = cluster.Get(url); err != nil {
				return err
			}
			for name, least := range series {
				_, rest, _ := strings.Cut(page, "\n"+name+" ")
				text, _, _ := strings.Cut(rest, "\n")
				if value, err := strconv.ParseFloat(text, 64); err != nil || value < least || least == 0 && value != 0 {
					return fmt.Errorf("want %s to be %v in:\n%s", name, least, page)
				}
			}
			return nil
		})
		return page
	}
	const pulled, failedPulls = `podns_image_pulls_total{result="ok"}`, `podns_image_pulls_total{result="failed"}`
	const answered, collectedPods = `podns_dns_queries_total{result="answered"}`, `podns_collected_total{kind="pod"}`
	want(map[string]float64{"podns_pods": 0, pulled: 0, failedPulls: 0, "podns_cni_failures_total": 0, answered: 0, collectedPods: 0})

	registry := images.Serve(t, node)
	job := func(image string, meta map[string]string) string {
		return cluster.Group{Meta: meta, Tasks: []cluster.Task{{Name: "app", Script: "nslookup none.default.service.nomad.; " + idle, Config: "image = " + cluster.Quote(image)}}}.Job()
	}
	name := registry.Push(t, "app:1", images.Shell(t))
	alloc := node.Run(t, job(name, nil)).WaitRunning(t)
	started := map[string]float64{"podns_pods": 1, "podns_tasks": 1, pulled: 1, answered: 1}
	for _, phase := range []string{"record", "image", "shim", "network", "namespaces", "container"} {
		started[fmt.Sprintf(`podns_task_start_seconds_count{phase=%q}`, phase)] = 1
	}
	want(started)

	node.Run(t, job(registry.Host+"/none:1", nil)).WaitDone(t)
	node.Run(t, job(name, map[string]string{"podns_networks": "absent"})).WaitDone(t)
	alloc.Job.Stop(t)
	page := want(map[string]float64{
		"podns_pods": 0, "podns_tasks": 0, failedPulls: 1, "podns_cni_failures_total": 1,
		answered: 1, collectedPods: 3, `podns_collected_total{kind="image"}`: 1,
	})
	promtool := node.Command("promtool", "check", "metrics")
	promtool.Stdin = strings.NewReader(page)
	run(t, promtool).want(t, 0)
}

func TestMetricsAreOffByDefault(t *testing.T) {
	node := onSharedNode(t)
	if listeners := node.Sh(t, "ss -Htlnp"); !strings.Contains(listeners, `"nomad"`) || strings.Contains(listeners, `"podns"`) {
		t.Errorf("want Nomad to listen and the driver not to:\n%s", listeners)
	}
}
