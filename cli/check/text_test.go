package check

import (
	"os"
	"path/filepath"
	"testing"

	"podns/test/testenv"
)

func TestJobFromWindowsIsReadAsUTF8(t *testing.T) {
	const job = "job \"café\" {}\r\n"
	path := filepath.Join(t.TempDir(), "job.hcl")
	for _, saved := range append(testenv.AsOnWindows(t, job), job) {
		testenv.Must(t, os.WriteFile(path, []byte(saved), 0o600))
		if got, err := readText(path); err != nil || string(got) != job {
			t.Errorf("%q: got %q, %v", saved, got, err)
		}
	}
}
