package config

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"podns/shim/api"
)

func TestParseUpstreams(t *testing.T) {
	got, err := ParseUpstreams(" cache:6379,, API.Billing:8080 db:1")
	want := []api.Upstream{{Service: "cache", Port: 6379}, {Service: "api", Namespace: "Billing", Port: 8080}, {Service: "db", Port: 1}}
	if err != nil || !slices.Equal(got, want) {
		t.Errorf("got %v, %v", got, err)
	}
	for _, bad := range []string{"cache", ":1", "a:0", "a:65536", "a.:1", "a.b.c:1", "a/b:1", "a:1 b:1"} {
		if _, err := ParseUpstreams(bad); err == nil {
			t.Errorf("%q was accepted", bad)
		}
	}
}

func FuzzParseUpstreams(f *testing.F) {
	f.Add("cache:6379, api.billing:08080\tx:1")
	f.Fuzz(func(t *testing.T, list string) {
		first, _ := ParseUpstreams(list)
		second, err := ParseUpstreams(strings.Trim(fmt.Sprint(first), "[]"))
		if err != nil || !slices.Equal(first, second) {
			t.Fatalf("%v came back as %v, %v", first, second, err)
		}
	})
}
