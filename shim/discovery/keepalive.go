package discovery

import (
	"context"
	"errors"
	"net"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// probeInterval is how often a silent client is probed, and how often the result is read.
var probeInterval = 10 * time.Second

// drainProbes is how many intervals an instance has to take the last data of a
// connection that is closed in both directions.
const drainProbes = 6

// keepAlive turns on keepalives for a listener's connections, which inherit them.
// Unlike those of package net, they also probe connections that wait to be accepted.
func keepAlive(listener syscall.RawConn) error {
	var set error
	err := listener.Control(func(fd uintptr) {
		seconds := int(probeInterval.Seconds())
		set = errors.Join(
			unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_KEEPALIVE, 1),
			unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_KEEPIDLE, seconds),
			unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_KEEPINTVL, seconds))
	})
	return errors.Join(err, os.NewSyscallError("setsockopt", set))
}

// whileConnected returns a context that ends when a client is gone.
//
// A close and a half-close both arrive as a FIN. But the kernel forgets a closed socket
// after tcp_fin_timeout, and then answers a keepalive with a reset. That has to be polled
// for: nothing reads from a client after its FIN, or while the instance takes no data.
func whileConnected(ctx context.Context, client *net.TCPConn) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(ctx)
	go func() {
		defer cancel()
		ticker := time.NewTicker(probeInterval)
		defer ticker.Stop()
		for draining := 0; draining <= drainProbes; {
			select {
			case <-ctx.Done():
				return
			case <-ticker.C:
			}
			switch events := pollEvents(client); {
			case events&unix.POLLERR != 0:
				return
			case events&unix.POLLHUP != 0: // no more keepalives are sent
				draining++
			}
		}
	}()
	return ctx, cancel
}

// pollEvents returns the failures and hangups of a connection, without consuming them.
func pollEvents(conn *net.TCPConn) int16 {
	fds := make([]unix.PollFd, 1)
	if raw, err := conn.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			fds[0].Fd = int32(fd)
			_, _ = unix.Poll(fds, 0) // a failure shows no events, and the next call tries again
		})
	}
	return fds[0].Revents
}
