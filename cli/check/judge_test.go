package check

import (
	"fmt"
	"testing"

	"podns/cli/command"
	"podns/cluster/agent"
	"podns/driver/config"
	"podns/test/testenv"
)

func TestNamesAndNodesThatTheDriverRefusesFail(t *testing.T) {
	plugin := config.DefaultPlugin()
	node, err := plugin.Resolve()
	testenv.Must(t, err)
	for want, fields := range map[string]string{
		"rename the task":         `"Name": ".."`,
		"a task could have made":  `"Name": "t", "Config": {"devices": [{"host_path": "/srv/made"}]}`,
		`csi_plugins = ["disks"]`: `"Name": "t", "CSIPluginConfig": {"Type": "controller", "ID": "disks"}`,
		`csi_plugins = ["other"]`: `"Name": "t", "CSIPluginConfig": {"Type": "controller", "ID": "../node/other"}`,
		"csi_plugin's id":         `"Name": "t", "CSIPluginConfig": {"Type": "node", "ID": "."}`,
		"under another id":        `"Name": "t", "VolumeMounts": [{"Volume": "astray", "Destination": "/data"}]`,
	} {
		j, err := decodeJSON(fmt.Appendf(nil, `{"ID": "j", "TaskGroups": [{
			"Name": "g", "Volumes": {"astray": {"Type": "csi", "Source": "../x"}},
			"Tasks": [{"Driver": "podns", "Config": {"image": "app"}, %s}]
		}]}`, fields))
		testenv.Must(t, err)
		subjects := judge(node, &agent.Agent{}, j)
		if len(subjects) != 1 || subjects[0].Level != command.Fail || len(subjects[0].Findings) != 1 {
			t.Fatalf("a task with %s is judged %v", fields, subjects)
		}
		testenv.WantContains(t, subjects[0].Findings[0].Message, want)
	}
}
