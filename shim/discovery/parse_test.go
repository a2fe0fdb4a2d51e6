package discovery_test

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"podns/internal/resolvconf"
	"podns/internal/testenv"
	"podns/shim/api"
	"podns/shim/discovery"
)

func TestParseUpstreams(t *testing.T) {
	got, err := discovery.ParseUpstreams(" cache:6379,, API.Billing:8080 db:1")
	want := []api.Upstream{{Service: "cache", Port: 6379}, {Service: "api", Namespace: "Billing", Port: 8080}, {Service: "db", Port: 1}}
	if err != nil || !slices.Equal(got, want) {
		t.Errorf("got %v, %v", got, err)
	}
	for _, bad := range []string{"cache", ":1", "a:0", "a:65536", "a.:1", "a.b.c:1", "a/b:1", "a:1 b:1"} {
		if _, err := discovery.ParseUpstreams(bad); err == nil {
			t.Errorf("%q was accepted", bad)
		}
	}
}

func FuzzParseUpstreams(f *testing.F) {
	f.Add("cache:6379, api.billing:08080\tx:1")
	f.Fuzz(func(t *testing.T, list string) {
		first, _ := discovery.ParseUpstreams(list)
		second, err := discovery.ParseUpstreams(strings.Trim(fmt.Sprint(first), "[]"))
		if err != nil || !slices.Equal(first, second) {
			t.Fatalf("%v came back as %v, %v", first, second, err)
		}
	})
}

func FuzzTaskDNSAddsNoLine(f *testing.F) {
	f.Add("10.0.0.1", "corp", "ndots:1")
	f.Add("fe80::1%a\nnameserver 1.1.1.1", "corp", "edns0")
	f.Add("10.0.0.1", "a\nnameserver 1.1.1.1", "edns0")
	f.Add("10.0.0.1", "corp", "a b")
	f.Fuzz(func(t *testing.T, server, search, option string) {
		conf, _ := resolvconf.Plain(resolvconf.Task{Servers: []string{server}, Searches: []string{search}, Options: []string{option}}, true)
		if text := string(conf); strings.Count(text, "\n") > 3 || len(strings.Fields(text)) > 6 {
			t.Fatalf("got %q", text)
		}
	})
}

func TestPlainResolvConfLooksBehindTheStub(t *testing.T) {
	setHostResolvConf(t, "# stub\nnameserver 127.0.0.53\nsearch .\noptions edns0 ; comment\n")
	testenv.Must(t, os.MkdirAll("/run/systemd/resolve", 0o755))
	t.Cleanup(func() { testenv.Must(t, os.RemoveAll("/run/systemd/resolve")) })
	testenv.Must(t, os.WriteFile("/run/systemd/resolve/resolv.conf", []byte("nameserver 192.0.2.1\nnameserver fe80::1%2\n"), 0o600))
	for hostNetwork, server := range map[bool]string{true: "127.0.0.53", false: "192.0.2.1"} {
		conf, err := resolvconf.Plain(resolvconf.Task{}, hostNetwork)
		if want := "nameserver " + server + "\noptions edns0\n"; err != nil || string(conf) != want {
			t.Errorf("got %q, %v; want %q", conf, err, want)
		}
	}
}
