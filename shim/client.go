package shim

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"podns/shim/container"
	"podns/shim/discovery"
)

// ErrGone means that no shim is running for the pod.
var ErrGone = errors.New("the pod's shim is not running")

// errSilent means that a call ran out of time.
var errSilent = errors.New("the pod's shim did not answer")

const (
	socketName = "shim.sock"
	// patience bounds a call that has nothing long to wait for.
	patience      = 30 * time.Second
	pingPatience  = 5 * time.Second
	startPatience = 5 * time.Minute
)

// Client reaches the shim of the pod whose runtime state is in Dir.
type Client struct{ Dir string }

// call is one request and its replies.
type call struct {
	conn    *net.UnixConn
	replies *json.Decoder
	release func() bool
}

func (c Client) dial() (*net.UnixConn, error) {
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: filepath.Join(c.Dir, socketName)})
	if errors.Is(err, unix.ECONNREFUSED) || errors.Is(err, unix.ENOENT) {
		return nil, ErrGone
	}
	return conn, err
}

// open sends a request. The call ends with ctx.
func (c Client) open(ctx context.Context, req request, stdio container.Stdio) (*call, error) {
	conn, err := c.dial()
	if err != nil {
		return nil, err
	}
	call := &call{conn: conn, replies: json.NewDecoder(conn), release: context.AfterFunc(ctx, func() { conn.Close() })}
	if err := errors.Join(writeHeader(conn, stdio), json.NewEncoder(conn).Encode(req)); err != nil {
		call.close()
		return nil, fmt.Errorf("call the pod's shim: %w", err)
	}
	return call, nil
}

func (c *call) next() (r reply, err error) {
	if err := c.replies.Decode(&r); err != nil {
		return r, fmt.Errorf("the pod's shim died or did not answer: %w", err)
	}
	if r.Error != nil {
		return r, r.Error
	}
	return r, nil
}

func (c *call) close() {
	c.release()
	c.conn.Close()
}

func (c Client) ask(req request, timeout time.Duration) (reply, error) {
	return c.askUntil(context.Background(), req, timeout)
}

func (c Client) askUntil(ctx context.Context, req request, timeout time.Duration) (reply, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	var r reply
	call, err := c.open(ctx, req, container.Stdio{})
	if err == nil {
		defer call.close()
		r, err = call.next()
	}
	if err != nil && errors.Is(ctx.Err(), context.DeadlineExceeded) {
		err = errSilent
	}
	return r, err
}

// Stuck reports whether a call failed with err because the whole shim has stopped
// answering, rather than because of one task or for a reason of the caller's own.
func (c Client) Stuck(err error) bool {
	if errors.Is(err, errSilent) {
		_, err = c.ask(request{Op: opStats}, pingPatience)
	}
	return errors.Is(err, errSilent)
}

// Running reports whether a shim holds the socket. It does so from its first instant.
func (c Client) Running() bool {
	conn, err := c.dial()
	if err == nil {
		conn.Close()
	}
	return !errors.Is(err, ErrGone)
}

// Start starts a task, in place of any earlier one with that key, and returns its pid.
// The shim gives up if ctx ends.
func (c Client) Start(ctx context.Context, key string, task *Task) (int, error) {
	began := time.Now()
	r, err := c.askUntil(ctx, request{Op: opStart, Key: key, Task: task}, startPatience)
	if errors.Is(err, errSilent) {
		err = fmt.Errorf("the task did not start within %v: look for a device's hook or a mount that hangs", time.Since(began).Round(time.Second))
	}
	return r.Pid, err
}

// Wait waits for a task to end, or for ctx. Meanwhile, news of the pod go to event;
// each reaches only one of the pod's waiters.
func (c Client) Wait(ctx context.Context, key string, event func(string)) (Exit, error) {
	call, err := c.open(ctx, request{Op: opWait, Key: key}, container.Stdio{})
	if err != nil {
		return Exit{}, err
	}
	defer call.close()
	for {
		r, err := call.next()
		switch {
		case err != nil:
			return Exit{}, err
		case r.Exit != nil:
			return *r.Exit, nil
		case r.Event != "":
			event(r.Event)
		}
	}
}

// Signal signals a task's first process.
func (c Client) Signal(key string, sig unix.Signal) error {
	_, err := c.ask(request{Op: opSignal, Key: key, Signal: int(sig)}, patience)
	return err
}

// Kill ends all of a task's processes. reason becomes that of its [Exit].
func (c Client) Kill(key, reason string) error {
	_, err := c.ask(request{Op: opKill, Key: key, Reason: reason}, patience)
	return err
}

// Remove kills a task, waits for it, and has the shim forget it. Already gone counts as done.
func (c Client) Remove(key string) error {
	_, err := c.ask(request{Op: opRemove, Key: key}, patience)
	if errors.Is(err, ErrGone) {
		return nil
	}
	return err
}

// DNSStats counts the pod's queries.
func (c Client) DNSStats() (discovery.Stats, error) {
	r, err := c.ask(request{Op: opStats}, time.Second)
	if r.DNS == nil {
		return discovery.Stats{}, err
	}
	return *r.DNS, err
}

// Quit ends the shim and whatever it runs, by force if need be. Already gone counts as done.
func (c Client) Quit() error {
	_, err := c.ask(request{Op: opQuit}, patience)
	if errors.Is(err, ErrGone) || errors.Is(err, io.EOF) {
		return nil
	}
	return c.Abort()
}
