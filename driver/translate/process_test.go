package translate

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"podns/driver/config"
	"podns/driver/policy"
	"podns/image"
	"podns/test/testenv"
)

func TestCommandLineFollowsDockerEngine(t *testing.T) {
	full := image.Config{Entrypoint: []string{"entry"}, Cmd: []string{"cmd"}}
	for name, tc := range map[string]struct {
		keys  config.Task
		image image.Config
		want  []string // nil for an error
	}{
		"the image's":                    {config.Task{}, full, []string{"entry", "cmd"}},
		"args replace Cmd":               {config.Task{Args: []string{"a"}}, full, []string{"entry", "a"}},
		"empty args do not":              {config.Task{Args: []string{}}, full, []string{"entry", "cmd"}},
		"command is not split":           {config.Task{Command: "a b", Args: []string{"c"}}, full, []string{"entry", "a b", "c"}},
		"entrypoint discards Cmd":        {config.Task{Entrypoint: []string{"e"}}, full, []string{"e"}},
		"an empty entrypoint keeps Cmd":  {config.Task{Entrypoint: []string{}}, full, []string{"cmd"}},
		"a blank entrypoint clears both": {config.Task{Entrypoint: []string{""}}, full, nil},
		"a blank entrypoint and args":    {config.Task{Entrypoint: []string{""}, Args: []string{"a"}}, full, []string{"a"}},
		"a blank one in the image":       {config.Task{}, image.Config{Entrypoint: []string{""}, Cmd: []string{"cmd"}}, []string{"cmd"}},
		"nothing anywhere":               {config.Task{}, image.Config{}, nil},
	} {
		t.Run(name, func(t *testing.T) {
			tc.keys.Image = "app:1"
			plan := newRequest(t, tc.keys).plan(t)
			if err := plan.UseImage(&image.Image{Config: tc.image}); tc.want == nil {
				wantError(t, err, "set command or entrypoint")
			} else {
				testenv.Must(t, err)
				equal(t, "arguments", plan.Task.OCI.Process.Args, tc.want)
			}
		})
	}
}

func TestStopSignalAsImagesSpellIt(t *testing.T) {
	for text, want := range map[string]unix.Signal{"": unix.SIGTERM, "SIGQUIT": unix.SIGQUIT, "winch": unix.SIGWINCH, "9": unix.SIGKILL, "SIGRTMIN+3": 37} {
		plan := newRequest(t, config.Task{}).plan(t)
		testenv.Must(t, plan.UseImage(&image.Image{Config: image.Config{Cmd: []string{"app"}, StopSignal: text}}))
		equal(t, text, plan.StopSignal, want)
	}
	plan := newRequest(t, config.Task{}).plan(t)
	testenv.Must(t, plan.UseImage(&image.Image{Config: image.Config{Cmd: []string{"app"}, StopSignal: "SIGNOPE"}}))
	equal(t, "an unknown one", plan.StopSignal, unix.SIGTERM)
	testenv.WantContains(t, strings.Join(plan.Notices, "\n"), `STOPSIGNAL "SIGNOPE"`)
}

func TestVolumesOfAnImageYieldToTheTasksMounts(t *testing.T) {
	plan := newRequest(t, config.Task{
		Volumes: []string{"local:/mounted/"},
		Mount:   []config.Mount{{Target: "/anonymous"}, {Type: "tmpfs", Target: "/run"}},
	}).plan(t)
	volumes := []string{"/", "/mounted", "/mounted/below", "relative/", "/run/", "/anonymous"}
	testenv.Must(t, plan.UseImage(&image.Image{Config: image.Config{Cmd: []string{"app"}, Volumes: volumes}}))
	equal(t, "volumes", plan.Task.Root.Image.Volumes, []string{"/anonymous", "/mounted/below", "/relative"})
}

func TestInitSystemsWhereTheyCannotBePID1(t *testing.T) {
	plain, s6, pointing := t.TempDir(), t.TempDir(), t.TempDir()
	testenv.Must(t, os.MkdirAll(filepath.Join(s6, "etc/s6-overlay"), 0o755))
	testenv.Must(t, os.Symlink(filepath.Join(s6, "etc"), filepath.Join(pointing, "etc")))
	for name, tc := range map[string]struct {
		command, layer   string
		refused, noticed bool
	}{
		"systemd":                       {"/sbin/init", plain, true, false},
		"s6":                            {"/init", s6, true, false},
		"s6 behind a script":            {"/start.sh", s6, false, true},
		"an unknown init":               {"/init", plain, false, true},
		"an ordinary program":           {"/app", plain, false, false},
		"a link to the host's own file": {"/app", pointing, false, false},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRequest(t, config.Task{})
			r.nomad.Env["NOMAD_META_podns_share"], r.nomad.Env["NOMAD_META_podns_trace"] = "pid", "true"
			plan := r.grant(policy.Grant{Trace: true}).plan(t)
			err := plan.UseImage(&image.Image{Layers: []string{plain, tc.layer}, Config: image.Config{Cmd: []string{tc.command}}})
			equal(t, "refused", err != nil, tc.refused)
			equal(t, "noticed", len(plan.Notices) > 0, tc.noticed)
		})
	}
}
