package image

import (
	"crypto/sha256"
	"encoding/base32"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"podns/image/layer"
	"podns/internal/state"
)

// formatVersion is that of all records, and of how their files are named. Later
// releases must go on reading it: see testdata/store-v1.
const formatVersion = 1

const recordSuffix = ".json"

var errNewerFormat = errors.New("written by a newer podns")

type header struct {
	Version int `json:"version"`
}

func (h header) version() int { return h.Version }

// refRecord says which image a name stands for. Its file is named for the name and
// a scope, which only those who may use the image can spell.
type refRecord struct {
	header
	Ref      string `json:"ref"`
	Image    string `json:"image"`
	Manifest string `json:"manifest,omitempty"` // the digest that the registry had for Ref
}

// imageRecord describes an image. The time of its file is that of the last use.
type imageRecord struct {
	header
	ID     string   `json:"id"`
	Layers []string `json:"layers"` // names in layersDir, topmost first
	Size   int64    `json:"size"`
	Config Config   `json:"config"`
}

// layerRecord describes a layer. The time of its file is when a pull last wanted it.
type layerRecord struct {
	header
	layer.Info
	DiffID  string `json:"diff_id"`
	TarSize int64  `json:"tar_size"`
	// Public is set once the layer was fetched in a way that is open to every job.
	Public bool `json:"public,omitempty"`
	// Origins are the "registry@digest" blobs that were seen to unpack to this layer.
	Origins []string `json:"origins,omitempty"`
}

func readRecord[T interface{ version() int }](path string) (T, error) {
	record, err := state.ReadJSON[T](path)
	switch version := record.version(); {
	case version > formatVersion:
		err = fmt.Errorf("read %q: %w", path, errNewerFormat)
	case err == nil && version != formatVersion:
		err = fmt.Errorf("read %q: it has no version", path)
	}
	return record, err
}

// fileName stands for a list of strings. Its 120 bits cannot be matched by another
// list, and are few enough for 128 layers to fit in one page of mount options.
func fileName(parts ...string) string {
	sum := sha256.Sum256(fmt.Appendf(nil, "%q", parts))
	return strings.ToLower(base32.StdEncoding.EncodeToString(sum[:15]))
}

func (s *Store) refPath(ref, scope string) string {
	return s.path(refsDir, fileName(ref, scope)+recordSuffix)
}

func (s *Store) imagePath(id string) string { return s.path(imagesDir, fileName(id)+recordSuffix) }

func (s *Store) layerDir(diffID string) string { return s.path(layersDir, fileName(diffID)) }

// readImage returns the record of an image, and whether the image can be used.
func (s *Store) readImage(id string) (imageRecord, bool) {
	record, err := readRecord[imageRecord](s.imagePath(id))
	missing := func(name string) bool { return !exists(s.path(layersDir, name)) }
	return record, err == nil && len(record.Layers) > 0 && !slices.ContainsFunc(record.Layers, missing)
}

// readLayer returns the record of a layer, and whether the layer can be used.
func (s *Store) readLayer(diffID string) (layerRecord, bool) {
	dir := s.layerDir(diffID)
	record, err := readRecord[layerRecord](dir + recordSuffix)
	if err != nil || record.DiffID != diffID || !exists(dir) {
		return layerRecord{}, false
	}
	return record, true
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

// touch notes a use. A failure at worst lets something unused go early.
func touch(path string) { _ = os.Chtimes(path, time.Time{}, time.Now()) }
