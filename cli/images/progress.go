package images

import (
	"context"
	"fmt"
	"os"
	"strings"

	"github.com/docker/go-units"
	"golang.org/x/term"

	"podns/cli/command"
	"podns/image"
)

// Acquire gets an image, and tells of a pull on standard error: with a bar on a
// terminal, and otherwise in one line.
func Acquire(ctx context.Context, store *image.Store, holder string, request image.Request) (*image.Image, error) {
	terminal, began := command.IsTerminal(os.Stderr), false
	request.Progress = func(p image.Progress) {
		if !began {
			fmt.Fprintln(os.Stderr, "Pulling", request.Ref)
			began = true
		}
		if terminal {
			fmt.Fprintf(os.Stderr, "\r%s\x1b[K", bar(p))
		}
	}
	im, err := store.Acquire(ctx, holder, request)
	if terminal && began {
		fmt.Fprint(os.Stderr, "\r\x1b[K")
	}
	return im, err
}

// bar fits on one line, since a carriage return cannot go back further.
func bar(p image.Progress) string {
	const width = 30
	filled := int(width * min(max(float64(p.Done)/float64(max(p.Total, 1)), 0), 1))
	line := fmt.Sprintf("[%-*s] %s of %s, %d of %d layers", width, strings.Repeat("=", filled),
		units.BytesSize(float64(p.Done)), units.BytesSize(float64(p.Total)), p.LayersDone, p.Layers)
	if columns, _, err := term.GetSize(int(os.Stderr.Fd())); err == nil && columns > 0 {
		return line[:min(len(line), columns-1)]
	}
	return line
}
