package shim

import (
	"context"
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

	stopping := make(chan struct{})
	p.mu.Lock()
	p.stopping = stopping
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
	close(stopping)

	time.AfterFunc(replyPatience, func() { os.Exit(0) })
	p.calls.Lock()
	os.Exit(0) // the pause follows
}

// awaitShutdown lets a shutdown that has begun stop every task, unless ctx ends. Exits and
// refusals wait for that. An agent that heard of them sooner would spend the task's restarts
// on a shim that starts nothing, then fail the allocation and signal the other tasks again.
func (p *pod) awaitShutdown(ctx context.Context) {
	p.mu.Lock()
	stopping := p.stopping
	p.mu.Unlock()
	if stopping != nil {
		select {
		case <-stopping:
		case <-ctx.Done():
		}
	}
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
