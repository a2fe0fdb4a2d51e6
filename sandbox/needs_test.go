package sandbox_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"path/filepath"
	"testing"

	"podns/internal/final"
	"podns/internal/state"
	"podns/sandbox/spec"
	"podns/shim/api"
	"podns/test/testenv"
)

func TestTaskThatNeedsWhatTheShimLacksFailsAlone(t *testing.T) {
	b := newBed(t)
	sibling, _, err := b.start("pod", "sibling", func(*spec.Pod, *spec.Task) {})
	testenv.Must(t, err)
	needs := []state.Feature{"later"}

	_, _, err = b.start("pod", "needy", func(_ *spec.Pod, s *spec.Task) { s.Needs = needs })
	testenv.WantContains(t, fmt.Sprint(err), `needs "later"`, "replace the allocation")
	if !final.Is(err) {
		t.Error("the error is not final")
	}

	// The shim does not rely on the driver having asked.
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: filepath.Join(b.Pod("pod").Run, api.SocketName)})
	testenv.Must(t, err)
	defer conn.Close()
	var reply api.Reply
	testenv.Must(t, errors.Join(
		api.WriteHeader(conn, state.Version(needs), api.Stdio{}),
		json.NewEncoder(conn).Encode(api.Request{Op: api.OpStart, Key: "needy", Task: &api.Task{Needs: needs}}),
		json.NewDecoder(conn).Decode(&reply)))
	testenv.WantContains(t, fmt.Sprint(reply.Error), `needs "later"`)

	if got := b.sh(sibling, "echo alive"); got != "alive" {
		t.Errorf("the sibling says %q", got)
	}
}
