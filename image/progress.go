package image

import (
	"sync"
	"time"
)

const reportInterval = 100 * time.Millisecond

// meter adds up the progress of an image's layers.
type meter struct {
	report func(Progress)

	mu       sync.Mutex // guards the rest, and keeps reports in order
	state    Progress
	reported time.Time
}

// expect is called for every layer before any is fetched.
func (m *meter) expect(size int64) {
	m.state.Layers++
	m.state.Total += size
}

func (m *meter) advance(bytes int64, layers int) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.state.Done += bytes
	m.state.LayersDone += layers
	if m.report != nil && (layers > 0 || time.Since(m.reported) >= reportInterval) {
		m.reported = time.Now()
		m.report(m.state)
	}
}

// gauge is one layer's share of a meter. What is written to it counts as fetched.
type gauge struct {
	meter *meter
	left  int64
}

func (g *gauge) Write(p []byte) (int, error) {
	g.left -= int64(len(p))
	g.meter.advance(int64(len(p)), 0)
	return len(p), nil
}

func (g *gauge) finish() { g.meter.advance(g.left, 1) }
