package layer

import (
	"bytes"
	"context"
	"errors"
	"io"
	"strings"
	"testing"
	"testing/synctest"

	"podns/internal/testenv"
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
				for range streams {
					go func() {
						plain, err := Decompress(t.Context(), strings.NewReader(c.stream), scratch)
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

func TestLargeWindowsHoldUpOnlyEachOther(t *testing.T) {
	scratch := t.TempDir()
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithCancel(t.Context())
		open := func(windowLog byte) error {
			plain, err := Decompress(ctx, strings.NewReader(frame(windowLog)), scratch)
			if err == nil {
				t.Cleanup(func() { testenv.Must(t, plain.Close()) })
			}
			return err
		}
		testenv.Must(t, errors.Join(open(27), open(27)))
		third := make(chan error)
		go func() { third <- open(27) }()
		synctest.Wait()
		testenv.Must(t, open(23))
		cancel()
		if err := <-third; !errors.Is(err, context.Canceled) {
			t.Errorf("the one that waited got %v, want a cancellation", err)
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
		if _, err := Decompress(t.Context(), strings.NewReader(stream), t.TempDir()); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", stream, err, want)
		}
	}
}

func TestInputWithoutOutputIsCancellable(t *testing.T) {
	const header, emptyBlock = "\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\xff", "\x00\x00\x00\xff\xff"
	input := bytes.NewBufferString(header + strings.Repeat(emptyBlock, bufferSize))
	ctx, cancel := context.WithCancel(t.Context())
	plain, err := Decompress(ctx, io.MultiReader(io.LimitReader(input, bufferSize), cancelling(cancel), input), t.TempDir())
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
