package cni

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"podns/internal/failpoint"
	"podns/netns"
)

// MaxDetachTries is how often a plugin's DEL may fail before it is given up on.
// Some fail for good once eth0 is gone, which Nomad sees to before podns is told.
const MaxDetachTries = 5

// Detach runs DEL for all that [Attach] started, in reverse. netnsPath may be empty
// or no longer a namespace. The namespace can be released whatever the outcome.
//
// After nil or [ErrAbandoned] the state directory is no longer needed. After any
// other error it holds the plugins that failed, and Detach should be called again.
func Detach(ctx context.Context, stateDir, netnsPath string) error {
	steps, err := load(stateDir)
	if errors.Is(err, errDamaged) {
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
		kept []step
		errs []error
	)
	for _, s := range slices.Backward(steps) {
		err := s.del(ctx, netnsPath)
		failpoint.Hit("cni.deleted")
		if err == nil {
			continue
		}
		errs = append(errs, err)
		if ctx.Err() == nil { // else the plugin is not to blame
			s.Failures++
		}
		if s.Failures < MaxDetachTries {
			kept = slices.Insert(kept, 0, s)
		}
	}
	if err := save(stateDir, kept); err != nil {
		return errors.Join(append(errs, err)...)
	}
	failpoint.Hit("cni.detached")
	if len(errs) > 0 && len(kept) == 0 {
		return fmt.Errorf("%w after %d tries: %w", ErrAbandoned, MaxDetachTries, errors.Join(errs...))
	}
	return errors.Join(errs...)
}
