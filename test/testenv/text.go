package testenv

import (
	"testing"

	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"
)

// AsOnWindows returns text in each encoding that begins with a byte order mark.
func AsOnWindows(tb testing.TB, text string) (encoded []string) {
	tb.Helper()
	for _, e := range []encoding.Encoding{
		unicode.UTF8BOM, unicode.UTF16(unicode.LittleEndian, unicode.UseBOM), unicode.UTF16(unicode.BigEndian, unicode.UseBOM),
	} {
		saved, err := e.NewEncoder().String(text)
		Must(tb, err)
		encoded = append(encoded, saved)
	}
	return encoded
}
