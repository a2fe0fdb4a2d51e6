// Package drain reads a process's output to its end, even when a leftover child
// keeps the pipe or terminal open and so end-of-file never comes.
package drain

import (
	"errors"
	"io"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// Reader reads a pipe or a terminal's master, which must be non-blocking.
type Reader struct {
	file *os.File
	left int // how much more to read after Finish
}

// A leftover child may write for ever. No pipe holds more than this by default.
const maxBuffered = 1 << 20

// NewReader takes ownership of file.
func NewReader(file *os.File) *Reader { return &Reader{file: file, left: maxBuffered} }

// Finish tells the reader that the process has exited: what is buffered is still
// read, however slowly, and then comes end-of-file.
func (r *Reader) Finish() { _ = r.file.SetReadDeadline(time.Unix(1, 0)) }

func (r *Reader) Read(p []byte) (int, error) {
	n, err := r.file.Read(p)
	if errors.Is(err, os.ErrDeadlineExceeded) {
		n = r.readBuffered(p)
	}
	if n > 0 {
		return n, nil
	}
	return 0, io.EOF // which a terminal spells EIO
}

func (r *Reader) readBuffered(p []byte) (n int) {
	raw, err := r.file.SyscallConn()
	if err != nil || r.left <= 0 {
		return 0
	}
	_ = raw.Control(func(fd uintptr) { n, _ = unix.Read(int(fd), p) })
	r.left -= n
	return n
}

// Grow lets a pipe hold size bytes. If the kernel refuses, the pipe is merely slower.
func (r *Reader) Grow(size int) {
	if raw, err := r.file.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { _, _ = unix.FcntlInt(fd, unix.F_SETPIPE_SZ, size) })
	}
}

// Close closes the file.
func (r *Reader) Close() error { return r.file.Close() }
