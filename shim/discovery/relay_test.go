package discovery_test

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"podns/netns"
	"podns/shim/api"
	"podns/test/testenv"
)

// upstreamLimit is how many connections one upstream carries at once.
const upstreamLimit = 4096

// stallingPod has the upstreams "slow" on port 1 and "quick" on port 2. The instance
// of "quick" says "ok". That of "slow" is handle, which starts once resume is closed.
type stallingPod struct {
	*pod
	resume   chan struct{}
	accepted atomic.Int64 // by the instance of "slow"
}

func startStallingPod(t *testing.T, handle func(net.Conn)) *stallingPod {
	agent, socket := newNode(t)
	p := &stallingPod{resume: make(chan struct{})}
	p.pod = startPod(t, socket, api.Discovery{Upstreams: []api.Upstream{{Service: "slow", Port: 1}, {Service: "quick", Port: 2}}})
	agent.set("default", "slow", p.serveTCP(t, func(conn net.Conn) {
		p.accepted.Add(1)
		select {
		case <-p.resume:
			handle(conn)
		case <-t.Context().Done():
		}
	}))
	agent.set("default", "quick", p.serveTCP(t, func(conn net.Conn) { fmt.Fprint(conn, "ok") }))
	testenv.Eventually(t, func() error {
		return errors.Join(p.resolves("slow.default.service.nomad", "NOERROR 127.0.0.9"), p.resolves("quick.default.service.nomad", "NOERROR 127.0.0.9"))
	})
	return p
}

// forgetClosedSockets has the pod's kernel keep a closed socket for a second, not a minute.
func (p *stallingPod) forgetClosedSockets(t *testing.T) {
	testenv.Must(t, netns.Do(p.config.NetNS, func() error {
		return os.WriteFile("/proc/sys/net/ipv4/tcp_fin_timeout", []byte("1"), 0o600)
	}))
}

func (p *stallingPod) dialSlow(t *testing.T) *net.TCPConn {
	conn, err := p.dial("tcp", "127.0.0.1:1")
	testenv.Must(t, err)
	t.Cleanup(func() { conn.Close() })
	return conn.(*net.TCPConn)
}

// abandon opens and closes more connections to "slow" than it carries.
func (p *stallingPod) abandon(t *testing.T) (count int64) {
	count = upstreamLimit + 4
	testenv.Must(t, netns.Do(p.config.NetNS, func() error {
		for range count {
			conn, err := net.Dial("tcp", "127.0.0.1:1")
			if err != nil {
				return err
			}
			conn.Close()
		}
		return nil
	}))
	return count
}

func (p *stallingPod) waitAccepted(t *testing.T, want int64) {
	t.Helper()
	testenv.Eventually(t, func() error {
		if got := p.accepted.Load(); got < want {
			return fmt.Errorf("%d connections of %d have reached the instance", got, want)
		}
		return nil
	})
}

// waitRelayed waits until the proxy has that many connections to instances open.
func (p *stallingPod) waitRelayed(t *testing.T, want int) {
	t.Helper()
	testenv.Eventually(t, func() error {
		sockets := testenv.Run(t, "nsenter", "--net="+p.config.NetNS, "ss", "-Htnp", "dst", "127.0.0.9")
		if got := strings.Count(sockets, "pid="); got != want {
			return fmt.Errorf("the proxy has %d connections open, want %d:\n%s", got, want, sockets)
		}
		return nil
	})
}

func TestFullUpstreamStarvesNoOther(t *testing.T) {
	p := startStallingPod(t, func(net.Conn) {})
	p.abandon(t)
	p.waitAccepted(t, upstreamLimit)
	conn, err := p.dial("tcp", "127.0.0.1:2")
	testenv.Must(t, err)
	defer conn.Close()
	testenv.Must(t, conn.SetDeadline(time.Now().Add(20*time.Second)))
	if got, err := io.ReadAll(conn); string(got) != "ok" {
		t.Errorf("the other upstream said %q, %v", got, err)
	}
}

func TestClientsThatAreGoneFreeTheirSlots(t *testing.T) {
	p := startStallingPod(t, func(net.Conn) {})
	p.forgetClosedSockets(t)
	count := p.abandon(t)
	p.dialSlow(t)
	p.waitAccepted(t, count+1)
}

func TestClientIsMissedWhileTheInstanceTakesNothing(t *testing.T) {
	t.Parallel()
	p := startStallingPod(t, func(net.Conn) {})
	conn := p.dialSlow(t)
	for err := error(nil); err == nil; {
		testenv.Must(t, conn.SetWriteDeadline(time.Now().Add(200*time.Millisecond)))
		_, err = conn.Write(make([]byte, 1<<20))
	}
	p.waitRelayed(t, 1)
	testenv.Must(t, errors.Join(conn.SetLinger(0), conn.Close()))
	p.waitRelayed(t, 0)
}

func TestHalfClosedClientIsAnsweredAndAClosedOneIsHeard(t *testing.T) {
	t.Parallel()
	const size = 512 << 10 // more than the instance's socket takes unread
	heard := make(chan int64, 2)
	p := startStallingPod(t, func(conn net.Conn) {
		n, _ := io.Copy(io.Discard, struct{ io.Reader }{conn})
		heard <- n
		fmt.Fprint(conn, "done")
	})
	p.forgetClosedSockets(t)
	send := func(end func(*net.TCPConn) error) *net.TCPConn {
		conn := p.dialSlow(t)
		_, err := conn.Write(make([]byte, size))
		testenv.Must(t, errors.Join(err, end(conn)))
		return conn
	}
	waiting := send((*net.TCPConn).CloseWrite)
	send((*net.TCPConn).Close)
	p.waitAccepted(t, 2)
	p.waitRelayed(t, 1)

	close(p.resume)
	if got, err := io.ReadAll(waiting); string(got) != "done" {
		t.Errorf("the half-closed client got %q, %v", got, err)
	}
	if first, second := <-heard, <-heard; first != size || second != size {
		t.Errorf("the instance got %d and %d bytes, want %d of each client", first, second, size)
	}
}
