package layer

import (
	"bufio"
	"bytes"
	"compress/bzip2"
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io"
	"os/exec"
)

// Decompress undoes gzip, zstd, bzip2 or xz, and passes anything else through.
// It goes by content, as docker does, because media types in the wild are wrong.
// Reads fail once ctx ends, however much output the input still holds.
//
// All but gzip are first copied to a file in the directory scratch, and then wait
// their turn for memory, which Close gives back. One tenant's streams alone never
// make another's wait.
func Decompress(ctx context.Context, r io.Reader, scratch, tenant string) (io.ReadCloser, error) {
	plain, err := decompress(ctx, buffered(ctx, r), scratch, tenant)
	if err != nil {
		return nil, err
	}
	return struct {
		io.Reader
		io.Closer
	}{cancellable{plain, ctx.Err}, plain}, nil
}

// buffered is for a decoder's input, of which any amount may give no output.
func buffered(ctx context.Context, r io.Reader) *bufio.Reader {
	return bufio.NewReaderSize(cancellable{r, ctx.Err}, bufferSize)
}

func decompress(ctx context.Context, r *bufio.Reader, scratch, tenant string) (io.ReadCloser, error) {
	magic, err := r.Peek(10)
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	starts := func(prefix string) bool { return bytes.HasPrefix(magic, []byte(prefix)) }
	skippableFrame := len(magic) >= 4 && magic[0]&0xf0 == 0x50 && string(magic[1:4]) == "\x2a\x4d\x18"
	switch {
	case starts("\x1f\x8b\x08"):
		return gzip.NewReader(r)
	case starts("\x28\xb5\x2f\xfd") || skippableFrame:
		return costlyFormat{measureZstd, openZstd}.decompress(ctx, r, scratch, tenant)
	case starts("BZh") && bytes.HasSuffix(magic, []byte("1AY&SY")):
		return costlyFormat{assume(usualWindow), openBzip2}.decompress(ctx, r, scratch, tenant)
	case starts("\xfd7zXZ\x00"):
		return costlyFormat{assume(maxWindow), runXZ}.decompress(ctx, r, scratch, tenant)
	}
	return io.NopCloser(r), nil
}

// assume gives every stream of a format the same window.
func assume(window int64) func(io.Reader) (int64, error) {
	return func(r io.Reader) (int64, error) {
		_, err := io.Copy(io.Discard, r)
		return window, err
	}
}

func openBzip2(_ context.Context, r io.Reader, _ int64) (io.ReadCloser, error) {
	return io.NopCloser(bzip2.NewReader(r)), nil
}

// runXZ uses the host's program, as docker does: the format is too rare to link in.
func runXZ(ctx context.Context, r io.Reader, window int64) (io.ReadCloser, error) {
	out, in := io.Pipe()
	cmd := exec.CommandContext(ctx, "xz", "--decompress", "--stdout")
	cmd.Args = append(cmd.Args, fmt.Sprintf("--memlimit-decompress=%d", window))
	cmd.Stdin, cmd.Stdout = r, in
	done := make(chan struct{})
	go func() {
		defer close(done)
		if err := cmd.Run(); err != nil {
			in.CloseWithError(fmt.Errorf("run xz: %w", err))
		}
		_ = in.Close()
	}()
	return xzOutput{out, done}, nil
}

type xzOutput struct {
	*io.PipeReader
	done <-chan struct{}
}

// Close returns once nothing reads the compressed stream any more.
func (x xzOutput) Close() error {
	err := x.PipeReader.Close()
	<-x.done
	return err
}

type cancellable struct {
	io.Reader
	cancelled func() error
}

func (c cancellable) Read(p []byte) (int, error) {
	if err := c.cancelled(); err != nil {
		return 0, err
	}
	return c.Reader.Read(p)
}
