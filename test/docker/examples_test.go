//go:build e2e

package docker

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	"github.com/hashicorp/nomad/api"

	"podns/test/cluster"
	"podns/test/images"
	"podns/test/testenv"
)

// variable pushes an image, and gives it to an example in place of the public one.
func variable(t *testing.T, registry *images.Registry, name string, image images.Image) string {
	t.Helper()
	return fmt.Sprintf("%s_image = %q", name, registry.Push(t, name+":1", image))
}

func nginxImage(t *testing.T) images.Image {
	image := images.Shell(t, images.Programs(t, "nginx"), images.Layer{"/var/lib/nginx": {Dir: true}, "/run": {Dir: true}})
	image.Config = images.Config{Cmd: []string{"nginx", "-g", "daemon off;"}, StopSignal: "SIGQUIT"}
	return image
}

func TestSidecarReloadsNginxBySignal(t *testing.T) {
	node, registry := onNode(t)
	job := node.Parse(t, cluster.Example(t, "nginx-reload.nomad.hcl"),
		variable(t, registry, "nginx", nginxImage(t)), variable(t, registry, "busybox", images.Shell(t)))
	greet := func(greeting string) {
		node.Cluster.Nomad(t, "var", "put", "-force", "nomad/jobs/"+*job.ID, "greeting="+greeting)
	}
	greet("Hello")
	alloc := node.Cluster.Submit(t, job).Allocs(t, 1)[0]
	testenv.WantContains(t, alloc.WaitHTTP(t, "http", "/"), "Hello")
	master := alloc.Sh(t, "nginx", "cat /alloc/nginx.pid")

	greet("Goodbye")
	testenv.Eventually(t, func() error {
		if body := alloc.WaitHTTP(t, "http", "/"); body != "Goodbye" {
			return fmt.Errorf("nginx says %q", body)
		}
		return nil
	})
	alloc.WaitLog(t, "reloader", "reloaded nginx")
	if now := alloc.Sh(t, "nginx", "cat /alloc/nginx.pid"); now != master {
		t.Errorf("nginx was restarted: its pid was %s and is %s", master, now)
	}
}

func TestSidecarReportsRedisFromProc(t *testing.T) {
	node, registry := onNode(t)
	redis := images.Shell(t, images.Programs(t, "redis-server"))
	redis.Config = images.Config{User: "999:999", WorkingDir: "/data", Volumes: map[string]struct{}{"/data": {}}}
	exporter := images.Image{
		Layers: []images.Layer{images.Programs(t, "prometheus-process-exporter")},
		Config: images.Config{Entrypoint: []string{"prometheus-process-exporter"}},
	}
	alloc := node.Run(t, cluster.Example(t, "redis-metrics.nomad.hcl"), variable(t, registry, "redis", redis), variable(t, registry, "exporter", exporter))
	metrics := alloc.WaitHTTP(t, "metrics", "/metrics")
	testenv.WantContains(t, metrics, `namedprocess_namegroup_num_procs{groupname="redis-server"} 1`)
	if !regexp.MustCompile(`memory_bytes{groupname="redis-server",memtype="resident"} [1-9]`).MatchString(metrics) {
		t.Errorf("Redis has no resident memory in:\n%s", metrics)
	}
}

func TestTwoProgramsTalkThroughSharedMemory(t *testing.T) {
	t.Parallel()
	node := cluster.SharedNode(t, defaultNode)
	alloc := node.Run(t, cluster.Example(t, "shared-memory.nomad.hcl"), variable(t, images.Serve(t, node), "busybox", images.Shell(t)))
	alloc.WaitLog(t, "reader", "writer: still here")
	if segments := strings.Count(node.Sh(t, "cat /proc/sysvipc/shm"), "\n"); segments != 0 {
		t.Errorf("the node itself has %d segments", segments)
	}
}

func TestGroupMixesPodnsWithAnotherDriver(t *testing.T) {
	node, registry := onNode(t)
	alloc := node.Run(t, cluster.Example(t, "mixed-drivers.nomad.hcl"), variable(t, registry, "nginx", nginxImage(t)))
	alloc.WaitLog(t, "check", "Hello from podns.")
	alloc.WaitLog(t, "nginx", "curl/")
	alloc.WaitEvent(t, "check", api.TaskTerminated, "Exit Code: 0")
}
