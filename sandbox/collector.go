package sandbox

import (
	"fmt"
	"path/filepath"
	"sync"
	"time"

	"github.com/fsnotify/fsnotify"

	"podns/netns"
)

// collector removes pods that are over, since no call reliably says so. It polls
// for nothing: it looks at a pod when the file that the pod depends on changes.
type collector struct {
	m       *Manager
	watcher *fsnotify.Watcher
	done    chan struct{}

	mu       sync.Mutex        // guards the maps
	owners   map[string]string // pod ids, by the paths that they depend on
	retrying map[string]*time.Timer
}

func newCollector(m *Manager) (*collector, error) {
	watcher, err := fsnotify.NewWatcher()
	if err != nil {
		return nil, fmt.Errorf("watch for ended allocations: %w: raise fs.inotify.max_user_instances", err)
	}
	return &collector{m: m, watcher: watcher, done: make(chan struct{}), owners: map[string]string{}, retrying: map[string]*time.Timer{}}, nil
}

func (c *collector) watch(r *Record) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, path := range []string{r.AllocDir, r.GroupNetwork} {
		if path == "" || missing(filepath.Dir(path)) {
			continue
		}
		c.owners[path] = r.ID
		if err := c.watcher.Add(filepath.Dir(path)); err != nil {
			c.m.Log.Warn("ended pods may stay until the next restart", "watch", filepath.Dir(path), "error", err)
		}
	}
}

func (c *collector) run() {
	defer close(c.done)
	defer c.watcher.Close()
	c.sweep()
	for {
		select {
		case <-c.m.ctx.Done():
			return
		case <-c.watcher.Errors: // events were lost
			c.sweep()
		case event := <-c.watcher.Events:
			c.mu.Lock()
			id, watched := c.owners[event.Name]
			c.mu.Unlock()
			if watched {
				go c.collect(id, firstRetry)
			}
		}
	}
}

func (c *collector) sweep() {
	ids, err := c.m.podIDs()
	if err != nil {
		c.m.Log.Error("list pods", "error", err)
	}
	for _, id := range ids {
		if c.m.ctx.Err() == nil {
			c.collect(id, firstRetry)
		}
	}
}

const (
	firstRetry = 50 * time.Millisecond
	lastRetry  = 5 * time.Minute
)

// collect removes a pod if it is over. If that cannot be done or told yet, it looks
// again after wait.
func (c *collector) collect(id string, wait time.Duration) {
	if c.m.ctx.Err() != nil {
		return
	}
	p, err := c.m.lock(id)
	if err != nil {
		c.m.Log.Error("load pod", "pod", id, "error", err)
		return
	}
	defer p.unlock()
	c.collectLocked(p, wait)
}

func (c *collector) collectLocked(p *pod, wait time.Duration) {
	if reason := p.over(); reason != "" {
		c.m.Log.Debug("removing pod", "pod", p.id, "reason", reason)
		if err := p.remove(reason); err != nil {
			c.m.Log.Warn("remove pod; will try again", "pod", p.id, "error", err)
			c.retry(p.id, max(wait, time.Second))
			return
		}
		c.m.Count(PodCollected)
	}
	if p.record == nil {
		c.forget(p)
	} else if path := p.record.GroupNetwork; path != "" && !missing(path) && wait < lastRetry {
		// A namespace's file is made first and mounted on after, which raises no event.
		if _, err := netns.Inode(path); err != nil {
			c.retry(p.id, wait)
		}
	}
}

// forget stops watching for a pod that is gone, unless its tasks may yet come to
// ask why, which they will not once their directory is gone too.
func (c *collector) forget(p *pod) {
	c.mu.Lock()
	defer c.mu.Unlock()
	awaited := false
	for path, id := range c.owners {
		if id != p.id {
			continue
		}
		if len(p.lost) > 0 && !missing(path) {
			awaited = true
		} else {
			delete(c.owners, path)
		}
	}
	if !awaited {
		clear(p.lost)
	}
}

func (c *collector) retry(id string, wait time.Duration) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.retrying[id] != nil {
		return
	}
	c.retrying[id] = time.AfterFunc(wait, func() {
		c.mu.Lock()
		delete(c.retrying, id)
		c.mu.Unlock()
		c.collect(id, min(2*wait, lastRetry))
	})
}
