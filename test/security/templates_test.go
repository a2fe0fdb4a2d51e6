//go:build e2e

package security

import (
	"fmt"
	"strings"
	"testing"

	"github.com/hashicorp/nomad/api"

	"podns/test/cluster"
	"podns/test/testenv"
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

// template is a block that writes data at a destination.
func template(destination, perms, data string) string {
	return fmt.Sprintf(`template {
		destination = %q
		perms       = %q
		data        = %s
		change_mode = "noop"
		wait {
			min = "10ms"
			max = "20ms"
		}
	}
	`, destination, perms, cluster.Quote(data))
}

func TestTemplateViewKeepsReadOnlyAndCoveringMounts(t *testing.T) {
	node := onNode(t)
	task := cluster.Task{User: "root", Script: idle, Config: `
		volumes = ["local/conf:/local/conf:ro", "local/conf:/covered.conf:ro", "local/conf:/alloc/data/link/conf:ro"]
		mount {
			type   = "tmpfs"
			target = "/secrets/hidden"
		}`}
	for _, path := range []string{"app.conf", "covered.conf", "local/conf/a", "secrets/hidden/k"} {
		task.HCL += template(path, "666", "rendered")
	}
	alloc := runTrusted(t, node, alone(task)).WaitRunning(t)
	probe := cluster.Probe{
		"touch /.podns-task/local/conf/a /.podns-task/alloc/logs/x 2>&1 | grep -c 'Read-only '": "2",
		"cat /.podns-task/secrets/hidden/k /.podns-task/covered.conf 2>/dev/null":               "",
		"echo one >/.podns-task/secrets/hidden/new; cat /secrets/hidden/new":                    "one",
		"stat -c %a /secrets/hidden": "755",
	}
	probe.Exec(t, alloc, "main")

	// Links where the view has mount points lead podns nowhere.
	dir := cluster.NomadDir + "/alloc/" + alloc.ID
	node.Sh(t, "mkdir /opt/bait && cd "+dir+" && rmdir main/alloc && ln -s /opt/bait main/alloc")
	restart(t, alloc)
	alloc.WaitRestarted(t, "main", 1)
	if got := node.Sh(t, "ls -A /opt/bait"); got != "" {
		t.Errorf("podns made %q behind a link", got)
	}
	node.Sh(t, "cd "+dir+" && rm main/alloc && mv alloc/data/link alloc/data/real && ln -s real alloc/data/link")
	restart(t, alloc)
	alloc.WaitRestarted(t, "main", 2)
	cluster.Probe{
		"cat /alloc/data/real/conf/a":                                    "rendered",
		"touch /.podns-task/alloc/data/real/conf/x 2>/dev/null; echo $?": "1",
	}.Exec(t, alloc, "main")
}

func TestTemplateProgramFindsItsMountsBesideItself(t *testing.T) {
	node := onNode(t)
	const variable = "templates/program"
	set := func(value string) {
		t.Helper()
		_, _, err := node.Cluster.API.Variables().Create(&api.Variable{Path: variable, Items: api.VariableItems{"value": value}}, &api.WriteOptions{Namespace: trusted})
		testenv.Must(t, err)
	}
	node.WriteFile(t, "/opt/shown/beside", "volume ")
	alloc := runTrusted(t, node, alone(cluster.Task{
		User: "root", Script: idle,
		Config: `volumes = ["/opt/shown/beside:/beside:ro", "/opt/shown:/srv/shown:ro"]`,
		HCL: template("run.sh", "755", `#!/bin/sh
cd "$(dirname "$(readlink -f "$0")")" && cat alloc/data/note beside srv/shown/beside
echo {{ with nomadVar "`+variable+`" }}{{ .value }}{{ end }}`),
	}))
	set("first")
	alloc.WaitRunning(t)
	cluster.Probe{"printf 'alloc ' >/alloc/data/note; /run.sh": "alloc volume volume first"}.Exec(t, alloc, "main")

	set("second")
	testenv.Eventually(t, func() error {
		if got := alloc.Sh(t, "main", "/run.sh"); got != "alloc volume volume second" {
			return fmt.Errorf("the program prints %q", got)
		}
		return nil
	})

	// The view's mount points do not become the task's own files.
	restart(t, alloc)
	alloc.WaitRestarted(t, "main", 1)
	cluster.Probe{
		"/run.sh": "alloc volume volume second",
		"touch /srv/x /.podns-task/srv/x 2>&1 | grep -c 'Read-only '": "2",
	}.Exec(t, alloc, "main")
}
