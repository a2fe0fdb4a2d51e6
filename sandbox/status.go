package sandbox

import "sync/atomic"

// status is where a task stands with its manager. It only moves forward:
//
//	Reserve ─▶ starting ─▶ started ─▶ stopping ─▶ killing ─▶ removing ─▶ removed
//	              │         ▲   └──────────────────▶ ▲          ▲
//	load ─────────│──────▶ found ────────────────────┘          │
//	  └───────────┴─────────────────────────────────────────────┘
//
// A task is watched, and may end by itself, from found to killing. What a later
// manager needs of this is in the task's record, as a [store.TaskState].
type status int32

const (
	starting status = iota
	found           // started by an earlier manager, and not recovered by its owner
	started
	stopping // its owner has asked for its end
	killing  // it is to be removed, and may still run
	removing // it is to be removed, and nothing waits for its end
	removed
)

// taskStatus can be read without the pod's lock. Only a move to stopping is made without it.
type taskStatus struct{ value atomic.Int32 }

func (s *taskStatus) get() status   { return status(s.value.Load()) }
func (s *taskStatus) set(to status) { s.value.Store(int32(to)) }

// move does nothing unless the status is from.
func (s *taskStatus) move(from, to status) { s.value.CompareAndSwap(int32(from), int32(to)) }

// condemn has the task removed, by the collector if the first try fails.
func (s *taskStatus) condemn() {
	switch s.get() {
	case starting:
		s.set(removing)
	case found, started, stopping:
		s.set(killing)
	}
}

func (s *taskStatus) unwanted() bool { return s.get() >= killing }
