package discovery

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"podns/internal/accept"
	"podns/shim/api"
	"podns/shim/discovery/catalog"
)

const (
	// maxProxied bounds the connections of one upstream. More wait their turn.
	maxProxied = 4096
	// connectTimeout allows for one lost SYN.
	connectTimeout = 2 * time.Second
	// shunTime is how long an instance that failed is tried only after the others.
	shunTime = 10 * time.Second
)

// A proxy passes the connections of one upstream to its service's instances in turn.
type proxy struct {
	pod                *Pod
	namespace, service string
	slots              accept.Slots
	turn               atomic.Uint32

	mu      sync.Mutex // guards shunned
	shunned map[netip.AddrPort]time.Time
}

// serveUpstreams must run in the pod's network namespace.
func (p *Pod) serveUpstreams(ctx context.Context) error {
	slots := accept.Divide(maxProxied, len(p.config.Upstreams))
	for i, u := range p.config.Upstreams {
		x := &proxy{
			pod:       p,
			namespace: strings.ToLower(cmp.Or(u.Namespace, p.config.Namespace)),
			service:   strings.ToLower(u.Service),
			slots:     slots[i],
			shunned:   map[netip.AddrPort]time.Time{},
		}
		x.turn.Store(rand.Uint32()) // so that pods do not all begin with one instance

		for _, addr := range []netip.Addr{loopback4(), netip.IPv6Loopback()} {
			listener, err := listenTCP(netip.AddrPortFrom(addr, u.Port))
			switch {
			case err == nil:
				p.tasks.Go(func() { x.serve(ctx, listener) })
			case errors.Is(err, unix.EADDRINUSE):
				return fmt.Errorf("serve upstream %q: %w; choose a port that no task uses", u, err)
			case addr.Is4(): // a pod may lack IPv6
				return fmt.Errorf("serve upstream %q: %w", u, err)
			}
		}
		// Learn the instances now: the driver may be away when they are first needed.
		p.tasks.Go(func() { p.services.Lookup(ctx, x.namespace, x.service) })
	}
	return nil
}

func (x *proxy) serve(ctx context.Context, listener net.Listener) {
	accept.Serve(ctx, listener, x.slots, func(conn net.Conn) {
		client := conn.(*net.TCPConn)
		ctx, stop := whileConnected(ctx, client)
		defer stop()
		if instance := x.connect(ctx); instance != nil {
			relay(ctx, client, instance.(*net.TCPConn))
		} else {
			reset(client)
		}
	})
}

// connect returns a connection to the first instance that takes one, or nil.
func (x *proxy) connect(ctx context.Context) net.Conn {
	service := x.pod.services.Lookup(ctx, x.namespace, x.service)
	if service == nil {
		return nil
	}
	for _, target := range x.candidates(service.Endpoints) {
		attempt, cancel := context.WithTimeout(ctx, connectTimeout)
		conn, err := x.pod.dialer.dial(attempt, "tcp", target)
		cancel()
		if err == nil || ctx.Err() != nil {
			return conn
		}
		x.mu.Lock()
		x.shunned[target] = time.Now()
		x.mu.Unlock()
	}
	return nil
}

// candidates returns the instances in the order to try them.
func (x *proxy) candidates(endpoints []catalog.Endpoint) []netip.AddrPort {
	x.mu.Lock()
	defer x.mu.Unlock()
	maps.DeleteFunc(x.shunned, func(_ netip.AddrPort, since time.Time) bool { return time.Since(since) > shunTime })

	var good, bad []netip.AddrPort
	for _, e := range endpoints {
		target := netip.AddrPortFrom(e.Addr, e.Port)
		_, shunned := x.shunned[target]
		switch {
		case !target.IsValid() || x.wouldLoop(target):
		case shunned:
			bad = append(bad, target)
		default:
			good = append(good, target)
		}
	}
	first := int(x.turn.Add(1) % uint32(max(len(good), 1)))
	return slices.Concat(good[first:], good[:first], bad)
}

// wouldLoop reports whether an instance's address leads back to one of the pod's upstreams.
func (x *proxy) wouldLoop(target netip.AddrPort) bool {
	return (target.Addr().IsLoopback() || target.Addr().IsUnspecified()) &&
		slices.ContainsFunc(x.pod.config.Upstreams, func(u api.Upstream) bool { return u.Port == target.Port() })
}
