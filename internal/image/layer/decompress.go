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

	"github.com/klauspost/compress/zstd"
)

// maxWindow bounds the memory that a stream can demand. It is what zstd's own
// program allows, and more than any of xz's presets need.
const maxWindow = 128 << 20

// Decompress undoes gzip, zstd, bzip2 or xz, and passes anything else through.
// It goes by content, as docker does, because media types in the wild are wrong.
// Reads fail once ctx ends, however much output the input still holds.
func Decompress(ctx context.Context, r io.Reader) (io.ReadCloser, error) {
	plain, err := decompress(ctx, bufio.NewReaderSize(r, bufferSize))
	if err != nil {
		return nil, err
	}
	return cancellable{plain, ctx.Err}, nil
}

func decompress(ctx context.Context, r *bufio.Reader) (io.ReadCloser, error) {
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
		decoder, err := zstd.NewReader(r, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(maxWindow))
		if err != nil {
			return nil, err
		}
		return decoder.IOReadCloser(), nil
	case starts("BZh") && bytes.HasSuffix(magic, []byte("1AY&SY")):
		return io.NopCloser(bzip2.NewReader(r)), nil
	case starts("\xfd7zXZ\x00"):
		return runXZ(ctx, r), nil
	}
	return io.NopCloser(r), nil
}

// runXZ uses the host's program, as docker does: the format is too rare to link in.
func runXZ(ctx context.Context, r io.Reader) io.ReadCloser {
	out, in := io.Pipe()
	cmd := exec.CommandContext(ctx, "xz", "--decompress", "--stdout")
	cmd.Args = append(cmd.Args, fmt.Sprintf("--memlimit-decompress=%d", maxWindow))
	cmd.Stdin, cmd.Stdout = r, in
	done := make(chan struct{})
	go func() {
		defer close(done)
		if err := cmd.Run(); err != nil {
			in.CloseWithError(fmt.Errorf("run xz: %w", err))
		}
		_ = in.Close()
	}()
	return xzOutput{out, done}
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
	io.ReadCloser
	cancelled func() error
}

func (c cancellable) Read(p []byte) (int, error) {
	if err := c.cancelled(); err != nil {
		return 0, err
	}
	return c.ReadCloser.Read(p)
}
