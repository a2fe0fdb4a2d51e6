package state_test

import (
	"context"
	"errors"
	"path/filepath"
	"testing"

	"podns/internal/state"
	"podns/test/testenv"
)

func TestKeyKeepsOutOnlyItself(t *testing.T) {
	path := filepath.Join(t.TempDir(), "lock")
	impatient, cancel := context.WithCancel(t.Context())
	cancel()
	take := func(lock *state.Lock, err error) *state.Lock {
		t.Helper()
		testenv.Must(t, err)
		return lock
	}

	held := take(state.LockKey(impatient, path, "a"))
	take(state.LockKey(impatient, path, "b")).Unlock()
	take(state.LockFile(path, state.Exclusive|state.NoWait)).Unlock()
	if _, err := state.LockKey(impatient, path, "a"); !errors.Is(err, context.Canceled) {
		t.Errorf("while the key is held, got %v", err)
	}
	held.Unlock()
	take(state.LockKey(impatient, path, "a")).Unlock()
}
