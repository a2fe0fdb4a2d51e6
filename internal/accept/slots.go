package accept

import "context"

// Slots bounds the connections that are served at once. Listeners that are given
// the same Slots share the bound.
type Slots struct {
	own    chan struct{}
	shared chan struct{} // nil unless made by Divide
}

// NewSlots returns room for n connections.
func NewSlots(n int) Slots { return Slots{own: make(chan struct{}, n)} }

// Divide returns Slots for several parties, of which none can starve another. Each has
// n/parties slots to itself and can borrow up to n. In all there are fewer than 2n.
func Divide(n, parties int) []Slots {
	own := n / max(parties, 1)
	shared := make(chan struct{}, n-own)
	all := make([]Slots, parties)
	for i := range all {
		all[i] = Slots{own: make(chan struct{}, own), shared: shared}
	}
	return all
}

// take waits for a slot, and returns the pool that it came from, or nil once ctx ends.
// A receive from the pool frees the slot.
func (s Slots) take(ctx context.Context) <-chan struct{} {
	select {
	case s.own <- struct{}{}:
		return s.own
	default:
	}
	select {
	case s.own <- struct{}{}:
		return s.own
	case s.shared <- struct{}{}:
		return s.shared
	case <-ctx.Done():
		return nil
	}
}
