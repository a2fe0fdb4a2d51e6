//go:build e2e

package security

import (
	"strings"
	"testing"

	"podns/test/cluster"
	"podns/test/testenv"
)

func TestTaskNameStaysInItsDirectory(t *testing.T) {
	t.Parallel()
	// Nomad builds such a task's directory before it asks the driver, so no other test gets this node.
	node := cluster.NewNode(t, cluster.NodeConfig{NoCNI: true})
	for _, name := range []string{"..", ".", "two\nlines"} {
		alloc := node.Run(t, cluster.Group{Tasks: []cluster.Task{{Name: name, Script: idle}}}.Job())
		testenv.WantContains(t, refusalOf(t, alloc, name), "rename the task")
	}
}

func TestUnusualNamesWork(t *testing.T) {
	node := onNode(t)
	var group cluster.Group
	for _, name := range []string{"my task", "v1.2", "...", ".hidden", "-x", "a:b,c=d", "日本語", "local", "x.scope", strings.Repeat("long", 55)} {
		group.Tasks = append(group.Tasks, cluster.Task{Name: name, Script: `echo "$NOMAD_TASK_NAME" >/local/name; echo "I am $(cat /local/name)."; ` + idle})
	}
	job := node.Parse(t, group.Job())
	job.ID, job.TaskGroups[0].Name = new(*job.ID+";A=b"), new("../..")
	alloc := node.Cluster.Submit(t, job).Allocs(t, 1)[0]
	for _, task := range group.Tasks {
		alloc.WaitLog(t, task.Name, "I am "+task.Name+".")
	}
}
