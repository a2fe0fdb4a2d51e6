package api

import (
	"encoding/json"
	"testing"

	"podns/test/testenv"
)

// The files in testdata/v1 are what the first shims understand and say. Never edit them.

func wantWhole[T any](t *testing.T, fixture string) (value T) {
	t.Helper()
	stored := testenv.Fixture(t, fixture)
	if err := json.Unmarshal(stored, &value); err != nil {
		t.Fatal(err)
	}
	testenv.KeepsAll(t, stored, value)
	return value
}

func TestFirstProtocolIsStillSpoken(t *testing.T) {
	for _, fixture := range []string{"v1/start-image.json", "v1/start-host.json"} {
		if start := wantWhole[Request](t, fixture); start.Op != OpStart {
			t.Errorf("%s asks for %q, and a start is now %q", fixture, start.Op, OpStart)
		}
	}
	wantWhole[[]Reply](t, "v1/replies.json")
}

func TestFirstCatalogProtocolIsStillSpoken(t *testing.T) {
	spoken := wantWhole[struct {
		Hello    CatalogHello     `json:"hello"`
		Requests []CatalogRequest `json:"requests"`
		Updates  []CatalogUpdate  `json:"updates"`
	}](t, "v1/catalog.json")
	if spoken.Hello.Version != CatalogVersion {
		t.Errorf("the first shims greet with version %d, and the driver now wants %d", spoken.Hello.Version, CatalogVersion)
	}
}
