// Package state keeps what podns stores: files that are replaced whole, records that
// carry their format, and the locks by which processes share them.
//
// Formats fail closed. A reader ignores JSON fields that it does not know, which is
// harmless for a label and dangerous for anything that confines a task. So a record
// lists the features that it needs, and a reader that lacks one refuses it.
package state

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
)

// Feature names something that a reader must not ignore.
type Feature string

// Header is embedded in every record.
type Header struct {
	// Version is 1, or 2 if Needs is not empty: the first release does not read
	// Needs, but refuses any later version.
	Version int       `json:"version"`
	Needs   []Feature `json:"needs,omitempty"`
}

var (
	// ErrNewer protects what a later release wrote from being taken for damage.
	ErrNewer = errors.New("written by a newer podns")
	// ErrDamaged means that a record was read, and is none.
	ErrDamaged = errors.New("the record is damaged")
)

// Version returns the one for a record or a request with these needs.
func Version(needs []Feature) int {
	if len(needs) > 0 {
		return 2
	}
	return 1
}

// Check reports why a reader with the known features must not use the record.
func (h Header) Check(known ...Feature) error {
	for _, feature := range h.Needs {
		if !slices.Contains(known, feature) {
			return fmt.Errorf("%w, and needs %q, which this one lacks", ErrNewer, feature)
		}
	}
	switch {
	case h.Version > Version(h.Needs):
		return fmt.Errorf("%w, in format %d", ErrNewer, h.Version)
	case h.Version < 1:
		return fmt.Errorf("%w: it has no version", ErrDamaged)
	}
	return nil
}

func (h *Header) header() *Header { return h }

// Record is a pointer to a struct that embeds a [Header].
type Record[T any] interface {
	*T
	header() *Header
}

// Read reads a record, for a reader with the known features.
func Read[T any, R Record[T]](path string, known ...Feature) (T, error) {
	var record, none T
	data, err := os.ReadFile(path)
	if err != nil {
		return none, err
	}
	// A later format need not decode as this one, but its header still does.
	decodeErr := json.Unmarshal(data, &record)
	if err = R(&record).header().Check(known...); decodeErr != nil && !errors.Is(err, ErrNewer) {
		err = fmt.Errorf("%w: %w", ErrDamaged, decodeErr)
	}
	if err != nil {
		return none, fmt.Errorf("read %q: %w", path, err)
	}
	return record, nil
}

// Lost reports whether an error of [Read] proves that the record is missing or damaged.
// After any other, it may be whole.
func Lost(err error) bool { return errors.Is(err, fs.ErrNotExist) || errors.Is(err, ErrDamaged) }

// Write replaces the record at path, with the version that its needs call for.
func Write[T any, R Record[T]](path string, record T) error {
	return writeRecord[T, R](path, record, (*os.File).Sync)
}

// WriteForBoot is [Write] for what means nothing after a reboot. It does not wait for
// the disk, so a power cut may leave the file empty.
func WriteForBoot[T any, R Record[T]](path string, record T) error {
	return writeRecord[T, R](path, record, func(*os.File) error { return nil })
}

func writeRecord[T any, R Record[T]](path string, record T, sync func(*os.File) error) error {
	header := R(&record).header()
	header.Version = Version(header.Needs)
	data, err := json.MarshalIndent(record, "", "  ")
	if err != nil {
		return fmt.Errorf("encode %q: %w", path, err)
	}
	return replace(path, append(data, '\n'), 0o600, sync)
}
