package agent

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// process is a "nomad agent" command.
type process struct {
	pid     int
	started time.Time
	dir     string
	args    []string // after "agent"
	env     []string
}

func running() (all []process) {
	entries, _ := os.ReadDir("/proc")
	for _, entry := range entries {
		if pid, err := strconv.Atoi(entry.Name()); err == nil {
			if p, ok := readProcess(pid); ok {
				all = append(all, p)
			}
		}
	}
	return all
}

// readProcess accepts only a Nomad that root started on this very machine. Root will
// write and execute files where the agent's configuration says, and any user or
// container can run something that is called "nomad agent".
func readProcess(pid int) (p process, ok bool) {
	dir := fmt.Sprintf("/proc/%d/", pid)
	read := func(name string) string {
		data, _ := os.ReadFile(dir + name)
		return string(data)
	}
	args := strings.Split(strings.TrimSuffix(read("cmdline"), "\x00"), "\x00")
	if len(args) < 2 || args[1] != "agent" {
		return p, false
	}
	exe, _ := os.Readlink(dir + "exe")
	if !strings.HasPrefix(filepath.Base(exe), "nomad") || !strings.Contains(read("status"), "\nUid:\t0\t0\t") {
		return p, false
	}
	for _, name := range []string{"root", "ns/user", "ns/net"} {
		if !sameFile(dir+name, "/proc/self/"+name) {
			return p, false
		}
	}
	p = process{pid: pid, started: startTime(read("stat")), args: args[2:], env: strings.Split(read("environ"), "\x00")}
	p.dir, _ = os.Readlink(dir + "cwd")
	return p, true
}

func sameFile(a, b string) bool {
	first, errA := os.Stat(a)
	second, errB := os.Stat(b)
	return errA == nil && errB == nil && os.SameFile(first, second)
}

// startTime reads /proc/PID/stat, which counts hundredths of a second since boot.
func startTime(stat string) time.Time {
	const field = 19 // after the command's name
	fields := strings.Fields(stat[strings.LastIndexByte(stat, ')')+1:])
	var now unix.Timespec
	if len(fields) <= field || unix.ClockGettime(unix.CLOCK_BOOTTIME, &now) != nil {
		return time.Time{}
	}
	ticks, _ := strconv.ParseInt(fields[field], 10, 64)
	return time.Now().Add(time.Duration(ticks)*10*time.Millisecond - time.Duration(now.Nano()))
}

// flag returns the values of a flag, in any of the spellings that Go's flag package takes.
func (p process) flag(name string) (values []string) {
	for i, arg := range p.args {
		key, value, joined := strings.Cut(arg, "=")
		switch {
		case key != "-"+name && key != "--"+name:
		case joined:
			values = append(values, value)
		case i+1 < len(p.args):
			values = append(values, p.args[i+1])
		}
	}
	return values
}

// has reports whether a boolean flag is set.
func (p process) has(name string) bool {
	return slices.ContainsFunc(p.args, func(arg string) bool {
		key, value, joined := strings.Cut(arg, "=")
		return (key == "-"+name || key == "--"+name) && (!joined || isTrue(value))
	})
}

func (p process) sources() []string { return absolute(p.dir, p.flag("config")...) }

// path resolves a setting as the process would, and leaves an unset one empty.
func (p process) path(setting string) string {
	if setting == "" {
		return ""
	}
	return absolute(p.dir, setting)[0]
}

func (p process) getenv(name string) string {
	for _, entry := range p.env {
		if value, ok := strings.CutPrefix(entry, name+"="); ok {
			return value
		}
	}
	return ""
}
