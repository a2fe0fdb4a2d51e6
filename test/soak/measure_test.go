//go:build e2e

package soak

import (
	"fmt"
	"math"
	"net"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"podns/test/cluster"
	"podns/test/testenv"
)

// keepAsking fails the test for each request that fails, until stop, which counts them all.
func keepAsking(t *testing.T, url string) (stop func() int) {
	done, total := make(chan struct{}), make(chan int)
	go func() {
		ticker := time.NewTicker(20 * time.Millisecond)
		defer ticker.Stop()
		for count := 0; ; count++ {
			select {
			case <-done:
				total <- count
				return
			case <-ticker.C:
			}
			if _, err := cluster.Get(url); err != nil {
				t.Errorf("request %d to the serving pod: %v", count, err)
			}
		}
	}()
	stop = sync.OnceValue(func() int {
		close(done)
		return <-total
	})
	t.Cleanup(func() { stop() })
	return stop
}

const metricsPort = "9410"

// usage is what an idle driver holds.
type usage struct{ goroutines, descriptors, heapKiB int }

// usage takes the least of many readings. They make garbage enough for some to
// follow a collection, and outlast what was still winding down.
func (s *soak) usage() usage {
	least := usage{math.MaxInt, math.MaxInt, math.MaxInt}
	for range 500 {
		var page string
		testenv.Eventually(s, func() (err error) {
			page, err = cluster.Get("http://" + net.JoinHostPort(s.node.Addr, metricsPort) + "/metrics")
			return err
		})
		least.goroutines = min(least.goroutines, s.gauge(page, "go_goroutines"))
		least.descriptors = min(least.descriptors, s.gauge(page, "process_open_fds"))
		least.heapKiB = min(least.heapKiB, s.gauge(page, "go_memstats_heap_inuse_bytes")>>10)
	}
	return least
}

func (s *soak) gauge(page, name string) int {
	_, rest, _ := strings.Cut(page, "\n"+name+" ")
	text, _, _ := strings.Cut(rest, "\n")
	value, err := strconv.ParseFloat(text, 64)
	if err != nil {
		s.Fatalf("no %s in:\n%s", name, page)
	}
	return int(value)
}

// wantFlat allows for nothing but a heap that has fragmented a little.
func (s *soak) wantFlat(before usage, lives int) {
	const slackKiB = 1024
	var after usage
	testenv.Eventually(s, func() error {
		if after = s.usage(); after.goroutines > before.goroutines || after.descriptors > before.descriptors || after.heapKiB > before.heapKiB+slackKiB {
			return fmt.Errorf("over %d lives, the driver grew from %+v to %+v", lives, before, after)
		}
		return nil
	})
	s.Logf("over %d lives, the driver went from %+v to %+v", lives, before, after)
}
