package layer

import (
	"bytes"
	"fmt"
	"io"
	"os"
)

// maxHoles bounds the time that a layer can take without filling the disk: the tar
// package spells out every hole, and one header can describe exabytes of them.
const maxHoles = 64 << 30

var (
	errTooManyHoles = fmt.Errorf("the layer's files have more than %d GiB of holes and zeros; leave them out of the image", maxHoles>>30)

	zeroBlock [blockSize]byte
)

// writeContent fills a new file, and leaves a hole for each block of zeros. The tar
// package does not tell where a sparse file's holes are, and most builders write them as zeros.
func (u *unpacker) writeContent(file *os.File, content io.Reader, size int64) error {
	var written int64 // where the file ends so far
	for offset := int64(0); offset < size; {
		chunk := u.buffer[:min(size-offset, bufferSize)]
		if _, err := io.ReadFull(content, chunk); err != nil {
			return err
		}
		for len(chunk) > 0 {
			n, hole := leadingRun(chunk)
			if hole {
				u.holes += int64(n)
			} else if _, err := file.WriteAt(chunk[:n], offset); err != nil {
				return err
			} else {
				written = offset + int64(n)
			}
			chunk, offset = chunk[n:], offset+int64(n)
		}
		if u.holes > maxHoles {
			return errTooManyHoles
		}
	}
	if written < size {
		return file.Truncate(size)
	}
	return nil
}

// leadingRun measures the first blocks that are alike: all zeros, or not.
func leadingRun(data []byte) (n int, zeros bool) {
	zeros = bytes.HasPrefix(data, zeroBlock[:])
	for n < len(data) && bytes.HasPrefix(data[n:], zeroBlock[:]) == zeros {
		n += blockSize
	}
	return min(n, len(data)), zeros
}
