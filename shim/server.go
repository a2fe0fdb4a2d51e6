package shim

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"path/filepath"
	"time"

	"github.com/opencontainers/runc/libcontainer/exeseal"
	"golang.org/x/sys/unix"

	"podns/shim/container"
	"podns/shim/stage"
)

// Main is the shim's role. It does not return.
func Main() {
	if len(os.Args) != len(Client{}.args("")) {
		log.Fatal("the shim is for the driver to start")
	}
	log.Fatal(serve(os.Args[2], os.Args[3]))
}

func serve(dir, staging string) error {
	unix.Umask(0o022)
	_ = os.WriteFile("/proc/self/comm", []byte(Name), 0)
	// Listening again makes this process the one that SO_PEERCRED names.
	if err := unix.Listen(listenerFD, unix.SOMAXCONN); err != nil {
		return fmt.Errorf("listen: %w", err)
	}
	inherited := os.NewFile(listenerFD, socketName)
	listener, err := net.FileListener(inherited)
	if err := errors.Join(err, inherited.Close()); err != nil {
		return err
	}

	runtime := container.Runtime{StateDir: filepath.Join(dir, StateDirName), Staging: staging}
	if err := os.MkdirAll(runtime.StateDir, 0o700); err != nil {
		return err
	}
	// Processes in the pod run this binary, and must never be able to write it.
	if runtime.Exe, err = exeseal.CloneSelfExe(staging); err != nil {
		return err
	}
	p := newPod(runtime)
	for {
		conn, err := listener.Accept()
		if err != nil { // out of descriptors; the tasks must not die of it
			time.Sleep(100 * time.Millisecond)
			continue
		}
		go p.serve(conn.(*net.UnixConn))
	}
}

// StateDirName is the directory, in a pod's, that holds libcontainer's state by task key.
const StateDirName = "containers"

// exchange is the shim's side of a call.
type exchange struct {
	request
	stdio container.Stdio
	conn  *net.UnixConn
}

// send ignores a caller that has gone: [exchange.untilHangup] tells of that.
func (x *exchange) send(r reply) { _ = json.NewEncoder(x.conn).Encode(r) }

// untilHangup returns a context that ends with the connection.
func (x *exchange) untilHangup() context.Context {
	ctx, cancel := context.WithCancel(context.Background())
	go func() {
		defer cancel()
		for buffer := make([]byte, 1); ; {
			if _, err := x.conn.Read(buffer); err != nil {
				return
			}
		}
	}()
	return ctx
}

func (p *pod) serve(conn *net.UnixConn) {
	defer conn.Close()
	x := &exchange{conn: conn}
	var err error
	if x.stdio, err = readHeader(conn); err == nil {
		defer x.stdio.Close()
		err = json.NewDecoder(conn).Decode(&x.request)
	}
	if errors.Is(err, io.EOF) {
		return
	}
	var last reply
	if err == nil {
		last, err = p.handle(x.untilHangup(), x)
	}
	if err != nil {
		last = reply{Error: describe(err)}
	}
	x.send(last)
}

func (p *pod) handle(ctx context.Context, x *exchange) (reply, error) {
	switch x.Op {
	case opStart:
		t, err := p.start(ctx, x.Key, x.Task, nil)
		if err != nil {
			return reply{}, err
		}
		return reply{Pid: t.container.Pid}, nil
	case opRun:
		return p.run(ctx, x)
	case opRemove:
		return reply{}, p.remove(x.Key)
	case opStats:
		return reply{DNS: p.dnsStats()}, nil
	case opQuit:
		p.quit()
	}

	t, err := p.task(x.Key)
	if err != nil {
		return reply{}, err
	}
	switch x.Op {
	case opWait:
		return p.wait(ctx, x, t), nil
	case opExec:
		return t.exec(ctx, x)
	case opSignal:
		return reply{}, t.container.Signal(unix.Signal(x.Signal))
	case opKill:
		return reply{}, t.kill(x.Reason)
	default:
		return reply{}, fmt.Errorf("this pod's shim does not know %q: restart the allocation", x.Op)
	}
}

func describe(err error) *Error {
	if known, ok := errors.AsType[*Error](err); ok {
		return known
	}
	_, badCommand := errors.AsType[*stage.CommandError](err)
	_, badUser := errors.AsType[container.UserError](err)
	return &Error{Message: err.Error(), Final: badCommand || badUser}
}
