package image

import (
	"errors"
	"fmt"
	"io"

	"github.com/docker/go-units"
)

var errTooLarge = errors.New("the image unpacks to more than the plugin's max_size")

func tooLarge(maxSize int64) error {
	return fmt.Errorf("%w of %s", errTooLarge, units.BytesSize(float64(maxSize)))
}

// capped bounds a compressed stream, which may be copied to disk before any of its
// files is counted. The bound leaves room for headers and manifests.
func (s *Store) capped(r io.Reader) io.Reader {
	if s.maxSize == 0 {
		return r
	}
	return &cappedReader{Reader: r, maxSize: s.maxSize}
}

type cappedReader struct {
	io.Reader
	maxSize, read int64
}

func (c *cappedReader) Read(p []byte) (int, error) {
	n, err := c.Reader.Read(p)
	if c.read += int64(n); (c.read-maxDocumentSize)/2 > c.maxSize {
		return 0, tooLarge(c.maxSize)
	}
	return n, err
}
