//go:build e2e

package cli

import (
	"encoding/json"
	"errors"
	"os"
	"os/exec"
	"strings"
	"testing"

	"podns/test/cluster"
	"podns/test/testenv"
)

func TestMain(m *testing.M) { os.Exit(cluster.Main(m)) }

const (
	installed = cluster.PluginDir + "/podns"
	idle      = "exec sleep 1000"
)

// The exit codes that docs/cli.md promises.
const (
	failed   = 1
	usage    = 2
	problems = 3
)

// onSharedNode is for tests that only run jobs and look at them.
func onSharedNode(t *testing.T) *cluster.Node {
	t.Helper()
	t.Parallel()
	return cluster.SharedNode(t, cluster.NodeConfig{
		Plugin: `
			cni { chain = ["tuned"] }
			allow {
				namespaces = ["default"]
				host_paths = ["/srv/granted"]
			}`,
		Files: map[string]string{
			"/etc/podns/net.d/tuned.conflist": `{"cniVersion": "1.0.0", "name": "tuned", "plugins": [{"type": "tuning", "mtu": 1400}]}`,
		},
	})
}

// outcome is how a command ended.
type outcome struct{ cluster.Result }

// podns runs the binary under test on a node, from where it was built.
func podns(t *testing.T, node *cluster.Node, args ...string) outcome {
	t.Helper()
	return run(t, node.Command(os.Getenv("PODNS_BINARY"), args...))
}

func run(t *testing.T, cmd *exec.Cmd) outcome {
	t.Helper()
	var stdout, stderr strings.Builder
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := cmd.Run(); !errors.As(err, new(*exec.ExitError)) {
		testenv.Must(t, err)
	}
	return outcome{cluster.Result{Stdout: stdout.String(), Stderr: stderr.String(), Code: cmd.ProcessState.ExitCode()}}
}

// want checks the exit code, and that the output has all the parts.
func (o outcome) want(t *testing.T, code int, parts ...string) outcome {
	t.Helper()
	if o.Code != code {
		t.Fatalf("exit code %d, want %d:\n%s%s", o.Code, code, o.Stdout, o.Stderr)
	}
	testenv.WantContains(t, o.Stdout+o.Stderr, parts...)
	return o
}

func decode[T any](t *testing.T, o outcome) (value T) {
	t.Helper()
	if err := json.Unmarshal([]byte(o.Stdout), &value); err != nil {
		t.Fatalf("%v in:\n%s%s", err, o.Stdout, o.Stderr)
	}
	return value
}

// webPod is a job that answers "hello" on the port http.
func webPod(mode string) string {
	return `job "web" {
		group "app" {
			network {
				mode = "` + mode + `"
				port "http" { to = 80 }
			}
			task "web" {
				driver = "podns"
				config {
					command = "/bin/sh"
					args    = ["-c", "echo hello >/local/index.html; exec busybox httpd -f -h /local"]
				}
			}
		}
	}`
}

func restart(t *testing.T, node *cluster.Node) {
	t.Helper()
	node.StopAgent()
	node.StartAgent(t)
}

func TestUsage(t *testing.T) {
	node := onSharedNode(t)
	podns(t, node).want(t, 0, "Examples:", "doctor", "completion")
	podns(t, node, "docter").want(t, usage, "Did you mean", "doctor")
	podns(t, node, "inspect").want(t, usage, `podns inspect --help`)
	podns(t, node, "ps", "--jason").want(t, usage, "--jason")
	podns(t, node, "debug", "5f3a", "web", "--", "ls").want(t, usage, "--task")
	podns(t, node, "debug", "5f3a", "ls", "-l").want(t, usage, "go after --")
	podns(t, node, "debug", "-it", "5f3a").want(t, usage, "a terminal needs no flag")
	podns(t, node, "completion", "bash").want(t, 0, "complete ")

	// Nomad's spelling of a flag works too.
	version := decode[struct{ Version string }](t, podns(t, node, "version", "-json")).Version
	if fingerprint := node.Info(t).Attributes["driver.podns.version"]; version != fingerprint {
		t.Errorf("the command says %q, and the fingerprint %q", version, fingerprint)
	}
	const public = "/opt/podns-for-all" // others cannot enter plugin_dir
	node.Sh(t, "cp "+installed+" "+public)
	run(t, node.Command("setpriv", "--reuid=65534", public, "ps")).want(t, failed, "needs root")
}
