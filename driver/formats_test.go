package driver

import (
	"fmt"
	"strings"
	"testing"

	"podns/driver/proto"
	"podns/test/testenv"
)

// Agents keep handles like testdata/v1/handle.json across upgrades. Never edit it.

func TestFirstHandleIsReadWhole(t *testing.T) {
	stored := testenv.Fixture(t, "v1/handle.json")
	state, err := decodeHandle(&proto.TaskHandle{Version: 1, DriverState: stored})
	if err != nil {
		t.Fatal(err)
	}
	testenv.KeepsAll(t, stored, state)
}

func TestLaterHandleAsksForAnUpgrade(t *testing.T) {
	_, err := decodeHandle(&proto.TaskHandle{Version: 2, DriverState: testenv.Fixture(t, "v1/handle.json")})
	if err == nil || !strings.Contains(err.Error(), "upgrade") {
		t.Errorf("got %v", err)
	}
}

func TestHandleThatNeedsAnUnknownFeatureIsRefused(t *testing.T) {
	_, err := decodeHandle(&proto.TaskHandle{Version: 2, DriverState: []byte(`{"needs": ["later"], "alloc_id": "a", "name": "web"}`)})
	testenv.WantContains(t, fmt.Sprint(err), `needs "later"`)
}
