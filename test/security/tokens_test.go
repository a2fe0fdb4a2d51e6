//go:build e2e

package security

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"podns/test/cluster"
	"podns/test/images"
	"podns/test/testenv"
)

func TestTokensAreWrittenNowhere(t *testing.T) {
	t.Parallel()
	c := cluster.New(t, cluster.Config{ACL: true})
	node := c.AddNode(t, cluster.NodeConfig{
		NoCNI:  true,
		Agent:  `log_level = "trace"`,
		Plugin: `dns { token_file = "/etc/podns/token" }`,
		Files:  map[string]string{"/etc/podns/token": c.Token},
	})
	registry := images.Serve(t, node)
	image := registry.Push(t, "app:1", images.Shell(t))
	const password, rendered = "registry-hunter2", "template-hunter2"
	run := func(image, config string) *cluster.Alloc {
		group := alone(cluster.Task{
			Config: fmt.Sprintf("image = %q\nauth {\nusername = \"me\"\npassword = %q\n}\n%s", image, password, config),
			HCL: `identity { env = true }
			service {
				name     = "app"
				provider = "nomad"
				port     = "http"
			}
			template {
				destination = "secrets/env"
				data        = "SECRET=template-{{ toLower \"HUNTER2\" }}" # Nomad logs a template's source
				env         = true
			}`,
		})
		group.HCL = "network {\nport \"http\" {}\n}"
		group.Meta = map[string]string{"podns_share": "all", "podns_catalog": "default"}
		return node.Run(t, group.Job())
	}
	running := run(image, "command = \"sleep\"\nargs = [\"1000\"]").WaitRunning(t)
	// The catalog shows that the driver has used its own token.
	got := running.Sh(t, "main", "until grep -q app /alloc/podns/services.json; do sleep 0.1; done; echo $SECRET $NOMAD_TOKEN")
	identity, ok := strings.CutPrefix(got, rendered+" ")
	if !ok {
		t.Fatalf("the task's secret and identity are %q", got)
	}

	places := map[string]string{}
	for i, alloc := range []*cluster.Alloc{
		running, run(registry.Host+"/unknown:1", ""), run(image, `command = "missing"`), run(image, "privileged = true"),
	} {
		if alloc != running {
			refusal(t, alloc)
		}
		events, err := json.Marshal(alloc.Info(t).TaskStates)
		testenv.Must(t, err)
		places[fmt.Sprint("the events of job ", i)] = string(events)
		readAll(t, alloc.Path("alloc"), places)
	}
	places["the agent's log"] = node.AgentLog(t)
	places["a command line"] = fmt.Sprint(node.Processes(t))
	readAll(t, node.Path("/run/podns"), places)
	readAll(t, node.Path(cluster.DataDir), places)
	testenv.WantContains(t, places[node.Path("/run/podns/pods/"+running.ID+"/containers/main/state.json")], running.ID)

	header, _, _ := strings.Cut(identity, ".") // which all of the cluster's identities share
	for name, secret := range map[string]string{
		"the driver's token": c.Token, "a template's secret": rendered, "the registry's password": password,
		"the registry's login": base64.StdEncoding.EncodeToString([]byte("me:" + password)),
		"an identity":          header,
	} {
		for place, text := range places {
			if strings.Contains(text, secret) {
				t.Errorf("%s is in %s", name, place)
			}
		}
	}
}

// readAll adds the regular files beneath dir, by path.
func readAll(t *testing.T, dir string, files map[string]string) {
	t.Helper()
	testenv.Must(t, filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		// Failed tasks are still being removed, and pinned namespaces cannot be read.
		if err == nil && entry.Type().IsRegular() {
			content, _ := os.ReadFile(path)
			files[path] = string(content)
		} else if path == dir {
			return err
		}
		return nil
	}))
}

func TestOtherUsersOfTheNodeCannotEnterAPodsState(t *testing.T) {
	node := onNode(t)
	image := images.Serve(t, node).Push(t, "app:1", images.Shell(t))
	alloc := node.Run(t, alone(cluster.Task{Script: idle, Config: fmt.Sprintf("image = %q", image)}).Job()).WaitRunning(t)
	for _, path := range []string{"/run/podns/pods/" + alloc.ID + "/shm", cluster.DataDir + "/pods/" + alloc.ID + "/tasks/main/upper"} {
		got := node.Sh(t, fmt.Sprintf("test -d %[1]s; setpriv --reuid nobody --regid nogroup --clear-groups ls %[1]s 2>&1 || true", path))
		testenv.WantContains(t, got, denied)
	}
}
