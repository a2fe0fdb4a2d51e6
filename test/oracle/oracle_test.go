//go:build e2e

package oracle

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"podns/test/cluster"
	"podns/test/testenv"
)

// One engine serves all, since it takes seconds to start.
func TestBesideDocker(t *testing.T) {
	r := newRig(t)
	var mixed *cluster.Alloc
	t.Run("mixed-group", func(t *testing.T) { mixed = r.mixedGroup(t) })
	t.Run("jobs", func(t *testing.T) {
		for _, scenes := range []map[string]scene{oddImages, users(r), taskKeys} {
			for name, s := range scenes {
				t.Run(name, func(t *testing.T) {
					t.Parallel()
					r.compare(t, name, s)
				})
			}
		}
	})

	// These change the node, so they come last.
	t.Run("odd-node", func(t *testing.T) {
		r.node.WriteFile(t, "/etc/hosts", nodeHosts+strings.Repeat("0.0.0.0 advertising.example.test\n", 160_000))
		r.node.WriteFile(t, "/etc/resolv.conf", "nameserver 127.0.0.53\nnameserver "+cluster.Outside+"\ndomain a.test\nsearch b.test c.test\noptions rotate\noptions ndots:3\n")
		const script = `grep -c advertising /etc/hosts; try sh -c 'echo 192.0.2.1 more >>/etc/hosts'`
		r.compare(t, "odd-node", scene{script: script})
		r.compare(t, "odd-node-hosts-network", scene{keys: `network_mode = "host"`, script: script, want: []string{"scene: 160000"}})
	})
	t.Run("reserved-core", func(t *testing.T) {
		r.compare(t, "reserved-core", scene{hcl: "resources { cores = 1 }", alone: true})
		r.compare(t, "reserved-core-admin", scene{hcl: "resources { cores = 1 }", keys: `cap_add = ["sys_admin"]`, alone: true})
	})

	// Nomad tells only docker that the mixed group is over, so its pod has had to wait for the collector.
	if mixed != nil {
		testenv.Eventually(t, func() error {
			return r.node.Command("test", "!", "-e", cluster.DataDir+"/pods/"+mixed.ID).Run()
		})
	}
}

// Docker makes the group's network, and each driver's task serves the other's.
func (r rig) mixedGroup(t *testing.T) *cluster.Alloc {
	t.Helper()
	task := func(driver string, port int) cluster.Task {
		return cluster.Task{
			Name: driver, Driver: driver, Config: fmt.Sprintf("image = %q", r.idle), HCL: "logs { disabled = true }",
			Script: fmt.Sprintf("echo %s | tee /local/index.html >/alloc/data/%[1]s; exec httpd -f -p %d -h /local", driver, port),
		}
	}
	alloc := r.node.Run(t, cluster.Group{
		HCL: `network {
			mode = "bridge"
			port "docker" { to = 80 }
			port "podns" { to = 81 }
		}`,
		Tasks: []cluster.Task{task("docker", 80), task("podns", 81)},
	}.Job()).WaitRunning(t)

	check := func() {
		t.Helper()
		for _, driver := range []string{"docker", "podns"} {
			testenv.WantContains(t, alloc.WaitHTTP(t, driver, "/"), driver)
		}
		// Through a file, since the docker driver can end a session before its command has begun.
		look := func(task string) string {
			alloc.Sh(t, task, `exec >/local/seen.partial
				wget -qO- http://127.0.0.1:80 http://127.0.0.1:81; cat /alloc/data/*; readlink /proc/self/ns/net; hostname -i
				mv /local/seen.partial /local/seen`)
			path := alloc.Path(task + "/local/seen")
			var seen []byte
			testenv.Eventually(t, func() (err error) {
				seen, err = os.ReadFile(path)
				return err
			})
			testenv.Must(t, os.Remove(path))
			return string(seen)
		}
		docker, podns := look("docker"), look("podns")
		if docker != podns || !strings.HasPrefix(podns, "docker\npodns\ndocker\npodns\nnet:") {
			t.Errorf("docker's task sees:\n%s\nand podns's:\n%s", docker, podns)
		}
	}
	check()
	for _, driver := range []string{"podns", "docker"} {
		r.node.Cluster.Nomad(t, "alloc", "restart", "-task", driver, alloc.ID)
		alloc.WaitRestarted(t, driver, 1)
	}
	check()

	r.node.Sh(t, "test -d "+cluster.DataDir+"/pods/"+alloc.ID)
	return alloc
}
