package config

import (
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"podns/sandbox/spec"
)

func wantError(t *testing.T, input string, err error, parts ...string) {
	t.Helper()
	if err == nil {
		t.Errorf("%.100q is accepted", input)
		return
	}
	for _, part := range parts {
		if !strings.Contains(err.Error(), part) {
			t.Errorf("%.100q: no %q in %.500q", input, part, err)
		}
	}
}

// padded is how a heredoc or a file's content arrives.
func padded(text string) string { return "  " + text + "\r\n" }

func TestSize(t *testing.T) {
	for text, want := range map[string]int64{
		"65536": 65536, "64k": 64 << 10, "256MiB": 256 << 20, "256mb": 256 << 20, "256M": 256 << 20, "256Mi": 256 << 20,
		"256 MB": 256 << 20, "1g": 1 << 30, "1Gi": 1 << 30, "1.5GB": 3 << 29, "2TiB": 2 << 40,
	} {
		if got, err := Size(padded(text)); got != want || err != nil {
			t.Errorf("Size(%q) = %d, %v, want %d", text, got, err, want)
		}
	}
	for _, text := range []string{"", "0", "-1", "0.1", "50%", "1,5g", "g", "i", "64i", "1x", "lots", "NaN", "1e30", "99999999999p"} {
		_, err := Size(text)
		wantError(t, text, err, "256MiB")
	}
}

func TestDuration(t *testing.T) {
	for text, want := range map[string]time.Duration{"0": 0, "90s": 90 * time.Second, "1H30M": 90 * time.Minute} {
		if got, err := Duration(padded(text)); got != want || err != nil {
			t.Errorf("Duration(%q) = %v, %v, want %v", text, got, err, want)
		}
	}
	for _, text := range []string{"", "30", "1d", "-5m", "5 minutes"} {
		_, err := Duration(text)
		wantError(t, text, err, "90s")
	}
}

func TestSignal(t *testing.T) {
	for text, want := range map[string]unix.Signal{
		"SIGTERM": unix.SIGTERM, "term": unix.SIGTERM, "sigquit": unix.SIGQUIT, "15": unix.SIGTERM, "SIGIOT": unix.SIGABRT,
		"SIGWINCH": unix.SIGWINCH, "SIGRTMIN": 34, "SIGRTMIN+3": 37, "RTMAX-1": 63, "SIGRTMAX": 64, "37": 37,
	} {
		if got, err := Signal(padded(text)); got != want || err != nil {
			t.Errorf("Signal(%q) = %d, %v, want %d", text, got, err, want)
		}
	}
	for _, text := range []string{"", "SIG", "0", "-9", "65", "SIGTREM", "SIGRTMAX+1", "SIGRTMIN+31", "SIGRTMIN-25", "SIGRTMAX-55"} {
		_, err := Signal(text)
		wantError(t, text, err, "SIGTERM")
	}
}

func TestCheckHostname(t *testing.T) {
	for _, name := range []string{"web", "Web-1", "db_primary", "web.example.com", strings.Repeat("a", MaxHostname)} {
		if err := CheckHostname(name, MaxHostname); err != nil {
			t.Error(err)
		}
	}
	for _, name := range []string{"", "two words", "a\nb", "a#b", "café", "${NOMAD_JOB_NAME}", strings.Repeat("a", MaxHostname+1)} {
		wantError(t, name, CheckHostname(name, MaxHostname), "letters, digits")
	}
}

func TestCheckSysctl(t *testing.T) {
	for _, key := range []string{"net.core.somaxconn", "net.ipv4.conf.eth0.rp_filter", "kernel.shmmax", "fs.mqueue.msg_max", "kernel.domainname"} {
		if err := CheckSysctl(key, "1"); err != nil {
			t.Error(err)
		}
	}
	for key, want := range map[string]string{
		"vm.max_map_count":      "whole node",
		"kernel.core_pattern":   "whole node",
		"network.x":             "whole node",
		"kernel.hostname":       "podns_hostname",
		"net/core/somaxconn":    "net.core.somaxconn",
		"net...kernel.modprobe": "not the name",
		"net.":                  "not the name",
	} {
		wantError(t, key, CheckSysctl(key, "1"), want)
	}
	wantError(t, "two lines", CheckSysctl("net.core.somaxconn", "1\n2"), "one line")
}

func FuzzValues(f *testing.F) {
	for _, seed := range []string{"256MiB", "1e9", "SIGRTMIN+3", "-9", "web.example", "a\nb", "net.core.somaxconn", "net../x"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if size, err := Size(text); err == nil && size <= 0 {
			t.Errorf("%q is a size of %d", text, size)
		}
		if sig, err := Signal(text); err == nil && (sig < 1 || sig > 64) {
			t.Errorf("%q is signal %d", text, sig)
		}
		if CheckDomainName(text) == nil && (len(strings.Fields(text)) != 1 || strings.ContainsAny(text, "#\x00/")) {
			t.Errorf("%q passes for a word of /etc/hosts", text)
		}
		if CheckSysctl(text, "1") == nil && (strings.Contains(text, "/") || spec.SysctlNamespace(text) == "") {
			t.Errorf("%q passes for a sysctl of a namespace", text)
		}
	})
}
