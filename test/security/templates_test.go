//go:build e2e

package security

import (
	"fmt"
	"strings"
	"testing"

	"github.com/hashicorp/nomad/api"

	"podns/internal/testenv"
	"podns/test/cluster"
)

// Nomad replaces a template's file by renaming another over it.
func TestTemplateAnywhereIsSeenAgainAndOpensNothingElse(t *testing.T) {
	node := onNode(t)
	const variable = "templates/anywhere"
	set := func(value string) {
		t.Helper()
		_, _, err := node.Cluster.API.Variables().Create(&api.Variable{Path: variable, Items: api.VariableItems{"value": value}}, &api.WriteOptions{Namespace: trusted})
		testenv.Must(t, err)
	}
	paths := []string{"app.conf", "etc/app.conf", "etc/ssl/app.pem", "etc/app/app.conf", "etc/hosts", "local/app.conf"}
	task := cluster.Task{User: "root", Script: idle, Config: `volumes = ["/opt/shown/kept:/replaced.conf:ro"]`}
	for _, path := range append(paths, "replaced.conf") {
		task.HCL += fmt.Sprintf(`template {
			destination = %q
			data        = "{{ with nomadVar \"%s\" }}{{ .value }}{{ end }} "
			change_mode = "noop"
			wait {
				min = "10ms"
				max = "20ms"
			}
		}
		`, path, variable)
	}
	node.WriteFile(t, "/opt/shown/kept", "kept")
	alloc := runTrusted(t, node, alone(task))
	set("first")
	alloc.WaitRunning(t)
	node.WriteFile(t, cluster.NomadDir+"/alloc/"+alloc.ID+"/main/private/token", "for Nomad alone")

	const beside = `cd "$(dirname "$(realpath /app.conf)")"; `
	cluster.Probe{
		"echo more >>/app.conf; cat /app.conf":                        "first more",
		beside + "touch local/x secrets/x; ls /local/x /secrets/x":    "/local/x /secrets/x",
		beside + "cat private/token 2>/dev/null":                      "",
		beside + "touch new etc/new /new 2>&1 | grep -c 'Read-only '": "3",
	}.Exec(t, alloc, "main")

	for _, value := range []string{"second", "third"} {
		set(value)
		testenv.Eventually(t, func() error {
			got := alloc.Sh(t, "main", "cd /; cat "+strings.Join(paths, " ")+" replaced.conf")
			if want := strings.Repeat(value+" ", len(paths)) + "kept"; got != want {
				return fmt.Errorf("the task reads %q, want %q", got, want)
			}
			return nil
		})
	}
}
