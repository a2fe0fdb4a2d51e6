package discovery_test

import (
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"podns/shim/api"
	"podns/test/testenv"
)

func TestUpstreamBalancesSkipsAndFollows(t *testing.T) {
	agent, socket := newNode(t)
	p := startPod(t, socket, api.Discovery{Upstreams: []api.Upstream{{Service: "cache", Port: 6379}}})
	// An instance says its name at once, and again after the client's end of file.
	instance := func(name string) string {
		return p.serveTCP(t, func(conn net.Conn) {
			fmt.Fprint(conn, name)
			_, _ = io.Copy(io.Discard, conn)
			fmt.Fprint(conn, name)
		})
	}
	var open net.Conn
	connect := func() (string, error) {
		conn, err := p.dial("tcp", "127.0.0.1:6379")
		if err != nil {
			return "", err
		}
		t.Cleanup(func() { conn.Close() })
		open = conn
		name := make([]byte, 1)
		_, err = conn.Read(name)
		return string(name), err
	}
	// The host's loopback is no instance, and neither is the upstream itself.
	onHost := listen(t, hostNetNS, "127.0.0.1:7000").Addr().String()
	agent.set("default", "cache", instance("a"), onHost, instance("b"), "127.0.0.1:6379")
	testenv.Eventually(t, func() error { _, err := connect(); return err })
	seen, last := map[string]int{}, ""
	for range 20 {
		name, err := connect()
		testenv.Must(t, err)
		seen[name]++
		last = name
	}
	if seen["a"] < 7 || seen["b"] < 7 {
		t.Errorf("connections went to %v", seen)
	}

	old := open
	agent.set("default", "cache", instance("c"))
	testenv.Eventually(t, func() error {
		if name, err := connect(); name != "c" {
			return errors.Join(err, fmt.Errorf("reached %q", name))
		}
		return nil
	})
	testenv.Must(t, old.(*net.TCPConn).CloseWrite())
	if rest, err := io.ReadAll(old); err != nil || string(rest) != last {
		t.Errorf("the old connection ended with %q, %v; want %q", rest, err, last)
	}
}

// The pages of root's pipes have one soft limit, beyond which every root process
// without CAP_SYS_RESOURCE, in any pod, gets pipes of 8 KiB.
func TestUpstreamCarriesAllBytesAndHoldsNoPipes(t *testing.T) {
	agent, socket := newNode(t)
	p := startPod(t, socket, api.Discovery{Upstreams: []api.Upstream{{Service: "echo", Port: 7}}})
	agent.set("default", "echo", p.serveTCP(t, func(conn net.Conn) {
		_, _ = io.Copy(struct{ io.Writer }{conn}, struct{ io.Reader }{conn}) // without splicing
	}))
	echo := func(size int) error {
		conn, err := p.dial("tcp", "127.0.0.1:7")
		if err != nil {
			return err
		}
		t.Cleanup(func() { conn.Close() })
		sent, got := make([]byte, size), make([]byte, size)
		rand.Read(sent)
		go func() { _, _ = conn.Write(sent) }()
		if _, err := io.ReadFull(conn, got); err != nil || bytes.Equal(got, sent) {
			return err
		}
		return errors.New("other bytes came back")
	}
	pipes := func() (n int) {
		fds, _ := filepath.Glob("/proc/self/fd/*")
		for _, fd := range fds {
			if target, _ := os.Readlink(fd); strings.HasPrefix(target, "pipe:") {
				n++
			}
		}
		return n
	}
	testenv.Eventually(t, func() error { return echo(1) })
	testenv.Must(t, echo(16<<20))
	before := pipes()
	for range 40 {
		testenv.Must(t, echo(100))
	}
	if after := pipes(); after > before {
		t.Errorf("40 idle connections hold %d ends of pipes", after-before)
	}
}
