package cni

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"podns/test/testenv"
)

func TestRecordThatNeedsAnUnknownFeatureIsRefusedAndKept(t *testing.T) {
	dir := t.TempDir()
	path := filepath.Join(dir, recordName)
	stored := strings.Replace(string(testenv.Fixture(t, "v1/cni.json")), `"version": 1`, `"version": 2, "needs": ["moat"]`, 1)
	testenv.Must(t, os.WriteFile(path, []byte(stored), 0o600))

	_, resultsErr := Results(dir)
	_, failuresErr := Failures(dir)
	attachErr := Attach(t.Context(), Config{Chain: []string{"chain"}}, Pod{ID: "pod", StateDir: dir}, nil)
	for _, err := range []error{resultsErr, failuresErr, attachErr, Detach(t.Context(), dir, "")} {
		wantError(t, err, "newer podns", `needs "moat"`, "upgrade again")
	}
	if now, err := os.ReadFile(path); err != nil || string(now) != stored {
		t.Errorf("the record is now %s, %v", now, err)
	}
}

func TestRecordIsWrittenAsTheFirstReleaseWroteIt(t *testing.T) {
	steps, err := load("testdata/v1")
	testenv.Must(t, err)
	dir := t.TempDir()
	testenv.Must(t, save(dir, steps))
	if got, err := os.ReadFile(filepath.Join(dir, recordName)); err != nil || string(got) != string(testenv.Fixture(t, "v1/cni.json")) {
		t.Errorf("got %s, %v", got, err)
	}
}
