package driver

import (
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"podns/driver/proto"
)

// Nomad takes Unavailable and Canceled for a dead plugin, and gRPC would use the
// latter for a context's error. So every error leaves through one of these.

// final fails a call. For StartTask, it also skips the task's restart policy.
func final(err error) error { return status.Error(codes.FailedPrecondition, err.Error()) }

// recoverable fails StartTask in a way that lets the restart policy apply.
func recoverable(err error) error {
	s, detailErr := status.New(codes.FailedPrecondition, err.Error()).WithDetails(&proto.RecoverableError{Recoverable: true})
	if detailErr != nil {
		return final(err)
	}
	return s.Err()
}
