// Package shim is the process that keeps a pod running while the driver comes and
// goes, and the client that talks to it.
//
// A shim is the parent of its pod's pause and tasks. It keeps their exit statuses,
// copies their output, and serves their DNS. It lives in the host's namespaces,
// behind a socket that only root can reach.
//
// A connection carries one call: a version byte, with any files attached, then a
// request and its replies in JSON. A new driver must manage old shims, so fields
// are only ever added.
package shim

import (
	"errors"
	"fmt"
	"net"
	"os"

	"golang.org/x/sys/unix"

	"podns/shim/container"
	"podns/shim/discovery"
	"podns/shim/logs"
)

const protocolVersion = 1

// Task is all that a shim needs to start a task.
type Task struct {
	Container container.Spec `json:"container"`
	SharePID  bool           `json:"share_pid,omitempty"`
	Terminal  bool           `json:"terminal,omitempty"`
	OpenStdin bool           `json:"open_stdin,omitempty"`
	Stdout    logs.Spec      `json:"stdout"`
	Stderr    logs.Spec      `json:"stderr"`

	// Pod comes with every task, since any may be the first that a shim sees.
	Pod discovery.PodConfig `json:"pod"`
	// DNS, if set, asks for a resolv.conf that names the pod's resolver.
	DNS *discovery.TaskDNS `json:"dns,omitempty"`
}

// Exit is how a task ended.
type Exit struct {
	container.Exit
	// Reason is set if the end was neither the task's own doing nor a stop.
	Reason string `json:"reason,omitempty"`
}

type operation string

const (
	opStart  operation = "start"  // replies with Pid
	opRun    operation = "run"    // a task that ends with the connection: Pid, then Exit
	opExec   operation = "exec"   // a process that does: Pid, then Exit
	opWait   operation = "wait"   // any number of Events, then Exit
	opSignal operation = "signal" // to the task's first process
	opKill   operation = "kill"   // all of the task's processes
	opRemove operation = "remove" // kill, wait and forget
	opStats  operation = "stats"
	opQuit   operation = "quit" // answered by the end of the connection
)

type request struct {
	Op     operation `json:"op"`
	Key    string    `json:"key,omitempty"` // names a task within its pod
	Task   *Task     `json:"task,omitempty"`
	Args   []string  `json:"args,omitempty"`
	Signal int       `json:"signal,omitempty"`
	Reason string    `json:"reason,omitempty"`
}

type reply struct {
	Error *Error           `json:"error,omitempty"`
	Pid   int              `json:"pid,omitempty"`
	Event string           `json:"event,omitempty"`
	Exit  *Exit            `json:"exit,omitempty"`
	DNS   *discovery.Stats `json:"dns,omitempty"`
}

// Error is a shim's refusal.
type Error struct {
	Message string `json:"message"`
	Final   bool   `json:"final,omitempty"` // the task itself is at fault, so a retry is futile
	NoTask  bool   `json:"no_task,omitempty"`
}

func (e *Error) Error() string { return e.Message }

// writeHeader sends a console socket as one file, and other stdio as three.
func writeHeader(conn *net.UnixConn, stdio container.Stdio) error {
	var rights []byte
	if stdio.Console != nil {
		rights = unix.UnixRights(int(stdio.Console.Fd()))
	} else if stdio.In != nil {
		rights = unix.UnixRights(int(stdio.In.Fd()), int(stdio.Out.Fd()), int(stdio.Err.Fd()))
	}
	_, _, err := conn.WriteMsgUnix([]byte{protocolVersion}, rights, nil)
	return err
}

func readHeader(conn *net.UnixConn) (stdio container.Stdio, err error) {
	version, files, err := receive(conn, 1)
	if err != nil {
		return stdio, err
	}
	switch len(files) {
	case 1:
		stdio.Console = files[0]
	case 3:
		stdio.In, stdio.Out, stdio.Err = files[0], files[1], files[2]
	}
	if version[0] != protocolVersion {
		stdio.Close()
		return stdio, fmt.Errorf("this pod's shim speaks protocol %d, not %d: restart the allocation", protocolVersion, version[0])
	}
	return stdio, nil
}

// receive reads up to size bytes, and the files that came with them.
func receive(conn *net.UnixConn, size int) (data []byte, files []*os.File, err error) {
	const maxFiles, fdSize = 3, 4
	data, control := make([]byte, size), make([]byte, unix.CmsgSpace(maxFiles*fdSize))
	n, controlLen, _, _, err := conn.ReadMsgUnix(data, control)
	if err != nil {
		return nil, nil, err
	}
	messages, err := unix.ParseSocketControlMessage(control[:controlLen])
	for _, message := range messages {
		fds, parseErr := unix.ParseUnixRights(&message)
		err = errors.Join(err, parseErr)
		for _, fd := range fds {
			files = append(files, os.NewFile(uintptr(fd), "received"))
		}
	}
	return data[:n], files, err
}
