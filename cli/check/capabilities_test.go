package check

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"podns/cli/command"
	"podns/cluster/agent"
	"podns/driver/config"
	"podns/test/testenv"
)

func TestWhatNeededExecsCapabilitiesIsNoted(t *testing.T) {
	plugin := config.DefaultPlugin()
	node, err := plugin.Resolve()
	testenv.Must(t, err)
	closed, open, file := t.TempDir(), t.TempDir(), filepath.Join(t.TempDir(), "client.hcl")
	testenv.Must(t, os.Chmod(closed, 0o755))
	testenv.Must(t, os.Chmod(open, 0o777))
	testenv.Must(t, os.WriteFile(file, fmt.Appendf(nil, `client {
		host_volume "closed" { path = %q }
		host_volume "open" { path = %q }
	}`, closed, open), 0o600))
	client, err := agent.Find([]string{file})
	testenv.Must(t, err)

	const port80 = `"ReservedPorts": [{"Label": "http", "Value": 80}]`
	mount := func(volume string) string {
		return `"VolumeMounts": [{"Volume": "` + volume + `", "Destination": "/v"}]`
	}
	for name, c := range map[string]struct{ network, task, sibling, want string }{
		"low port":                  {network: port80, want: "cannot listen on port 80"},
		"high port":                 {network: `"ReservedPorts": [{"Label": "http", "Value": 1024}]`},
		"low port of a pod":         {network: port80 + `, "Mode": "bridge"`},
		"low port, capability":      {network: port80, task: `"Config": {"cap_add": ["net_bind_service"]}`},
		"low port, none before":     {network: port80, task: `"Config": {"cap_drop": ["all"]}`},
		"low port of a sibling":     {network: port80, sibling: `, {"Name": "s", "Driver": "docker", "Config": {"image": "a", "ports": ["http"]}}`},
		"private template":          {task: `"Templates": [{"DestPath": "secrets/k", "Perms": "0600", "Uid": -1}]`, want: "set uid = 4321"},
		"the user's template":       {task: `"Templates": [{"Perms": "600", "Uid": 4321}]`},
		"the group's template":      {task: `"Templates": [{"Perms": "640", "Gid": 4322}]`},
		"template that Nomad reads": {task: `"Templates": [{"Perms": "600", "Envvars": true}]`},
		"ordinary templates":        {task: `"Templates": [{"Perms": "0644"}, {}]`},
		"closed volume":             {task: mount("closed"), want: `cannot write to volume "closed", which belongs`},
		"open volume":               {task: mount("open")},
		"read-only volume":          {task: mount("readable")},
		"volume elsewhere":          {task: mount("elsewhere"), want: "if that belongs to root"},
		"volume elsewhere, moved":   {task: mount("elsewhere") + `, "Driver": "podns"`},
		"an image never had these":  {task: mount("closed") + `, "Driver": "docker", "Config": {"image": "a"}`},
	} {
		t.Run(name, func(t *testing.T) {
			j, err := decodeJSON(fmt.Appendf(nil, `{"ID": "j", "TaskGroups": [{
				"Name": "g", "Networks": [{%s}],
				"Volumes": {
					"closed": {"Source": "closed"}, "open": {"Source": "open"},
					"readable": {"Source": "closed", "ReadOnly": true}, "elsewhere": {"Source": "elsewhere"}
				},
				"Tasks": [{"Name": "t", "Driver": "exec", "User": "4321:4322", "Config": {"command": "id"}, %s}%s]
			}]}`, c.network, cmp.Or(c.task, `"Env": {}`), c.sibling))
			testenv.Must(t, err)
			switch s := judge(node, client, j)[0]; {
			case c.want == "" && s.Level == command.OK:
			case c.want != "" && s.Level == command.Warn && len(s.Findings) == 1:
				testenv.WantContains(t, s.Findings[0].Message, "13 ambient capabilities", c.want)
			default:
				t.Errorf("the task is judged %v", s)
			}
		})
	}
}
