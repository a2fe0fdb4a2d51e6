package cni

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	"podns/internal/failpoint"
	"podns/internal/state"
	"podns/netns"
)

// A failing DEL is given up on in the end, because some plugins fail for good once
// eth0 is gone, which Nomad sees to before podns is told. Both limits must be reached,
// so that a node which was off for a day, or whose clock jumped, still tries for hours.
const (
	detachPatience = 24 * time.Hour
	minDetachTries = 100
)

// Detach runs DEL for all that [Attach] started, in reverse. netnsPath may be empty
// or no longer a namespace. The namespace can be released whatever the outcome.
//
// After nil or [ErrAbandoned] the state directory is no longer needed. After any
// other error it holds the plugins that failed, and Detach should be called again.
func Detach(ctx context.Context, stateDir, netnsPath string) error {
	steps, err := load(stateDir)
	if errors.Is(err, state.ErrDamaged) {
		return errors.Join(fmt.Errorf("%w: %w", ErrAbandoned, err), save(stateDir, nil))
	}
	if err != nil || len(steps) == 0 {
		return err
	}
	return undo(ctx, stateDir, netnsPath, steps)
}

// undo runs DEL for steps and leaves a record of those that are worth another try.
func undo(ctx context.Context, stateDir, netnsPath string, steps []step) error {
	if _, err := netns.Inode(netnsPath); errors.Is(err, netns.ErrGone) {
		netnsPath = ""
	}
	var (
		kept            []step
		errs, abandoned []error
	)
	for _, s := range slices.Backward(steps) {
		err := s.del(ctx, netnsPath)
		failpoint.Hit("cni.deleted")
		if err == nil {
			continue
		}
		if ctx.Err() == nil { // else the plugin is not to blame
			s.noteFailure(err)
		}
		if s.hopeless() {
			abandoned = append(abandoned, err)
			continue
		}
		errs = append(errs, err)
		// Each failed start of a pod may add the same call again. The oldest stands for all.
		kept = slices.Insert(slices.DeleteFunc(kept, s.sameCall), 0, s)
	}
	if err := save(stateDir, kept); err != nil {
		errs = append(errs, err)
	}
	failpoint.Hit("cni.detached")
	if len(errs) == 0 && len(abandoned) > 0 {
		return fmt.Errorf("%w after a day: %w", ErrAbandoned, errors.Join(abandoned...))
	}
	return errors.Join(append(errs, abandoned...)...)
}

func (s *step) noteFailure(err error) {
	if s.FailingSince.IsZero() {
		s.FailingSince = time.Now()
	}
	s.Failures++
	s.LastError = fmt.Sprintf("%.1000s", err.Error())
}

func (s *step) hopeless() bool {
	return s.Failures >= minDetachTries && time.Since(s.FailingSince) >= detachPatience
}

// sameCall reports whether DEL would tell the plugin the same for both steps.
func (s *step) sameCall(other step) bool {
	return s.Interface == other.Interface && s.Args == other.Args && slices.Equal(s.Path, other.Path) &&
		sameJSON(s.Config, other.Config) && sameJSON(s.Result, other.Result)
}

// sameJSON overlooks the indentation that a value gains by being stored.
func sameJSON(a, b json.RawMessage) bool {
	first, firstErr := json.Marshal(a)
	second, secondErr := json.Marshal(b)
	return firstErr == nil && secondErr == nil && bytes.Equal(first, second)
}

// Failure is a DEL that has failed, and that the next [Detach] will try again.
type Failure struct {
	Since time.Time
	Tries int
	Cause string // of the latest; it names the network and the plugin
}

// Failures returns the pod's failing DELs in the order of [Attach].
func Failures(stateDir string) ([]Failure, error) {
	steps, err := load(stateDir)
	var failures []Failure
	for _, s := range steps {
		if s.LastError != "" {
			failures = append(failures, Failure{Since: s.FailingSince, Tries: s.Failures, Cause: s.LastError})
		}
	}
	return failures, err
}
