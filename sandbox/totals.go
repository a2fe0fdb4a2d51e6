package sandbox

import (
	"sync"

	"podns/sandbox/shimctl"
	"podns/shim/api"
)

// Totals are a manager's figures for an operator's graphs.
type Totals struct {
	Pods, Tasks int
	DNS         api.DNSStats // never decreases while the manager lives
}

// dnsTally adds up the counts of shims that come and go.
type dnsTally struct {
	mu    sync.Mutex              // guards both
	seen  map[string]api.DNSStats // what each pod's shim last said
	total api.DNSStats
}

// update adds what a pod has counted since it was last asked. The caller holds mu.
func (t *dnsTally) update(id string, client shimctl.Client) {
	now, err := client.DNSStats()
	if err != nil {
		return
	}
	last := t.seen[id]
	if now.Answered < last.Answered || now.Forwarded < last.Forwarded || now.Failed < last.Failed { // a new shim
		last = api.DNSStats{}
	}
	t.total.Answered += now.Answered - last.Answered
	t.total.Forwarded += now.Forwarded - last.Forwarded
	t.total.Failed += now.Failed - last.Failed
	if t.seen == nil {
		t.seen = map[string]api.DNSStats{}
	}
	t.seen[id] = now
}

// Totals asks every pod, but waits for none that is being set up. A pod's queries
// after the last call before its end are not counted.
func (m *Manager) Totals() (totals Totals) {
	// Throughout, or a call with an older list would forget a pod that another has counted.
	m.dns.mu.Lock()
	defer m.dns.mu.Unlock()
	ids, _ := m.PodIDs()
	live := map[string]bool{}
	for _, id := range ids {
		files := m.Pod(id)
		keys, _ := files.TaskKeys()
		totals.Tasks += len(keys)
		m.dns.update(id, shimctl.Client{Dir: files.Run})
		live[id] = true
	}
	for id := range m.dns.seen {
		if !live[id] {
			delete(m.dns.seen, id)
		}
	}
	totals.Pods, totals.DNS = len(ids), m.dns.total
	return totals
}
