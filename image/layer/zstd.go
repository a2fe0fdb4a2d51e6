package layer

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/klauspost/compress/zstd"
)

func openZstd(_ context.Context, r io.Reader, window int64) (io.ReadCloser, error) {
	decoder, err := zstd.NewReader(r, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(uint64(window)))
	if err != nil {
		return nil, err
	}
	return decoder.IOReadCloser(), nil
}

// measureZstd finds the largest window. Each frame of a stream chooses its own.
func measureZstd(stream io.Reader) (int64, error) {
	r := bufio.NewReaderSize(stream, bufferSize)
	var largest uint64
	for {
		// The library's maximum leaves out the magic number.
		start, err := r.Peek(4 + zstd.HeaderMaxSize)
		if err != nil && !errors.Is(err, io.EOF) {
			return 0, err
		} else if len(start) == 0 {
			return int64(largest), nil
		}
		var frame zstd.Header
		if err := frame.Decode(start); err != nil {
			return 0, fmt.Errorf("read zstd frame: %w", err)
		}
		window := frame.WindowSize
		if frame.SingleSegment {
			window = frame.FrameContentSize
		}
		if largest = max(largest, window); largest > maxWindow {
			return 0, fmt.Errorf("its zstd window of %d MiB is above the limit of %d MiB; compress it with --long=27 at most", window>>20, maxWindow>>20)
		}
		if err := skipFrame(r, frame); errors.Is(err, io.EOF) {
			return 0, fmt.Errorf("read zstd frame: %w", io.ErrUnexpectedEOF)
		} else if err != nil {
			return 0, err
		}
	}
}

// skipFrame follows section 3.1 of RFC 8878.
func skipFrame(r *bufio.Reader, frame zstd.Header) error {
	const blockHeaderSize, checksumSize, runLengthBlock = 3, 4, 1
	if _, err := r.Discard(frame.HeaderSize + int(frame.SkippableSize)); err != nil || frame.Skippable {
		return err
	}
	for last := false; !last; {
		b, err := r.Peek(blockHeaderSize)
		if err != nil {
			return err
		}
		header := int(b[0]) | int(b[1])<<8 | int(b[2])<<16
		kind, size := header>>1&3, header>>3
		if kind == runLengthBlock {
			size = 1
		}
		if last = header&1 != 0; last && frame.HasCheckSum {
			size += checksumSize
		}
		if _, err := r.Discard(blockHeaderSize + size); err != nil {
			return err
		}
	}
	return nil
}
