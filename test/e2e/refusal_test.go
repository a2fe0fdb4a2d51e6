//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"maps"
	"regexp"
	"strings"
	"testing"

	"github.com/hashicorp/nomad/api"

	"podns/test/cluster"
	"podns/test/testenv"
)

// runAsGuest runs a group in a Nomad namespace that has no grants.
func runAsGuest(t *testing.T, node *cluster.Node, group cluster.Group) *cluster.Alloc {
	t.Helper()
	_, err := node.Cluster.API.Namespaces().Register(&api.Namespace{Name: "guest"}, nil)
	testenv.Must(t, err)
	job := node.Parse(t, group.Job())
	job.Namespace = new("guest")
	return node.Cluster.Submit(t, job).Allocs(t, 1)[0]
}

// refusal waits for a task to fail without having run, and returns the reason.
func refusal(t *testing.T, alloc *cluster.Alloc, task string) string {
	t.Helper()
	state := alloc.Wait(t, func(info *api.Allocation) error {
		if state := info.TaskStates[task]; state == nil || !state.Failed && state.StartedAt.IsZero() {
			return errors.New("the task has neither started nor failed")
		}
		return nil
	}).TaskStates[task]
	if !state.StartedAt.IsZero() {
		t.Fatalf("task %q started", task)
	}
	return alloc.WaitEvent(t, task, api.TaskDriverFailure).DisplayMessage
}

func TestRefusalNamesTheCauseAndTheRemedy(t *testing.T) {
	t.Parallel()
	web := cluster.Task{Name: "web", Script: idle}
	for _, tc := range []struct {
		name  string
		meta  map[string]string
		tasks []cluster.Task
		want  []string
	}{
		{
			name:  "missing command",
			tasks: []cluster.Task{{Name: "web", Config: `command = "/opt/app/server"`}},
			want:  []string{"/opt/app/server", "host_root"},
		},
		{
			name:  "misspelt key",
			meta:  map[string]string{"podns_hostnme": "shop"},
			tasks: []cluster.Task{web},
			want:  []string{"podns_hostnme", "did you mean", "podns_hostname"},
		},
		{
			name:  "bad value",
			meta:  map[string]string{"podns_share": "pids"},
			tasks: []cluster.Task{web},
			want:  []string{"podns_share", "pids", "ipc", "none"},
		},
		{
			name: "tasks disagree",
			tasks: []cluster.Task{
				{Name: "first", Script: idle, HCL: sidecar + "\nmeta { podns_hostname = \"north\" }"},
				{Name: "web", Script: idle, HCL: `meta { podns_hostname = "south" }`},
			},
			want: []string{"podns_hostname", "north", "south", "group"},
		},
		{
			name:  "granted to another namespace",
			meta:  map[string]string{"podns_trace": "true"},
			tasks: []cluster.Task{web},
			want:  []string{"allow {", `"guest"`, "trace"},
		},
	} {
		t.Run(tc.name, func(t *testing.T) {
			onBothNodes(t, func(t *testing.T, node *cluster.Node) {
				group := pod(tc.tasks...)
				maps.Copy(group.Meta, tc.meta)
				testenv.WantContains(t, refusal(t, runAsGuest(t, node, group), "web"), tc.want...)
			})
		})
	}
}

func TestPastingARefusalGrantsAllThatWasLacking(t *testing.T) {
	t.Parallel()
	node := cluster.NewNode(t, cluster.NodeConfig{})
	group := pod(cluster.Task{Name: "web", User: "root", Script: idle, Config: "cap_add = [\"net_admin\"]\nipc_mode = \"host\""})
	group.Meta["podns_trace"] = "true"
	group.Meta["podns_sysctl"] = "net.core.somaxconn=321"

	message := refusal(t, runAsGuest(t, node, group), "web")
	block := regexp.MustCompile(`(?s)allow \{.*\}`).FindString(message)
	testenv.WantContains(t, block, `"guest"`, "root", "net_admin", "host_namespaces", "trace", "net.core.somaxconn")

	node.StopAgent()
	node.ConfigurePlugin(t, block)
	node.StartAgent(t)
	cluster.Probe{
		"id -u":                        "0",
		"sysctl -n net.core.somaxconn": "321",
		"readlink /proc/self/ns/ipc":   node.Sh(t, "readlink /proc/self/ns/ipc"),
		"ip link set lo mtu 1500":      "",
	}.Exec(t, runAsGuest(t, node, group).WaitRunning(t), "web")
	testenv.WantContains(t, refusal(t, node.Run(t, group.Job()), "web"), "allow {", `"default"`)
}

func TestEventsAreShortWhateverTheJobSays(t *testing.T) {
	long := strings.Repeat("é", 100_000)
	alloc := onNode(t).Run(t, cluster.Group{Tasks: []cluster.Task{
		{Name: "app", Script: idle, Config: fmt.Sprintf("dns_servers = [%q]\nwork_dir = \"/%[1]s\"", long)},
	}}.Job())
	alloc.WaitEvent(t, "app", api.TaskDriverMessage, "dns_servers", "is not an IP address")
	alloc.WaitEvent(t, "app", api.TaskDriverFailure, "file name too long")
	for _, event := range alloc.Info(t).TaskStates["app"].Events {
		if size := len(event.DisplayMessage); size > 9<<10 {
			t.Errorf("a %s event has %d bytes", event.Type, size)
		}
	}
}
