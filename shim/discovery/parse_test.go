package discovery_test

import (
	"os"
	"strings"
	"testing"

	"podns/internal/resolvconf"
	"podns/test/testenv"
)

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
