//go:build e2e

package cli

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"podns/test/cluster"
	"podns/test/images"
	"podns/test/testenv"
)

// check runs "podns check" on a job's text.
func check(t *testing.T, node *cluster.Node, job string, flags ...string) outcome {
	t.Helper()
	cmd := node.Command(installed, append([]string{"check", "-"}, flags...)...)
	cmd.Stdin = strings.NewReader(job)
	return run(t, cmd)
}

func group(body string) string { return "job \"j\" {\ngroup \"g\" {\n" + body + "\n}\n}\n" }

func task(name, driver, config string, more ...string) string {
	return fmt.Sprintf("task %q {\ndriver = %q\nconfig {\n%s\n}\n%s\n}\n", name, driver, config, strings.Join(more, "\n"))
}

func TestCheck(t *testing.T) {
	node := onSharedNode(t)
	const (
		image   = `image = "nginx:1.29"` + "\n"
		bridge  = "network { mode = \"bridge\" }\n"
		twoTo80 = "network {\nport \"a\" { to = 80 }\nport \"b\" { to = 80 }\n}\n"
	)
	for name, c := range map[string]struct {
		job   string
		code  int
		parts []string
	}{
		"docker":       {group(task("t", "docker", image+`volumes = ["local/x:/x", "/srv/granted/a:/a"]`)), 0, []string{"can move from docker"}},
		"exec":         {group(task("t", "exec", `command = "/bin/true"`)), 0, []string{"can move from exec"}},
		"chroot_env":   {group(task("t", "exec", `command = "/opt/app/run"`)), 0, []string{"does not see the host's /opt/app/run"}},
		"other driver": {group(task("t", "raw_exec", `command = "x"`)), 0, []string{"stays on raw_exec"}},
		"misspelt key": {group(task("t", "podns", image+`comand = "x"`)), problems, []string{"will not start", `did you mean "command"`}},
		"engine key":   {group(task("t", "docker", image+`volume_driver = "nfs"`)), problems, []string{"needs changes", "volume_mount"}},
		"grants": {
			group(task("t", "docker", image+"cap_add = [\"net_admin\"]\nvolumes = [\"/etc:/host:ro\"]")),
			problems, []string{"cap_add needs", "volumes needs", `"/etc:ro" gives away the node`, "allow {", `caps = ["net_admin"]`, `host_paths = ["/etc:ro"]`},
		},
		"root":      {group(task("t", "exec", `command = "id"`, `user = "root"`)), problems, []string{"root = true"}},
		"meta":      {group(`meta { podns_shares = "all" }` + "\n" + task("t", "podns", image)), problems, []string{`did you mean "podns_share"`}},
		"disagree":  {group(task("a", "podns", image) + task("b", "podns", image, `meta { podns_share = "all" }`)), problems, []string{"disagree on podns_share"}},
		"same port": {group(twoTo80 + task("a", "docker", image+`ports = ["a"]`) + task("b", "docker", image+`ports = ["b"]`)), problems, []string{"also publishes port 80", "make its program listen on that port"}},
		"no port":   {group(task("t", "docker", image+`ports = ["http"]`)), problems, []string{`has no port "http"`}},
		"variables of the node": {
			group(task("t", "docker", "image = \"r/${attr.cpu.arch}\"\nhostname = \"${node.unique.name}\"\nwork_dir = \"${NOMAD_TASK_DIR}\"")),
			0, []string{"only the node can fill in", "node.unique.name"},
		},
		"variable in a notice": {
			group(task("t", "docker", image+`dns_servers = ["${attr.unique.network.ip-address}"]`)), 0, []string{"only the node can fill in"},
		},
		"read-only source that is not here": {
			group(task("t", "docker", image+`volumes = ["/srv/absent/:/a:z,ro"]`)), problems, []string{`"/srv/absent:ro" is enough`},
		},
		"constraint": {
			group("constraint {\nattribute = \"${attr.driver.docker.version}\"\noperator = \"is_set\"\n}\n" + task("t", "docker", image)),
			0, []string{"${attr.driver.docker.version} ties placement"},
		},
		"docker.sock": {group(task("t", "docker", image+`volumes = ["/srv/granted/docker.sock:/s"]`)), problems, []string{"mounts docker.sock", "no Docker Engine listens"}},
		"template of root's": {
			group(task("t", "exec", `command = "id"`, "template {\ndata = \"x\"\ndestination = \"secrets/key\"\nperms = \"600\"\n}")),
			0, []string{`cannot read the template "secrets/key"`},
		},
		"hostname": {group("network {\nmode = \"bridge\"\nhostname = \"db\"\n}\n" + task("t", "docker", image)), problems, []string{`podns_hostname = "db"`}},
		"bad HCL":  {`job "j" {`, failed, []string{"Unclosed"}},
		"no name":  {`{"ID": "j", "TaskGroups": [{"Tasks": []}]}`, failed, []string{"give every group a name"}},
		"empty":    {"", failed, nil},
		"from Windows": {
			"\ufeff" + strings.ReplaceAll(group(bridge+task("t", "podns", image)), "\n", "\r\n"), 0, []string{"is valid"},
		},
	} {
		t.Run(name, func(t *testing.T) { check(t, node, c.job).want(t, c.code, c.parts...) })
	}

	t.Run("namespace", func(t *testing.T) {
		job := group(task("t", "podns", image+`volumes = ["/srv/granted:/a"]`))
		check(t, node, job, "--namespace", "other").want(t, problems, `namespaces = ["other"]`)
	})
	t.Run("strict", func(t *testing.T) {
		check(t, node, group(task("t", "exec", `command = "/bin/true"`)), "--strict").want(t, 0)
		noted := group(task("t", "exec", `command = "/opt/app/run"`))
		check(t, node, noted, "--strict").want(t, problems, "note: ", "these notes fail the job")
		check(t, node, noted, "--strict", "--json").want(t, problems, `"ok": false`)
	})
	t.Run("unknown key of the plugin", func(t *testing.T) {
		config := filepath.Join(t.TempDir(), "client.hcl")
		testenv.Must(t, os.WriteFile(config, []byte(`plugin "podns" { config { images { allowed_registries = ["r.test"] } } }`), 0o600))
		o := check(t, node, group(task("t", "podns", image)), "--config", config).want(t, failed, `unknown key "images.allowed_registries"`)
		if strings.Contains(o.Stderr, "insecure") {
			t.Errorf("the advice weakens the node: %s", o.Stderr)
		}
	})
	t.Run("variables", func(t *testing.T) {
		job := "variable \"caps\" { type = list(string) }\nvariable \"image\" {}\n" + group(task("t", "podns", "image = var.image\ncap_add = var.caps"))
		node.WriteFile(t, "/opt/check.vars", `image = "redis"`)
		check(t, node, job, "--var-file", "/opt/check.vars", "-var", `caps=["sys_time"]`).want(t, problems, `caps = ["sys_time"]`)
	})
	t.Run("examples", func(t *testing.T) {
		path := cluster.Path("examples/sidecar.nomad.hcl")
		reports := decode[[]struct {
			OK       bool
			Subjects []struct{ Task, Level string }
		}](t, podns(t, node, "check", "--json", path).want(t, 0))
		if got := fmt.Sprint(reports); got != "[{true [{web ok} {proxy ok}]}]" {
			t.Errorf("got %s", got)
		}
		check(t, node, node.Sh(t, "nomad job run -output "+path)).want(t, 0, "is valid")
	})
	t.Run("no such job", func(t *testing.T) {
		if o := podns(t, node, "check", "web.nomad").want(t, failed, "no such file", "job not found"); strings.Contains(o.Stdout, "Judged") {
			t.Errorf("nothing was judged:\n%s", o.Stdout)
		}
	})
}

func TestCheckGroupsThatStillNeedDocker(t *testing.T) {
	node := onSharedNode(t)
	job := func(sidecarTask string) string {
		return group("network { mode = \"bridge\" }\nservice {\nname = \"api\"\nport = 80\nconnect {\nsidecar_service {}\n" + sidecarTask + "\n}\n}\n" +
			task("t", "podns", `image = "api"`))
	}
	o := check(t, node, job("")).want(t, 0, `Envoy of service "api" with docker`)
	block := regexp.MustCompile(`(?s)sidecar_task \{.*\}`).FindString(o.Stdout)
	if o := check(t, node, job(block)).want(t, 0, `"connect-proxy-api" of group "g" is valid`); strings.Contains(o.Stdout, "note:") {
		t.Errorf("still a note:\n%s", o.Stdout)
	}

	config := filepath.Join(t.TempDir(), "client.hcl")
	testenv.Must(t, os.WriteFile(config, []byte(`plugin "podns" { config { create_network = true } }`), 0o600))
	check(t, node, job(""), "--config", config).want(t, problems, "cannot join a network that podns made")
	mixed := group("network { mode = \"bridge\" }\n" + task("a", "podns", `image = "a"`) + task("b", "docker", `image = "b"`))
	check(t, node, mixed).want(t, 0)
	check(t, node, mixed, "--config", config).want(t, problems, "both insist on making")
}

// What check says of a docker job is what the driver then does with it.
func TestMoveADockerJob(t *testing.T) {
	node := onSharedNode(t)
	name := images.Serve(t, node).Push(t, "app:1", images.Shell(t))
	job := func(driver, more string) string {
		return group(task("app", driver, fmt.Sprintf("image = %q\nargs = [\"sleep\", \"1000\"]\n%s", name, more)))
	}
	const aliases = `network_aliases = ["app"]`
	check(t, node, job("docker", aliases)).want(t, problems, "network_aliases is not supported")
	node.Run(t, job("podns", aliases)).WaitEvent(t, "app", "Driver Failure", "network_aliases is not supported")

	check(t, node, job("docker", "")).want(t, 0, `set driver = "podns"`)
	alloc := node.Run(t, job("podns", "")).WaitRunning(t)
	podns(t, node, "check", alloc.Job.ID).want(t, 0, "is valid")
}
