package driver

import (
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"podns/driver/proto"
)

// Nomad takes Unavailable and Canceled for a dead plugin, and gRPC would use the
// latter for a context's error. So every error leaves through one of these.

// final fails a call. For StartTask, it also skips the task's restart policy.
func final(err error) error { return status.Error(codes.FailedPrecondition, eventText(err.Error())) }

// recoverable fails StartTask in a way that lets the restart policy apply.
func recoverable(err error) error {
	s, detailErr := status.New(codes.FailedPrecondition, eventText(err.Error())).WithDetails(&proto.RecoverableError{Recoverable: true})
	if detailErr != nil {
		return final(err)
	}
	return s.Err()
}

// eventText fits a message for a task event, which every server stores. It may quote a
// job at any length, so the middle goes: the cause and the remedy are at the ends.
// Protobuf refuses a string that is not UTF-8.
func eventText(message string) string {
	const limit = 8 << 10
	if len(message) > limit {
		message = message[:limit/2] + " […] " + message[len(message)-limit/2:]
	}
	return strings.ToValidUTF8(message, "?")
}
