// Package testenv holds what the tests of several packages need: the gate for
// tests that change the system, throwaway network namespaces, and waiting.
package testenv

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"podns/netns"
)

// Isolated reports whether the process runs under scripts/isolate.
func Isolated() bool { return os.Getenv("PODNS_ISOLATED") != "" }

// Root gates a test that changes links, rules, mounts or cgroups. Such a test
// runs only under scripts/isolate, so a plain "go test" never touches the host.
func Root(tb testing.TB) {
	tb.Helper()
	if !Isolated() {
		tb.Skip("needs root in private namespaces: run make test-root")
	}
}

// NetNS returns the path of a new network namespace that ends with the test.
func NetNS(tb testing.TB) string {
	tb.Helper()
	Root(tb)
	path := filepath.Join(tb.TempDir(), "net")
	if err := netns.Create(path); err != nil {
		tb.Fatal(err)
	}
	tb.Cleanup(func() {
		if err := netns.Remove(path); err != nil {
			tb.Error(err)
		}
	})
	return path
}

// Run runs a program and returns its output; a failure ends the test.
func Run(tb testing.TB, name string, args ...string) string {
	tb.Helper()
	out, err := exec.Command(name, args...).CombinedOutput()
	if err != nil {
		tb.Fatalf("%s %q: %v\n%s", name, args, err, out)
	}
	return string(out)
}

// Must ends the test on an error.
func Must(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

// WantContains fails the test for each part that text lacks.
func WantContains(tb testing.TB, text string, parts ...string) {
	tb.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			tb.Errorf("no %q in:\n%.20000s", part, text)
		}
	}
}

// patience bounds a wait. It is generous because only a failing test uses it up.
const patience = 90 * time.Second

// Eventually waits until check returns nil, or fails the test with its last error.
func Eventually(tb testing.TB, check func() error) {
	tb.Helper()
	deadline := time.Now().Add(patience)
	for pause := 5 * time.Millisecond; ; pause = min(2*pause, 200*time.Millisecond) {
		err := check()
		if err == nil {
			return
		}
		if time.Now().After(deadline) {
			tb.Fatalf("still, after %v: %v", patience, err)
		}
		time.Sleep(pause)
	}
}

// ShimOf returns where scripts/build has left the executable that a binary carries.
func ShimOf(binary string) string { return binary + "-shim" }
