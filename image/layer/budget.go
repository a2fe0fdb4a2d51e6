package layer

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"runtime/debug"
	"sync"

	"golang.org/x/sync/semaphore"
)

// A stream's window is the output that its decoder must keep in memory.
const (
	// usualWindow is the most that zstd uses without --long or --ultra, and enough for bzip2.
	usualWindow = 8 << 20
	// maxWindow is what zstd's own program allows, and more than any of xz's presets need.
	maxWindow = 128 << 20
)

// The decoders of a process share these. With two budgets, usual streams never
// wait for large ones.
var (
	usualBudget = newBudget(4 * usualWindow)
	largeBudget = newBudget(maxWindow)
)

// A costlyFormat is a compression whose decoder takes megabytes.
type costlyFormat struct {
	// measure reads a whole stream, and returns its window.
	measure func(io.Reader) (int64, error)
	// open returns a decoder that keeps to a window.
	open func(ctx context.Context, r io.Reader, window int64) (io.ReadCloser, error)
}

// decompress copies all of r to a file in scratch before it waits for memory, so that
// a sender who stalls holds none.
func (f costlyFormat) decompress(ctx context.Context, r io.Reader, scratch, tenant string) (_ io.ReadCloser, err error) {
	spool, err := os.CreateTemp(scratch, "compressed-")
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			_ = spool.Close()
		}
	}()
	if err := os.Remove(spool.Name()); err != nil {
		return nil, err
	}
	window, err := f.measure(io.TeeReader(r, spool))
	if err != nil {
		return nil, err
	}
	if _, err := spool.Seek(0, io.SeekStart); err != nil {
		return nil, err
	}
	window = max(window, usualWindow)
	release, err := reserveWindow(ctx, tenant, window)
	if err != nil {
		return nil, err
	}
	decoder, err := f.open(ctx, buffered(ctx, spool), window)
	if err != nil {
		release()
		return nil, err
	}
	return &budgeted{decoder: decoder, spool: spool, release: release}, nil
}

// budgeted is a decoder that holds part of a budget.
type budgeted struct {
	decoder io.ReadCloser // nil once closed
	spool   *os.File
	release func()
}

func (b *budgeted) Read(p []byte) (int, error) {
	if b.decoder == nil {
		return 0, os.ErrClosed
	}
	return b.decoder.Read(p)
}

func (b *budgeted) Close() error {
	if b.decoder == nil {
		return os.ErrClosed
	}
	err := errors.Join(b.decoder.Close(), b.spool.Close())
	b.decoder = nil // it keeps its window even when closed
	b.release()
	return err
}

func reserveWindow(ctx context.Context, tenant string, window int64) (release func(), err error) {
	b := usualBudget
	if window > usualWindow {
		b = largeBudget
	}
	if err := b.acquire(ctx, tenant, window); err != nil {
		return nil, fmt.Errorf("wait for other layers to be decompressed: %w", err)
	}
	return func() {
		if b == largeBudget {
			debug.FreeOSMemory() // or the next window would be allocated beside this one
		}
		b.release(tenant, window)
	}, nil
}

// A budget is memory for decoders. A layer decides how long its decoder lives, so one
// tenant may hold or queue for only a share of half, and any window fits in the rest.
type budget struct {
	all       *semaphore.Weighted
	shareSize int64

	mu     sync.Mutex                     // guards shares
	shares map[string]*semaphore.Weighted // by tenant; never removed, since only operators add tenants
}

func newBudget(shareSize int64) *budget {
	return &budget{all: semaphore.NewWeighted(2 * shareSize), shareSize: shareSize, shares: map[string]*semaphore.Weighted{}}
}

func (b *budget) share(tenant string) *semaphore.Weighted {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.shares[tenant] == nil {
		b.shares[tenant] = semaphore.NewWeighted(b.shareSize)
	}
	return b.shares[tenant]
}

// acquire waits for the share first, which keeps a tenant's backlog out of the common queue.
func (b *budget) acquire(ctx context.Context, tenant string, size int64) error {
	share := b.share(tenant)
	if err := share.Acquire(ctx, size); err != nil {
		return err
	}
	if err := b.all.Acquire(ctx, size); err != nil {
		share.Release(size)
		return err
	}
	return nil
}

func (b *budget) release(tenant string, size int64) {
	b.all.Release(size)
	b.share(tenant).Release(size)
}
