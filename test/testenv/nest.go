package testenv

import (
	"testing"

	"golang.org/x/sys/unix"
)

// Nest makes depth directories in dir, each in the one before and beside a file.
func Nest(tb testing.TB, dir string, depth int) {
	tb.Helper()
	fd, err := unix.Open(dir, unix.O_PATH|unix.O_CLOEXEC, 0)
	Must(tb, err)
	for range depth {
		Must(tb, unix.Mknodat(fd, "f", unix.S_IFREG|0o644, 0))
		Must(tb, unix.Mkdirat(fd, "d", 0o755))
		next, err := unix.Openat(fd, "d", unix.O_PATH|unix.O_CLOEXEC, 0)
		Must(tb, err)
		Must(tb, unix.Close(fd))
		fd = next
	}
	Must(tb, unix.Close(fd))
}

// LimitOpenFiles lowers the process's limit until the test ends.
func LimitOpenFiles(tb testing.TB, count uint64) {
	tb.Helper()
	var before unix.Rlimit
	Must(tb, unix.Getrlimit(unix.RLIMIT_NOFILE, &before))
	Must(tb, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: count, Max: before.Max}))
	tb.Cleanup(func() { Must(tb, unix.Setrlimit(unix.RLIMIT_NOFILE, &before)) })
}
