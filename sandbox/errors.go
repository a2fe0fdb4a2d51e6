package sandbox

import (
	"errors"
	"fmt"

	"podns/cni"
	"podns/shim"
)

// invalid is an error that lasts until someone edits the job or the node's settings.
type invalid struct{ error }

func invalidf(format string, args ...any) error { return invalid{fmt.Errorf(format, args...)} }

// Final reports whether starting the same task again would fail in the same way.
func Final(err error) bool {
	if refusal, ok := errors.AsType[*shim.Error](err); ok {
		return refusal.Final
	}
	_, ok := errors.AsType[invalid](err)
	return ok || errors.Is(err, cni.ErrConfig)
}
