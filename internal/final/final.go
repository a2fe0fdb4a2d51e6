// Package final marks errors that last until someone edits a job or the node's settings.
// Nomad does not restart a task that fails with one. Any other error may pass on a retry.
package final

import (
	"errors"
	"fmt"
)

type marked struct{ error }

func (m marked) Unwrap() error { return m.error }

// Mark returns err as a final error with the same text, or nil for nil.
func Mark(err error) error {
	if err == nil {
		return nil
	}
	return marked{err}
}

// Errorf is [fmt.Errorf] for a final error.
func Errorf(format string, args ...any) error { return marked{fmt.Errorf(format, args...)} }

// Is reports whether err, or any error that it wraps or joins, is final.
func Is(err error) bool {
	_, ok := errors.AsType[marked](err)
	return ok
}
