//go:build failpoints

package cni

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"podns/internal/failpoint"
	"podns/test/testenv"
)

func (r *rig) liveElsewhere() error {
	encoded, err := json.Marshal(r)
	testenv.Must(r.T, err)
	cmd := exec.Command("/proc/self/exe")
	cmd.Env = append(os.Environ(), "TEST_LIFE="+string(encoded))
	return cmd.Run()
}

// After a crash at any step, both Detach and another Attach must finish the job.
func TestCrashAtEveryStep(t *testing.T) {
	testenv.Root(t)
	testenv.Must(t, os.MkdirAll(failpoint.SeenDir, 0o700))
	testenv.Must(t, os.MkdirAll(failpoint.ArmedDir, 0o700))
	t.Run("learn the steps", func(t *testing.T) { testenv.Must(t, threeProbes(t).liveElsewhere()) })
	steps, _ := filepath.Glob(failpoint.SeenDir + "/cni.*")
	if len(steps) == 0 {
		t.Fatal("no steps were seen")
	}
	for _, step := range steps {
		for _, next := range []string{"Attach", "Detach"} {
			t.Run(filepath.Base(step)+" then "+next, func(t *testing.T) {
				r := threeProbes(t)
				testenv.Must(t, os.WriteFile(filepath.Join(failpoint.ArmedDir, filepath.Base(step)), nil, 0o600))
				wantError(t, r.liveElsewhere(), "killed")
				if next == "Attach" {
					r.probes("chain", "edited")
					testenv.Must(t, r.attach())
				}
				testenv.Must(t, r.detach())
				r.nothingLeft()
			})
		}
	}
}
