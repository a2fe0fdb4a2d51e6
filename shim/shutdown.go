package shim

import (
	"errors"
	"log"
	"maps"
	"os"
	"os/signal"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"podns/shim/api"
)

var errStopping = errors.New("the pod's shim was told to stop, as at a shutdown of the node")

const (
	// killPatience is how long a killed task may take to end, and its output to be logged.
	// One that is stuck in the kernel must not keep the others from their turn.
	killPatience = 10 * time.Second
	// replyPatience is how long the driver, if it is there, has to take the tasks' exits.
	replyPatience = time.Second
)

// shutDownAt waits for a signal, stops the tasks as Nomad would, and exits. It needs
// neither the driver nor the agent, which a node's shutdown has ended by then.
func (p *pod) shutDownAt(sig os.Signal) {
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, sig)
	<-signals

	p.mu.Lock()
	p.stopping = true
	tasks := slices.Collect(maps.Values(p.tasks))
	p.mu.Unlock()

	turns := map[api.Turn][]*task{}
	for _, t := range tasks {
		t.cancelStart(errStopping)
		turn := t.stop.Load().Turn
		turns[turn] = append(turns[turn], t)
	}
	for _, turn := range slices.Sorted(maps.Keys(turns)) {
		var stops sync.WaitGroup
		for _, t := range turns[turn] {
			stops.Go(t.shutDown)
		}
		stops.Wait()
	}

	time.AfterFunc(replyPatience, func() { os.Exit(0) })
	p.calls.Lock()
	os.Exit(0) // the pause follows
}

// shutDown signals the task, and kills it if it has not ended in its time.
func (t *task) shutDown() {
	if !closedWithin(t.started, cancelPatience) || t.container == nil {
		return
	}
	stop := t.stop.Load()
	t.stopped.Store(true)
	_ = t.container.Signal(unix.Signal(stop.Signal)) // it may have ended
	if closedWithin(t.ended, stop.Timeout) {
		return
	}
	if err := t.kill(""); err != nil {
		log.Print(err)
	}
	closedWithin(t.ended, killPatience)
}

func closedWithin(c <-chan struct{}, patience time.Duration) bool {
	select {
	case <-c:
		return true
	case <-time.After(patience):
		return false
	}
}
