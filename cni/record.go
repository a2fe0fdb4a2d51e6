package cni

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"podns/internal/state"
)

const recordName = "cni.json"

// A record lists the plugin calls that may have acquired something, in ADD order.
type record struct {
	state.Header
	Steps []step `json:"steps"`
}

// A step is one plugin on one interface, with all that is needed to call it again.
type step struct {
	Network    string          `json:"network"`
	Interface  string          `json:"interface"`
	Plugin     string          `json:"plugin"`
	CNIVersion string          `json:"cni_version"`
	Config     json.RawMessage `json:"config"` // the plugin's input, but for prevResult
	Path       []string        `json:"path"`
	PodID      string          `json:"pod_id"`
	Args       string          `json:"args"`
	Timeout    time.Duration   `json:"timeout_ns,omitempty"`

	// Result is the latest that is known for the step's network: once ADD has
	// finished, that of its last plugin.
	Result json.RawMessage `json:"result,omitempty"`

	// Failures counts the DELs that have failed. The first release kept only that.
	Failures     int       `json:"failures,omitempty"`
	FailingSince time.Time `json:"failing_since,omitzero"`
	LastError    string    `json:"last_error,omitempty"`
}

// load returns no steps if there is no record.
func load(stateDir string) ([]step, error) {
	r, err := state.Read[record](filepath.Join(stateDir, recordName))
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil, nil
	case errors.Is(err, state.ErrNewer):
		return nil, fmt.Errorf("%w: upgrade again", err)
	}
	return r.Steps, err
}

// save replaces the record, or with no steps erases it.
func save(stateDir string, steps []step) error {
	path := filepath.Join(stateDir, recordName)
	if len(steps) == 0 {
		return os.RemoveAll(path)
	}
	if err := os.MkdirAll(stateDir, 0o700); err != nil {
		return fmt.Errorf("write network record: %w", err)
	}
	return state.Write(path, record{Steps: steps})
}

// Result is what the last plugin of a network answered to ADD.
type Result struct {
	Network   string          `json:"network"`
	Interface string          `json:"interface"`
	Result    json.RawMessage `json:"result"`
}

// Results returns the pod's results in the order of [Attach].
func Results(stateDir string) ([]Result, error) {
	steps, err := load(stateDir)
	var results []Result
	for _, s := range steps {
		if s.Result == nil || s.Failures > 0 {
			continue
		}
		if n := len(results); n == 0 || results[n-1].Network != s.Network || results[n-1].Interface != s.Interface {
			results = append(results, Result{Network: s.Network, Interface: s.Interface, Result: s.Result})
		}
	}
	return results, err
}
