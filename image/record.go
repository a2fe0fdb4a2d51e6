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

// Later releases must go on reading these records, under these names: see testdata/store-v1.
// A start from a stored image reads no layer's record, so what a layer needs to be
// mounted safely, the records of its images must need too.

const recordSuffix = ".json"

var errNotStored = errors.New("not in the store")

// refRecord says which image a name stands for. Its file is named for the name and
// a scope, which only those who may use the image can spell.
type refRecord struct {
	state.Header
	Ref      string `json:"ref"`
	Image    string `json:"image"`
	Manifest string `json:"manifest,omitempty"` // the digest that the registry had for Ref

	// Loaded marks a name that the operator gave, to Tenant or else to all. It keeps its image.
	Loaded bool   `json:"loaded,omitempty"`
	Tenant string `json:"tenant,omitempty"`
}

// imageRecord describes an image. The time of its file is that of the last use.
type imageRecord struct {
	state.Header
	ID     string   `json:"id"`
	Layers []string `json:"layers"` // names in layersDir, topmost first
	Size   int64    `json:"size"`
	Config Config   `json:"config"`
}

// layerRecord describes a layer. The time of its file is when a pull last wanted it.
type layerRecord struct {
	state.Header
	layer.Info
	DiffID  string `json:"diff_id"`
	TarSize int64  `json:"tar_size"`
	// Public is set once the layer was fetched in a way that is open to every job.
	Public bool `json:"public,omitempty"`
	// Origins are the "registry@digest" blobs that were seen to unpack to this layer.
	Origins []string `json:"origins,omitempty"`
}

// readRecord returns errNotStored for a record that is missing or damaged, which a fetch
// may replace. After any other error the record may be whole, and has to stay.
func readRecord[T any, R state.Record[T]](path string) (T, error) {
	record, err := state.Read[T, R](path)
	if state.Lost(err) {
		return record, errNotStored
	}
	return record, withRemedy(err)
}

func withRemedy(err error) error {
	if errors.Is(err, state.ErrNewer) {
		return fmt.Errorf("%w: upgrade podns, or remove the file", err)
	}
	return err
}

// unreadable reports whether an error of readRecord is about a record that has to stay.
func unreadable(err error) bool { return err != nil && !errors.Is(err, errNotStored) }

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

// readImage is readRecord for an image, which is not stored unless all its layers are.
func (s *Store) readImage(id string) (imageRecord, error) {
	record, err := readRecord[imageRecord](s.imagePath(id))
	missing := func(name string) bool { return !exists(s.path(layersDir, name)) }
	if err == nil && (len(record.Layers) == 0 || slices.ContainsFunc(record.Layers, missing)) {
		return imageRecord{}, errNotStored
	}
	return record, err
}

// readLayer is readRecord for a layer, which is not stored unless its directory is.
func (s *Store) readLayer(diffID string) (layerRecord, error) {
	dir := s.layerDir(diffID)
	record, err := readRecord[layerRecord](dir + recordSuffix)
	if err == nil && (record.DiffID != diffID || !exists(dir)) {
		return layerRecord{}, errNotStored
	}
	return record, err
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

// touch notes a use. A failure at worst lets something unused go early.
func touch(path string) { _ = os.Chtimes(path, time.Time{}, time.Now()) }
