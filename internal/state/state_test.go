package state_test

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"podns/internal/state"
	"podns/test/testenv"
)

type record struct {
	state.Header
	Name string `json:"name"`
}

func TestRecordThatNeedsAFeatureIsReadOnlyWithIt(t *testing.T) {
	path := filepath.Join(t.TempDir(), "record")
	testenv.Must(t, state.Write(path, record{state.Header{Needs: []state.Feature{"moat"}}, "castle"}))

	// The first release reads only the version.
	if got, err := state.Read[record](path, "wall", "moat"); err != nil || got.Name != "castle" || got.Version != 2 {
		t.Errorf("with the feature, got %+v, %v", got, err)
	}
	got, err := state.Read[record](path, "wall")
	if !errors.Is(err, state.ErrNewer) || state.Lost(err) || got.Name != "" {
		t.Fatalf("without it, got %+v, %v", got, err)
	}
	testenv.WantContains(t, err.Error(), `needs "moat"`, path)

	testenv.Must(t, state.WriteForBoot(path, record{state.Header{Version: 2}, "hut"}))
	if got, err := state.Read[record](path); err != nil || got.Version != 1 {
		t.Errorf("without needs, got %+v, %v", got, err)
	}
}

func TestOnlyAMissingOrDamagedRecordIsLost(t *testing.T) {
	dir := t.TempDir()
	path := filepath.Join(dir, "record")
	if _, err := state.Read[record](path); !state.Lost(err) {
		t.Errorf("a missing record gives %v", err)
	}
	if _, err := state.Read[record](dir); err == nil || state.Lost(err) {
		t.Errorf("a failure to read gives %v", err)
	}
	for text, want := range map[string]error{
		`{"version": 1, "label": "unknown"}`:          nil,
		`{"version": 1, "needs": ["moat"]}`:           state.ErrNewer,
		`{"version": 2}`:                              state.ErrNewer,
		`{"version": 3, "needs": ["wall"]}`:           state.ErrNewer,
		`{"name": {"changed": "type"}, "version": 3}`: state.ErrNewer,
		`{"version": 1, "name": 5}`:                   state.ErrDamaged,
		`{"version": 1, "na`:                          state.ErrDamaged,
		`{}`:                                          state.ErrDamaged,
		``:                                            state.ErrDamaged,
	} {
		testenv.Must(t, os.WriteFile(path, []byte(text), 0o600))
		if _, err := state.Read[record](path, "wall"); !errors.Is(err, want) {
			t.Errorf("%s: got %v, want %v", text, err, want)
		}
	}
}

func TestLockExcludesUntilItIsUnlocked(t *testing.T) {
	dir := t.TempDir()
	reader, err := state.LockDir(dir, state.Shared)
	testenv.Must(t, err)
	if _, err := state.LockDir(dir, state.Exclusive|state.NoWait); !errors.Is(err, state.ErrBusy) {
		t.Errorf("beside a reader, got %v", err)
	}
	reader.Unlock()
	writer, err := state.LockDir(dir, state.Exclusive|state.NoWait)
	testenv.Must(t, err)
	writer.Unlock()
}
