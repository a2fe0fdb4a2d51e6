package container

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// withChildren runs fn, which has libcontainer start processes. If ctx ends, they are
// killed until fn returns. If fn fails, none is left, not even as a zombie.
//
// libcontainer learns the pids of its later stages only once they have succeeded, so it
// never reaps those that fail, and one zombie keeps the PID 1 of its namespace from
// ever finishing. But the kernel knows which thread is the parent of each process. On a
// thread that has no other children, they can be told from those of the pod's other
// tasks. When that thread ends, the main one adopts whatever is still running.
func withChildren(ctx context.Context, fn func() error) error {
	thread, done := make(chan int, 1), make(chan error)
	go onChildlessThread(func() {
		thread <- unix.Gettid()
		err := fn()
		if err != nil {
			killChildren(unix.Gettid())
			reapChildren()
		}
		done <- err // unbuffered, so the thread's id is its own for as long as it is used
	})
	tid := <-thread
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
	}
	for pause := time.Millisecond; ; pause = min(2*pause, time.Second) {
		killChildren(tid)
		select {
		case err := <-done:
			if err != nil {
				return context.Cause(ctx)
			}
			return nil
		case <-time.After(pause):
		}
	}
}

func onChildlessThread(fn func()) {
	runtime.LockOSThread() // for good
	err := unix.Waitid(unix.P_ALL, 0, nil, unix.WEXITED|unix.WNOHANG|unix.WNOWAIT|unix.WNOTHREAD|unix.WALL, nil)
	if errors.Is(err, unix.ECHILD) {
		fn()
	} else {
		go onChildlessThread(fn)
	}
}

func reapChildren() {
	for {
		if _, err := unix.Wait4(-1, nil, unix.WNOTHREAD|unix.WALL, nil); err != nil && !errors.Is(err, unix.EINTR) {
			return
		}
	}
}

// killChildren kills their descendants too: libcontainer waits for whoever holds a hook's output.
func killChildren(tid int) {
	for _, pid := range descendants(fmt.Sprint("/proc/self/task/", tid)) {
		_ = unix.Kill(pid, unix.SIGKILL)
	}
}

// descendants lists those of the threads whose directories match a pattern.
func descendants(threads string) (pids []int) {
	lists, _ := filepath.Glob(threads + "/children")
	for _, list := range lists {
		children, _ := os.ReadFile(list) // the thread may have ended
		for child := range strings.FieldsSeq(string(children)) {
			if pid, err := strconv.Atoi(child); err == nil {
				pids = append(append(pids, pid), descendants("/proc/"+child+"/task/*")...)
			}
		}
	}
	return pids
}
