package cni

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os/exec"
	"runtime"
	"syscall"
	"time"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/containernetworking/cni/pkg/version"

	"podns/internal/final"
)

// A runner executes plugins for libcni. Unlike libcni's own, it bounds their time
// and output, and ends a hung plugin together with the programs that it started.
type runner struct {
	version.PluginDecoder
	timeout time.Duration
}

func (*runner) FindInPath(plugin string, path []string) (string, error) {
	return findPlugin(plugin, path)
}

func (r *runner) ExecPlugin(ctx context.Context, program string, stdin []byte, env []string) ([]byte, error) {
	timeout := cmp.Or(r.timeout, DefaultTimeout)
	ctx, cancel := context.WithTimeoutCause(ctx, timeout, fmt.Errorf("killed after %v without an answer", timeout))
	defer cancel()

	stdout, stderr := head{limit: 1 << 20}, head{limit: 1 << 10}
	cmd := exec.CommandContext(ctx, program)
	cmd.Env, cmd.Stdin, cmd.Stdout, cmd.Stderr = env, bytes.NewReader(stdin), &stdout, &stderr
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	cmd.WaitDelay = time.Second // for a daemon that the plugin left holding its output

	// An ADD that outlived a crash would race with the DEL that follows. The
	// signal comes when the starting thread ends, so keep others off that thread.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()

	err := cmd.Run()
	if err == nil || errors.Is(err, exec.ErrWaitDelay) {
		return stdout.data, nil
	}
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	if answer := new(types.Error); json.Unmarshal(stdout.data, answer) == nil && answer.Msg != "" {
		return nil, classify(answer)
	}
	if said := bytes.TrimSpace(stderr.data); len(said) > 0 {
		return nil, fmt.Errorf("%w: %s", err, said)
	}
	return nil, err
}

func classify(err *types.Error) error {
	switch err.Code {
	case types.ErrIncompatibleCNIVersion, types.ErrUnsupportedField, types.ErrDecodingFailure, types.ErrInvalidNetworkConfig:
		return final.Mark(err)
	default:
		return err
	}
}

// A head keeps the first bytes written to it.
type head struct {
	data  []byte
	limit int
}

func (h *head) Write(p []byte) (int, error) {
	h.data = append(h.data, p[:min(len(p), h.limit-len(h.data))]...)
	return len(p), nil
}
