package layer

import (
	"archive/tar"
	"fmt"
	"io"
)

// maxOverhead bounds the time that a layer can take with bytes that go into no file,
// and so never fill the disk. A million files with extended headers need under half of it.
const maxOverhead = 4 << 30

var errTooMuchOverhead = fmt.Errorf("the layer has more than %d GiB of tar headers and skipped data; split it, or build it again", maxOverhead>>30)

// entryReader is a tar reader that counts all it passes on the way to an entry.
type entryReader struct {
	*tar.Reader
	stream overheadReader
}

func newEntryReader(r io.Reader, limit int64) *entryReader {
	e := &entryReader{stream: overheadReader{Reader: r, left: limit}}
	e.Reader = tar.NewReader(&e.stream)
	return e
}

// Next is counted in the stream, since one call may read any number of extended headers.
func (e *entryReader) Next() (*tar.Header, error) {
	e.stream.counting = true
	defer func() { e.stream.counting = false }()
	return e.Reader.Next()
}

type overheadReader struct {
	io.Reader
	counting bool
	left     int64
}

func (o *overheadReader) Read(p []byte) (int, error) {
	n, err := o.Reader.Read(p)
	if o.counting {
		if o.left -= int64(n); o.left < 0 {
			return 0, errTooMuchOverhead
		}
	}
	return n, err
}
