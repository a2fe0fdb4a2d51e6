package config

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"github.com/docker/go-units"
	"golang.org/x/sys/unix"

	"podns/sandbox/spec"
)

// The longest names that the kernel and DNS take.
const (
	MaxHostname   = 64
	maxDomainName = 253
)

// words splits a list at commas and blanks.
func words(text string) []string {
	return strings.FieldsFunc(text, func(r rune) bool { return r == ',' || unicode.IsSpace(r) })
}

func parseShare(text string) (share spec.Share, err error) {
	all := words(strings.ToLower(text))
	for _, word := range all {
		switch {
		case word == "pid":
			share.PID = true
		case word == "ipc":
			share.IPC = true
		case word == "uts":
			share.UTS = true
		case word == "all":
			share = spec.Share{PID: true, IPC: true, UTS: true}
		case word == "net" || word == "network":
			return share, errors.New("the network is shared by the group's network block, not here: name any of pid, ipc and uts, or all, or none")
		case word != "none" || len(all) > 1:
			return share, errors.New("want any of pid, ipc and uts, or all, or none")
		}
	}
	return share, nil
}

func parseBool(text string) (bool, error) {
	value, err := strconv.ParseBool(strings.ToLower(text))
	if err != nil {
		return false, errors.New("want true or false")
	}
	return value, nil
}

// Size reads bytes, or a size with a unit. As in docker, every unit is a power of 1024.
func Size(text string) (int64, error) {
	const limit = 1 << 60
	full := strings.ToLower(strings.TrimSpace(text))
	if strings.HasSuffix(full, "i") { // Kubernetes' 256Mi
		full += "b"
	}
	size, err := units.RAMInBytes(full)
	if err != nil || size <= 0 || size > limit {
		return 0, fmt.Errorf("%q is not a size such as 256MiB, 1g or a number of bytes", text)
	}
	return size, nil
}

// CheckHostname accepts a name that is safe as a word of /etc/hosts.
func CheckHostname(name string, maxLen int) error {
	if name == "" || len(name) > maxLen || strings.TrimFunc(name, isNameRune) != "" {
		return fmt.Errorf("%q is not a host name: use up to %d letters, digits, dots, hyphens and underscores", name, maxLen)
	}
	return nil
}

// CheckDomainName is [CheckHostname] for a name in DNS.
func CheckDomainName(name string) error { return CheckHostname(name, maxDomainName) }

func isNameRune(r rune) bool {
	return r < unicode.MaxASCII && (unicode.IsLetter(r) || unicode.IsDigit(r) || strings.ContainsRune(".-_", r))
}

// CheckTaskName accepts a name that is a directory of its own in the allocation's, and
// can be part of a cgroup's name. Nomad lets "." and ".." through, and "alloc" in old versions.
func CheckTaskName(name string) error {
	switch {
	case slices.Contains([]string{"", ".", "..", "alloc"}, name):
		return fmt.Errorf("a task named %q would have no directory of its own: rename the task", name)
	case strings.ContainsAny(name, "/\x00\n"):
		return fmt.Errorf("the name %.80q has a slash, a line break or a NUL, which the name of a cgroup cannot: rename the task", name)
	}
	return nil
}

// CheckSysctl accepts a sysctl that a namespace confines, and that names no other file.
func CheckSysctl(key, value string) error {
	switch {
	case strings.TrimFunc(key, isNameRune) != "" || strings.Contains(key, "..") || strings.HasSuffix(key, "."):
		return fmt.Errorf("%q is not the name of a sysctl, such as net.core.somaxconn", key)
	case strings.ContainsAny(value, "\x00\n"):
		return fmt.Errorf("the value of %s must be one line", key)
	case key == "kernel.hostname":
		return errors.New("kernel.hostname is set with podns_hostname or hostname")
	case spec.SysctlNamespace(key) == "":
		return fmt.Errorf("%s belongs to the whole node, not to a pod's namespaces: have the operator set it on the host", key)
	}
	return nil
}

// Signal reads a signal as Nomad and images name them: SIGTERM, term, 15 or SIGRTMIN+3.
func Signal(text string) (unix.Signal, error) {
	const rtMin, rtMax = 34, 64 // as libc numbers them
	name := strings.TrimPrefix(strings.ToUpper(strings.TrimSpace(text)), "SIG")
	if name == "IOT" {
		name = "ABRT"
	}
	if sig := unix.SignalNum("SIG" + name); sig != 0 {
		return sig, nil
	}
	base, lowest := 0, 1
	if offset, ok := strings.CutPrefix(name, "RTMIN"); ok {
		base, lowest, name = rtMin, rtMin, offset
	} else if offset, ok := strings.CutPrefix(name, "RTMAX"); ok {
		base, lowest, name = rtMax, rtMin, offset
	}
	if base != 0 && name == "" {
		name = "0"
	}
	if n, err := strconv.ParseInt(name, 10, 8); err == nil && base+int(n) >= lowest && base+int(n) <= rtMax {
		return unix.Signal(base + int(n)), nil
	}
	return 0, fmt.Errorf("%q is not a signal: use a name such as SIGTERM or SIGHUP", text)
}
