package inspect

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// exiting reports whether pid is a child of parent that has exited or been killed, and
// has not been reaped. Its cgroup does not list such a process.
func exiting(pid, parent int) bool {
	// Fields of proc_pid_stat(5), counted from the first after the name.
	const ppid, flags, pending = 1, 6, 28
	const exitingFlag, killSignal = 0x4, 1 << (unix.SIGKILL - 1)

	threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/stat", pid))
	for _, thread := range threads {
		stat, _ := os.ReadFile(thread)
		fields := strings.Fields(string(stat[strings.LastIndexByte(string(stat), ')')+1:]))
		if len(fields) <= pending {
			return false
		}
		number := func(field int) int {
			n, _ := strconv.Atoi(fields[field])
			return n
		}
		if number(ppid) != parent || number(flags)&exitingFlag == 0 && number(pending)&killSignal == 0 {
			return false
		}
	}
	return len(threads) > 0
}
