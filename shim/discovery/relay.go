package discovery

import (
	"cmp"
	"context"
	"errors"
	"net"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// chunkSize is the most that one direction of a connection holds.
const chunkSize = 64 << 10

// relay copies in both directions until both have ended, or ctx has, and closes the connections.
func relay(ctx context.Context, client, instance *net.TCPConn) {
	defer client.Close()
	defer instance.Close()
	var sentAll atomic.Bool
	abort := func() {
		reset(client)
		if sentAll.Load() {
			instance.Close() // a reset would drop what the kernel has yet to deliver
		} else {
			reset(instance)
		}
	}
	defer context.AfterFunc(ctx, abort)()

	pass := func(to, from *net.TCPConn) (ok bool) {
		if copyStream(to, from) != nil {
			abort()
			return false
		}
		_ = to.CloseWrite() // if the peer has gone, the other direction ends too
		return true
	}
	var back sync.WaitGroup
	back.Go(func() { pass(client, instance) })
	sentAll.Store(pass(instance, client))
	back.Wait()
}

var chunks = sync.Pool{New: func() any { return new([chunkSize]byte) }}

// copyStream holds a buffer only while there is something in it.
//
// io.Copy would splice, through a pipe of 1 MiB that it keeps even while idle. With
// 32 connections those reach fs.pipe-user-pages-soft, and from then on every root
// process of the node that lacks CAP_SYS_RESOURCE gets pipes of 8 KiB.
func copyStream(to, from *net.TCPConn) error {
	raw, err := from.SyscallConn()
	if err != nil {
		return err
	}
	var (
		chunk   *[chunkSize]byte
		n       int
		readErr error
	)
	read := func(fd uintptr) (done bool) {
		chunk = chunks.Get().(*[chunkSize]byte)
		n, readErr = unix.Read(int(fd), chunk[:]) // it does not block, so no signal interrupts it
		if errors.Is(readErr, unix.EAGAIN) {
			chunks.Put(chunk)
			return false
		}
		return true
	}
	for {
		if err := raw.Read(read); err != nil {
			return err
		}
		if n > 0 {
			_, err = to.Write(chunk[:n])
		}
		chunks.Put(chunk)
		if n <= 0 || err != nil {
			return cmp.Or(readErr, err)
		}
	}
}

// reset closes a connection so that the peer sees a failure, not an orderly end.
func reset(conn *net.TCPConn) {
	_ = conn.SetLinger(0) // fails only if it is closed already
	conn.Close()
}
