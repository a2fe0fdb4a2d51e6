package layer

import (
	"bytes"
	"context"
	"errors"
	"io"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"

	"podns/test/testenv"
)

// frame is a zstd frame that holds "x", and asks for a window of 1<<windowLog bytes.
func frame(windowLog byte) string {
	return "\x28\xb5\x2f\xfd\x00" + string([]byte{(windowLog - 10) << 3}) + "\x09\x00\x00x"
}

func TestDecodersShareABudget(t *testing.T) {
	const skippable = "\x50\x2a\x4d\x18\x02\x00\x00\x00.."
	for name, c := range map[string]struct {
		stream, content string
		atOnce          int
	}{
		"usual":            {frame(20), "x", 8},
		"ultra":            {frame(26), "x", 4},
		"long":             {frame(27), "x", 2},
		"long at the last": {skippable + frame(20) + skippable + frame(27), "xx", 2},
	} {
		t.Run(name, func(t *testing.T) {
			scratch := t.TempDir()
			synctest.Test(t, func(t *testing.T) {
				const streams = 10
				opened := make(chan io.ReadCloser, streams)
				for tenant := range streams {
					go func() {
						plain, err := Decompress(t.Context(), strings.NewReader(c.stream), scratch, strconv.Itoa(tenant))
						if err != nil {
							t.Error(err)
						}
						opened <- plain
					}()
				}
				synctest.Wait()
				if len(opened) != c.atOnce {
					t.Errorf("%d decoders are open at once, want %d", len(opened), c.atOnce)
				}
				for range streams - 1 {
					testenv.Must(t, (<-opened).Close())
				}
				last := <-opened
				if content, err := io.ReadAll(last); string(content) != c.content || err != nil {
					t.Errorf("the last read %q, %v", content, err)
				}
				testenv.Must(t, last.Close())
			})
		})
	}
}

func TestOneTenantLeavesRoomForAnyWindow(t *testing.T) {
	for name, c := range map[string]struct{ greedy, other byte }{
		"usual":             {20, 23},
		"long":              {27, 27},
		"long behind ultra": {24, 27},
	} {
		t.Run(name, func(t *testing.T) {
			scratch := t.TempDir()
			synctest.Test(t, func(t *testing.T) {
				ctx, cancel := context.WithCancel(t.Context())
				defer cancel()
				hold := func(tenant string, windowLog byte, opened chan<- error) {
					plain, err := Decompress(ctx, strings.NewReader(frame(windowLog)), scratch, tenant)
					if opened <- err; err == nil {
						<-ctx.Done()
						_ = plain.Close()
					}
				}
				const streams = 20
				greedy, other := make(chan error, streams), make(chan error, 1)
				for range streams {
					go hold("greedy", c.greedy, greedy)
				}
				synctest.Wait()
				go hold("other", c.other, other)
				synctest.Wait()
				if len(other) == 0 {
					t.Fatalf("the other tenant waits behind %d open decoders", len(greedy))
				}
				testenv.Must(t, <-other)
			})
		})
	}
}

func TestLargeWindowsHoldUpOnlyEachOther(t *testing.T) {
	scratch := t.TempDir()
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithCancel(t.Context())
		open := func(tenant string, windowLog byte) error {
			plain, err := Decompress(ctx, strings.NewReader(frame(windowLog)), scratch, tenant)
			if err == nil {
				t.Cleanup(func() { testenv.Must(t, plain.Close()) })
			}
			return err
		}
		testenv.Must(t, errors.Join(open("ann", 27), open("bob", 27)))
		third := make(chan error)
		go func() { third <- open("cy", 27) }()
		synctest.Wait()
		testenv.Must(t, open("ann", 23))
		cancel()
		if err := <-third; !errors.Is(err, context.Canceled) {
			t.Errorf("the one that waited got %v, want a cancellation", err)
		}
		if share := largeBudget.share("cy"); share.TryAcquire(maxWindow) {
			share.Release(maxWindow)
		} else {
			t.Error("the one that waited kept its tenant's share")
		}
	})
}

func TestBadZstdIsRefused(t *testing.T) {
	for stream, want := range map[string]string{
		frame(28):                   "window of 256 MiB",
		frame(20) + frame(30):       "window of 1024 MiB",
		frame(20)[:9]:               "unexpected EOF",
		frame(20) + "trailing junk": "magic",
	} {
		if _, err := Decompress(t.Context(), strings.NewReader(stream), t.TempDir(), ""); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", stream, err, want)
		}
	}
}

func TestInputWithoutOutputIsCancellable(t *testing.T) {
	const header, emptyBlock = "\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\xff", "\x00\x00\x00\xff\xff"
	input := bytes.NewBufferString(header + strings.Repeat(emptyBlock, bufferSize))
	ctx, cancel := context.WithCancel(t.Context())
	plain, err := Decompress(ctx, io.MultiReader(io.LimitReader(input, bufferSize), cancelling(cancel), input), t.TempDir(), "")
	testenv.Must(t, err)
	if _, err := io.ReadAll(plain); !errors.Is(err, context.Canceled) || input.Len() == 0 {
		t.Errorf("got %v with %d bytes unread, want a cancellation before the end", err, input.Len())
	}
}

// cancelling is an empty reader that ends a context.
type cancelling context.CancelFunc

func (cancel cancelling) Read([]byte) (int, error) {
	cancel()
	return 0, io.EOF
}
