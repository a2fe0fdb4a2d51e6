// Package logs carries a task's output to its files in alloc/logs: through the
// FIFO of Nomad's logmon, or by writing and rotating them itself.
//
// The task writes to a pipe of the shim's either way, so neither a dead logmon nor
// a full disk can fail or block it.
package logs

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"podns/internal/drain"
	"podns/internal/nofollow"
)

// Spec says where one of a task's two outputs goes. The zero Spec discards it.
type Spec struct {
	Dir    string `json:"dir,omitempty"`
	Prefix string `json:"prefix,omitempty"` // of the files' names, such as "web.stdout."
	FIFO   string `json:"fifo,omitempty"`   // logmon's, in Dir; without one, the files are written here
	Limits Limits `json:"limits"`
}

// Limits bound the files that podns writes itself.
type Limits struct {
	Files    int   `json:"files"`
	FileSize int64 `json:"file_size"`
}

// logmonPatience is how long logmon may take to open its FIFO, or to read the end of the output.
const logmonPatience = 5 * time.Second

// floodBuffer is the most that is read at once.
const floodBuffer = 256 << 10

// Stream is one output being copied.
type Stream struct {
	spec   Spec
	source *drain.Reader
	warn   func(string)
	done   chan struct{}

	dir     *os.File
	fifo    atomic.Pointer[os.File] // nil unless logmon is listening
	files   *rotator                // nil while it is
	failing bool
}

// Copy takes source and copies it in the background. warn hears of lost output.
func Copy(spec Spec, source *os.File, warn func(string)) (*Stream, error) {
	s := &Stream{spec: spec, source: drain.NewReader(source), warn: warn, done: make(chan struct{})}
	if spec.Dir != "" {
		var err error
		if s.dir, err = nofollow.Open(spec.Dir, unix.O_PATH|unix.O_DIRECTORY); err != nil {
			return nil, errors.Join(fmt.Errorf("open log directory: %w", err), source.Close())
		}
	}
	go s.run()
	return s, nil
}

// Finish returns once all that the task wrote is out and the FIFO is closed, which
// logmon must see before the task restarts.
func (s *Stream) Finish() {
	s.source.Finish()
	select {
	case <-s.done:
	case <-time.After(logmonPatience):
		if fifo := s.fifo.Load(); fifo != nil {
			_ = fifo.SetWriteDeadline(time.Now())
		}
		<-s.done
	}
}

func (s *Stream) run() {
	defer close(s.done)
	defer s.source.Close()
	if s.dir == nil {
		_, _ = io.Copy(io.Discard, s.source)
		return
	}
	defer s.dir.Close()

	if s.spec.FIFO == "" {
		s.files = newRotator(s.dir, s.spec.Prefix, s.spec.Limits)
	} else if err := s.openFIFO(); err != nil {
		s.replaceLogmon(err)
	}
	// Most tasks say little. Only one that fills the buffer gets a larger one, and
	// in the end a larger pipe.
	buffer := make([]byte, 4<<10)
	for {
		n, err := s.source.Read(buffer)
		if err != nil {
			break
		}
		s.write(buffer[:n])
		if n == len(buffer) && n < floodBuffer {
			buffer = make([]byte, min(16*n, floodBuffer))
			s.source.Grow(len(buffer))
		}
	}
	if s.files != nil {
		s.files.Close()
	} else {
		s.fifo.Load().Close()
	}
}

// openFIFO waits for logmon, which opens its end in the background. A blocking
// open would hang for good if logmon were gone.
func (s *Stream) openFIFO() error {
	deadline := time.Now().Add(logmonPatience)
	for pause := time.Millisecond; ; pause = min(2*pause, 100*time.Millisecond) {
		fifo, err := openAs(s.dir, s.spec.FIFO, fs.ModeNamedPipe, unix.O_WRONLY|unix.O_NONBLOCK)
		if !errors.Is(err, unix.ENXIO) || time.Now().After(deadline) {
			s.fifo.Store(fifo)
			return err
		}
		time.Sleep(pause)
	}
}

func (s *Stream) replaceLogmon(cause error) {
	s.warn(fmt.Sprintf("Nomad's logmon is not reading (%v): podns writes %sN itself until the task restarts", cause, s.spec.Prefix))
	s.files = newRotator(s.dir, s.spec.Prefix, s.spec.Limits)
}

func (s *Stream) write(p []byte) {
	if fifo := s.fifo.Load(); fifo != nil {
		n, err := fifo.Write(p)
		if err == nil {
			return
		}
		p = p[n:]
		s.fifo.Store(nil)
		fifo.Close()
		s.replaceLogmon(err)
	}
	_, err := s.files.Write(p)
	if err != nil && !s.failing {
		s.warn(fmt.Sprintf("Output is being dropped until its log can be written again: %v", err))
	}
	s.failing = err != nil
}
