// Package sysctl reads and sets the sysctls of the calling thread's network namespace.
// A key is a path below [Root], since a link's name may have dots.
package sysctl

import (
	"os"
	"strings"
)

// Root is where the kernel shows them.
const Root = "/proc/sys/net/"

// Get returns a value, or "" if it cannot be read.
func Get(key string) string {
	value, _ := os.ReadFile(Root + key)
	return strings.TrimSpace(string(value))
}

// Set changes a value.
func Set(key, value string) error { return os.WriteFile(Root+key, []byte(value), 0o600) }
