package driver

import (
	"errors"
	"fmt"
	"strings"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"podns/driver/proto"
	"podns/internal/final"
)

// refuse fails a call. Nomad takes Unavailable and Canceled for a dead plugin, and gRPC
// would use the latter for a context's error, so every error leaves through here.
func refuse(err error) error { return status.Error(codes.FailedPrecondition, eventText(err.Error())) }

// refuseStart fails StartTask. Unless the error is final, the task's restart policy applies.
func refuseStart(err error) error {
	if errors.Is(err, unix.ENOSPC) {
		err = fmt.Errorf("%w: free some space in the plugin's data_dir or in /run", err)
	} else if final.Is(err) {
		return refuse(err)
	}
	recoverable, detailErr := status.Convert(refuse(err)).WithDetails(&proto.RecoverableError{Recoverable: true})
	if detailErr != nil {
		return refuse(err)
	}
	return recoverable.Err()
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
