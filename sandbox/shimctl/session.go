package shimctl

import (
	"context"
	"errors"
	"io"
	"os"
	"sync"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"podns/internal/drain"
	"podns/shim/api"
)

// Session is a process that is attached to its caller, and killed if the caller goes.
type Session struct {
	call    *call
	stdin   *os.File // the terminal, if there is one
	slave   *os.File // its other end
	tty     bool
	outputs []*drain.Reader // stdout, and without a terminal stderr
}

// Exec starts a command in a running task. Given a size, which may be zero, it has a terminal.
func (c Client) Exec(ctx context.Context, key string, args []string, terminal *specs.Box) (*Session, error) {
	return c.attach(ctx, api.Request{Op: api.OpExec, Key: key, Args: args, Size: terminal}, terminal != nil)
}

// Run starts a task that leaves nothing in the shim once it ends.
func (c Client) Run(ctx context.Context, key string, task *api.Task) (*Session, error) {
	return c.attach(ctx, api.Request{Op: api.OpRun, Key: key, Task: task}, task.Terminal)
}

func (c Client) attach(ctx context.Context, req api.Request, tty bool) (_ *Session, err error) {
	s := &Session{tty: tty}
	defer func() {
		if err != nil {
			s.close()
		}
	}()
	var (
		stdio    api.Stdio
		terminal api.Console
	)
	if tty {
		if terminal, err = api.NewConsole(); err != nil {
			return nil, err
		}
		defer terminal.Close()
		stdio.Console = terminal.Far
	} else {
		stdio, err = s.pipes()
	}
	if err == nil {
		s.call, err = c.open(ctx, req, stdio)
	}
	stdio.Close()
	if err != nil {
		return nil, err
	}
	if _, err := s.call.next(); err != nil {
		return nil, err
	}
	if tty {
		if s.stdin, s.slave, err = terminal.Open(); err != nil {
			return nil, err
		}
		s.outputs = []*drain.Reader{drain.NewReader(s.stdin)}
	}
	return s, nil
}

func (s *Session) pipes() (stdio api.Stdio, err error) {
	if stdio.In, s.stdin, err = os.Pipe(); err != nil {
		return stdio, err
	}
	for _, far := range []**os.File{&stdio.Out, &stdio.Err} {
		var near *os.File
		if near, *far, err = os.Pipe(); err != nil {
			return stdio, err
		}
		s.outputs = append(s.outputs, drain.NewReader(near))
	}
	return stdio, nil
}

// Write feeds the process's input.
func (s *Session) Write(p []byte) (int, error) { return s.stdin.Write(p) }

// CloseInput ends the process's input, on a terminal by typing Control-D.
func (s *Session) CloseInput() error {
	if s.tty {
		_, err := s.stdin.Write([]byte{4})
		return err
	}
	return s.stdin.Close()
}

// Resize sets the size of the terminal, if there is one.
func (s *Session) Resize(rows, columns uint16) error {
	if !s.tty {
		return nil
	}
	raw, err := s.stdin.SyscallConn()
	if err != nil {
		return err
	}
	controlErr := raw.Control(func(fd uintptr) {
		err = unix.IoctlSetWinsize(int(fd), unix.TIOCSWINSZ, &unix.Winsize{Row: rows, Col: columns})
	})
	return errors.Join(err, controlErr)
}

// Wait copies the process's output until it has exited, and ends the session. The
// two writers may be called at the same time.
func (s *Session) Wait(stdout, stderr io.Writer) (api.Exit, error) {
	defer s.close()
	var copies sync.WaitGroup
	for i, output := range s.outputs {
		copies.Go(func() {
			// If the reader has gone, the process gets SIGPIPE as in a pipeline.
			if _, err := io.Copy([]io.Writer{stdout, stderr}[i], output); err != nil {
				output.Close()
			}
		})
	}
	r, err := s.call.next()
	for _, output := range s.outputs {
		output.Finish()
	}
	copies.Wait()
	if r.Exit == nil {
		return api.Exit{}, err
	}
	return *r.Exit, nil
}

func (s *Session) close() {
	if s.call != nil {
		s.call.close()
	}
	s.stdin.Close()
	s.slave.Close()
	for _, output := range s.outputs {
		output.Close()
	}
}
