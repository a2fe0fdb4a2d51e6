//go:build e2e

package e2e

import (
	"archive/zip"
	"bytes"
	"crypto/sha256"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"testing"

	"podns/test/cluster"
	"podns/test/testenv"
)

func TestDemo(t *testing.T) {
	t.Parallel()
	testenv.WantContains(t, testenv.Run(t, cluster.Path("scripts/isolate"), cluster.Path("scripts/demo")),
		"1.1 haproxy", "Hello from the workload", "podns-pause", "busybox httpd", "a note from web on app-",
		"environ: Permission denied", "web.env: Permission denied", "The pod is gone")
}

func TestFetchReleaseInstallsOnlyWhatIsPinned(t *testing.T) {
	t.Parallel()
	var archive bytes.Buffer
	writer := zip.NewWriter(&archive)
	file, err := writer.Create("nomad")
	testenv.Must(t, err)
	fmt.Fprint(file, "#!/bin/sh\necho from the mirror\n")
	testenv.Must(t, writer.Close())

	name := "nomad_1.11.3_linux_" + runtime.GOARCH + ".zip"
	mux := http.NewServeMux()
	mux.HandleFunc("/nomad/1.11.3/"+name, func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(archive.Bytes()) })
	mirror := httptest.NewServer(mux)
	defer mirror.Close()

	checksums := filepath.Join(t.TempDir(), "SHA256SUMS")
	testenv.Must(t, os.WriteFile(checksums, fmt.Appendf(nil, "%x  %s\n", sha256.Sum256(archive.Bytes()), name), 0o600))

	for _, tc := range []struct{ name, version, checksums, refusal string }{
		{name: "matching", version: "1.11.3", checksums: checksums},
		{name: "not the real release", version: "1.11.3", refusal: "not the pinned"},
		{name: "unknown version", version: "0.0.1", refusal: "no checksum is pinned"},
	} {
		t.Run(tc.name, func(t *testing.T) {
			dir := t.TempDir()
			cmd := exec.Command(cluster.Path("scripts/fetch-release"), "nomad", tc.version, dir)
			cmd.Env = []string{"PATH=" + os.Getenv("PATH"), "PODNS_RELEASES=" + mirror.URL, "PODNS_CHECKSUMS=" + tc.checksums}
			out, err := cmd.CombinedOutput()
			if (err != nil) != (tc.refusal != "") {
				t.Fatalf("got error %v:\n%s", err, out)
			}
			testenv.WantContains(t, string(out), tc.refusal)
			if err == nil {
				testenv.WantContains(t, testenv.Run(t, filepath.Join(dir, "nomad")), "from the mirror")
			} else if left, _ := os.ReadDir(dir); len(left) > 0 {
				t.Errorf("a refused download left %v", left)
			}
		})
	}
}
