package stage

// #include "stage.h"
import "C"

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"syscall"

	"golang.org/x/sys/unix"

	"podns/netns"
	"podns/shim/api"
)

// Pause holds a pid namespace open. It ends when its creator does.
type Pause struct {
	cmd      *exec.Cmd
	lifeline *os.File
}

// StartPause starts a pause from the sealed binary, with emptyDir as its root.
// Since anyone may read /proc/1/net, it runs in the network namespace at netNS,
// or in an empty one of its own.
func StartPause(exe *os.File, emptyDir, netNS string) (*Pause, error) {
	near, far, err := api.SocketPair()
	if err != nil {
		return nil, err
	}
	p := &Pause{lifeline: near, cmd: &exec.Cmd{
		Path:        exePath,
		Args:        []string{C.PAUSE_NAME, emptyDir},
		Env:         []string{},
		ExtraFiles:  []*os.File{exe, far},
		SysProcAttr: &syscall.SysProcAttr{Setsid: true, Cloneflags: unix.CLONE_NEWPID},
	}}
	if netNS != "" {
		err = netns.Do(netNS, p.cmd.Start)
	} else {
		p.cmd.SysProcAttr.Cloneflags |= unix.CLONE_NEWNET
		err = p.cmd.Start()
	}
	far.Close()
	if err != nil {
		return nil, errors.Join(fmt.Errorf("start pause: %w", err), near.Close())
	}

	r, err := readReport(near)
	if err == nil && r.Step != C.STEP_READY {
		err = unix.Errno(r.Errno)
	}
	if err != nil {
		p.Stop()
		return nil, fmt.Errorf("start pause: %w", err)
	}
	return p, nil
}

// Namespace is the path of the pause's pid namespace.
func (p *Pause) Namespace() string { return fmt.Sprintf("/proc/%d/ns/pid", p.cmd.Process.Pid) }

// Dead reports whether the pause has died. Its socket tells, because a dead PID 1
// cannot be waited for until every task in its namespace has been.
func (p *Pause) Dead() bool {
	dead := true
	if raw, err := p.lifeline.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			_, _, err := unix.Recvfrom(int(fd), make([]byte, 1), unix.MSG_PEEK|unix.MSG_DONTWAIT)
			dead = !errors.Is(err, unix.EAGAIN)
		})
	}
	return dead
}

// Stop ends the pause and every process in its namespace, and waits until the
// pause is reaped.
func (p *Pause) Stop() {
	p.lifeline.Close()
	_ = p.cmd.Process.Kill()
	_ = p.cmd.Wait() // reports the kill
}
