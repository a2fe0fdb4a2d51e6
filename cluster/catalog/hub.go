package catalog

import (
	"bytes"
	"context"
	"encoding/json"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"

	"podns/cluster"
	"podns/shim/api"
)

const (
	// pace is the least time between two readings of the catalog, however fast it changes.
	pace = 500 * time.Millisecond
	// blockingWait is the longest that Nomad holds a query for a change.
	blockingWait = 5 * time.Minute
	// retryDelay is the time after which a failed reading is repeated.
	retryDelay = time.Second
	// linger keeps a topic after its last subscriber, for the next of a run of short-lived pods.
	linger = time.Minute
)

// hub keeps every topic that some pod of the node wants.
//
// Nomad can block on one service, but that takes a connection for each. It has a
// single index for all registrations, though, so the hub blocks on the list of
// names and, when the index moves, reads the wanted services again.
type hub struct {
	nomad *cluster.Client
	log   hclog.Logger
	tasks sync.WaitGroup

	mu        sync.Mutex // guards the fields below, and those of each feed
	feeds     map[api.Topic]*feed
	directory *directory // the latest; nil while there are no feeds
	unwatch   context.CancelFunc
}

// A directory is one reading of the list of names. It is never changed.
type directory struct {
	names    map[string][]string // nil before the first reading and after a failed one
	index    uint64
	err      error
	replaced chan struct{}
}

type feed struct {
	subscribers map[*session]struct{}
	latest      []byte // an encoded update, or nil
	expiry      *time.Timer
	stop        context.CancelFunc
}

func (h *hub) subscribe(ctx context.Context, t api.Topic, s *session) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.directory == nil {
		h.startWatching(ctx)
	}
	f := h.feeds[t]
	if f == nil {
		ctx, stop := context.WithCancel(ctx)
		f = &feed{subscribers: map[*session]struct{}{}, stop: stop}
		h.feeds[t] = f
		h.tasks.Go(func() { h.follow(ctx, t, f) })
	}
	f.subscribers[s] = struct{}{}
	if f.latest != nil {
		s.enqueue(t, f.latest)
	}
}

func (h *hub) unsubscribe(t api.Topic, s *session) {
	h.mu.Lock()
	defer h.mu.Unlock()
	f := h.feeds[t]
	if f == nil {
		return
	}
	delete(f.subscribers, s)
	switch {
	case len(f.subscribers) > 0:
	case f.expiry == nil:
		f.expiry = time.AfterFunc(linger, func() { h.expire(t, f) })
	default:
		f.expiry.Reset(linger)
	}
}

func (h *hub) expire(t api.Topic, f *feed) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.feeds[t] != f || len(f.subscribers) > 0 {
		return
	}
	f.stop()
	delete(h.feeds, t)
	if len(h.feeds) == 0 {
		h.unwatch()
		h.directory = nil
	}
}

// startWatching needs h.mu held.
func (h *hub) startWatching(ctx context.Context) {
	first := &directory{replaced: make(chan struct{})}
	ctx, h.unwatch = context.WithCancel(ctx)
	h.directory = first
	h.tasks.Go(func() { h.watch(ctx, first) })
}

// watch replaces the directory whenever a registration changes, anywhere.
func (h *hub) watch(ctx context.Context, dir *directory) {
	for {
		names, index, err := h.nomad.ServiceNames(ctx, api.AllNamespaces, dir.index, blockingWait)
		next := &directory{names: names, index: index, err: err, replaced: make(chan struct{})}
		h.mu.Lock()
		if ctx.Err() != nil {
			h.mu.Unlock()
			return
		}
		h.directory = next
		close(dir.replaced)
		h.mu.Unlock()

		if err != nil && dir.err == nil {
			h.log.Warn("cannot read the service catalog", "error", err)
		} else if err == nil && dir.err != nil {
			h.log.Info("the service catalog can be read again")
		}
		dir = next

		// Without an index the next query would not block.
		delay := pace
		if index == 0 {
			delay = retryDelay
		}
		select {
		case <-time.After(delay):
		case <-ctx.Done():
			return
		}
	}
}

// follow publishes a topic anew for each directory, skipping those that it was too slow for.
func (h *hub) follow(ctx context.Context, t api.Topic, f *feed) {
	for {
		h.mu.Lock()
		dir := h.directory
		h.mu.Unlock()
		if ctx.Err() != nil {
			return // also when dir is nil: the last feed is stopped before that
		}
		var retry <-chan time.Time
		if dir.names != nil || dir.err != nil {
			u, err := h.read(ctx, t, dir)
			if ctx.Err() != nil {
				return
			}
			if err != nil {
				u = api.CatalogUpdate{Topic: t, Error: err.Error()}
				retry = time.After(retryDelay)
			}
			h.publish(f, u)
		}
		select {
		case <-dir.replaced:
		case <-retry:
		case <-ctx.Done():
			return
		}
	}
}

func (h *hub) read(ctx context.Context, t api.Topic, dir *directory) (u api.CatalogUpdate, err error) {
	u.Topic = t
	switch {
	case dir.err != nil:
		err = dir.err
	case t.Namespace == "":
		u.Names = slices.Sorted(maps.Keys(dir.names))
	case t.Service != "":
		u.Instances, err = h.nomad.Instances(ctx, t.Namespace, t.Service, dir.index)
	case dir.names[t.Namespace] != nil:
		u.Names = dir.names[t.Namespace]
	default:
		// Empty, or hidden from our token: only asking by name tells which.
		var names map[string][]string
		names, _, err = h.nomad.ServiceNames(ctx, t.Namespace, 0, 0)
		u.Names = names[t.Namespace]
	}
	return u, err
}

func (h *hub) publish(f *feed, u api.CatalogUpdate) {
	encoded, err := json.Marshal(u)
	if err != nil {
		h.log.Error("cannot encode an update of the service catalog", "error", err)
		return
	}
	encoded = append(encoded, '\n')
	h.mu.Lock()
	defer h.mu.Unlock()
	if bytes.Equal(encoded, f.latest) {
		return
	}
	f.latest = encoded
	for s := range f.subscribers {
		s.enqueue(u.Topic, encoded)
	}
}
