package cluster

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
)

// A Probe maps shell commands to what they must print, with runs of white space as one blank.
type Probe map[string]string

// Script runs the commands, and prints one line for each.
func (p Probe) Script() string {
	var script strings.Builder
	for _, command := range slices.Sorted(maps.Keys(p)) {
		fmt.Fprintf(&script, "echo $( { %s; } 2>&1 )\n", command)
	}
	return "set -f\n" + script.String() + "echo probed\n"
}

// Check waits until a task has run [Probe.Script], and compares what it printed.
func (p Probe) Check(tb testing.TB, alloc *Alloc, task string) {
	tb.Helper()
	p.compare(tb, alloc.WaitLog(tb, task, "probed\n"))
}

// Exec runs the commands in an exec session, and compares what they printed.
func (p Probe) Exec(tb testing.TB, alloc *Alloc, task string) {
	tb.Helper()
	p.compare(tb, alloc.Exec(tb, task, "/bin/sh", "-c", p.Script()).Stdout)
}

func (p Probe) compare(tb testing.TB, output string) {
	tb.Helper()
	lines := strings.Split(strings.TrimRight(output, "\n"), "\n")
	if len(lines) != len(p)+1 {
		tb.Fatalf("%d commands printed:\n%s", len(p), output)
	}
	for i, command := range slices.Sorted(maps.Keys(p)) {
		if lines[i] != p[command] {
			tb.Errorf("%s: got %q, want %q", command, lines[i], p[command])
		}
	}
}
