package builtin

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"podns/test/testenv"
)

func readFile(t *testing.T, path string) string {
	t.Helper()
	data, err := os.ReadFile(path)
	testenv.Must(t, err)
	return string(data)
}

func TestRecordThatNeedsAnUnknownFeatureIsRefusedAndKept(t *testing.T) {
	n := New(Defaults())
	type use func(ns string) error
	call := func(verb, id, keys string) use {
		return func(ns string) error {
			_, err := plugin(verb, id, ns, keys)
			return err
		}
	}
	ofLease := []use{
		call("ADD", "web", ""), call("CHECK", "web", ""), call("DEL", "web", ""), call("GC", "", ""),
		func(string) error { return n.Del("web") },
		func(string) error { return n.SetPorts("web", nil) },
		func(string) error { return errors.Join(n.Diagnose()...) },
		func(string) error { return call("ADD", "rival", nomadPorts(8080))(testenv.NetNS(t)) },
	}
	for file, uses := range map[string][]use{
		"podns0/leases/web":    ofLease,
		"podns0/bridge.json":   ofLease,
		"driver-settings.json": {call("ADD", "web", ""), call("STATUS", "", ""), func(string) error { return n.Publish() }},
	} {
		t.Run(filepath.Base(file), func(t *testing.T) {
			freshHost(t)
			testenv.Must(t, n.Publish())
			ns, path := testenv.NetNS(t), filepath.Join(stateRoot, file)
			mustPlugin(t, "ADD", "web", ns, nomadPorts(8080))
			serve(t, ns, ":80", "web")
			stored := strings.Replace(readFile(t, path), `"version": 1`, `"version": 2, "needs": ["moat"]`, 1)
			testenv.Must(t, os.WriteFile(path, []byte(stored), 0o600))

			for _, use := range uses {
				wantError(t, use(ns), path, "newer podns", `needs "moat"`)
			}
			if now := readFile(t, path); now != stored {
				t.Errorf("the record is now %s", now)
			}
			answers(t, hostNS, "127.0.0.1:8080", "web")
		})
	}
}

// So the driver and the plugin may be of different releases.
func TestRecordsAreWrittenAsTheFirstReleaseWroteThem(t *testing.T) {
	freshHost(t)
	sh(t, "iptables-nft -P FORWARD DROP")
	settings := dualStack()
	settings.Bridge = "pods0"
	testenv.Must(t, New(settings).Publish())
	mustPlugin(t, "ADD", "web", testenv.NetNS(t), `, "runtimeConfig": {"portMappings": [{"hostPort": 8080, "containerPort": 80}]}`)
	for _, file := range []string{"driver-settings.json", "pods0/bridge.json", "pods0/leases/web"} {
		got, want := readFile(t, filepath.Join(stateRoot, file)), string(testenv.Fixture(t, "v1/"+file))
		// The list of firewalls goes on if the kernel has loaded legacy iptables.
		if want, _, _ = strings.Cut(want, `"drops": true`); !strings.HasPrefix(got, want) {
			t.Errorf("%s is:\n%s", file, got)
		}
	}
}
