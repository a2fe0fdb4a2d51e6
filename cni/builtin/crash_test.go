//go:build failpoints

package builtin

import (
	"os"
	"path/filepath"
	"testing"

	"podns/internal/failpoint"
	"podns/netns"
	"podns/test/testenv"
)

// After a crash at any step, both a DEL and another ADD must finish the job.
func TestCrashAtEveryStep(t *testing.T) {
	keys := `, "subnets": ["10.88.0.0/30", "fd00:88::/64"]` + nomadPorts(8080)
	life := func(ns string) error {
		if _, err := plugin("ADD", "pod", ns, keys); err != nil {
			return err
		}
		_, err := plugin("DEL", "pod", ns, keys)
		return err
	}
	testenv.Root(t)
	testenv.Must(t, os.MkdirAll(failpoint.SeenDir, 0o700))
	testenv.Must(t, os.MkdirAll(failpoint.ArmedDir, 0o700))
	t.Run("learn the steps", func(t *testing.T) {
		freshHost(t)
		testenv.Must(t, life(testenv.NetNS(t)))
	})
	steps, _ := filepath.Glob(failpoint.SeenDir + "/builtin.*")
	if len(steps) == 0 {
		t.Fatal("no steps were seen")
	}
	for _, step := range steps {
		for _, next := range []string{"ADD", "DEL"} {
			t.Run(filepath.Base(step)+" then "+next, func(t *testing.T) {
				freshHost(t)
				ns := testenv.NetNS(t)
				testenv.Must(t, os.WriteFile(filepath.Join(failpoint.ArmedDir, filepath.Base(step)), nil, 0o600))
				wantError(t, life(ns), "killed")
				if next == "ADD" {
					mustPlugin(t, "ADD", "pod", ns, keys)
					serve(t, ns, ":80", "pod")
					answers(t, hostNS, "127.0.0.1:8080", "pod")
				}
				mustPlugin(t, "DEL", "pod", ns, keys)
				if filepath.Base(step) == "builtin.released" { // the veth is left to its namespace
					testenv.Must(t, netns.Remove(ns))
				}
				nothingLeft(t)
			})
		}
	}
}
