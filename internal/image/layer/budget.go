package layer

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"runtime/debug"

	"golang.org/x/sync/semaphore"
)

// A stream's window is the output that its decoder must keep in memory.
const (
	// usualWindow is the most that zstd uses without --long or --ultra, and enough for bzip2.
	usualWindow = 8 << 20
	// maxWindow is what zstd's own program allows, and more than any of xz's presets need.
	maxWindow = 128 << 20
)

// The decoders of a process share these bytes. With two budgets, usual streams never
// wait for large ones.
var (
	usualBudget = semaphore.NewWeighted(8 * usualWindow)
	largeBudget = semaphore.NewWeighted(2 * maxWindow)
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
func (f costlyFormat) decompress(ctx context.Context, r io.Reader, scratch string) (_ io.ReadCloser, err error) {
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
	release, err := reserveWindow(ctx, window)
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

func reserveWindow(ctx context.Context, window int64) (release func(), err error) {
	budget := usualBudget
	if window > usualWindow {
		budget = largeBudget
	}
	if err := budget.Acquire(ctx, window); err != nil {
		return nil, fmt.Errorf("wait for other layers to be decompressed: %w", err)
	}
	return func() {
		if budget == largeBudget {
			debug.FreeOSMemory() // or the next window would be allocated beside this one
		}
		budget.Release(window)
	}, nil
}
