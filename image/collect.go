package image

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"podns/internal/failpoint"
	"podns/internal/rmtree"
	"podns/internal/state"
)

// Collected is the outcome of a collection.
type Collected struct {
	Images []Info    `json:"images"`        // that were removed
	Freed  int64     `json:"freed"`         // bytes of the layers that were removed
	Next   time.Time `json:"next,omitzero"` // when more falls due; zero if nothing is idle
}

type collection struct {
	Collected
	store   *Store
	minIdle time.Duration
	wanted  map[string]bool // names of layers
}

// Collect removes the images that nobody has held for minIdle, the layers that no
// image has needed for as long, and what killed pulls left. It spares the images of
// [Store.Load], and needs no free space. With an error, the result still tells what was done.
func (s *Store) Collect(minIdle time.Duration) (Collected, error) {
	c := collection{store: s, minIdle: minIdle, wanted: map[string]bool{}}
	var garbage []string
	err := s.locked(state.Exclusive, func() error {
		err := errors.Join(c.removeUnfinishedRecords(), c.removeUnused())
		var listErr error
		_, garbage, listErr = s.scratchDirs()
		return errors.Join(err, listErr)
	})
	// This is the slow part, and no start has to wait for it.
	for _, dir := range garbage {
		err = errors.Join(err, rmtree.Remove(dir))
		failpoint.Hit("image.garbage-removed")
	}
	if err != nil {
		err = fmt.Errorf("collect images: %w", err)
	}
	return c.Collected, err
}

// removeUnused stops at whatever leaves it unsure of what is in use.
func (c *collection) removeUnused() error {
	holds, err := c.store.holds()
	if err != nil {
		return err
	}
	refs, err := c.store.refs()
	if err != nil {
		return err
	}
	images, err := c.store.images(holds, refs)
	if err != nil {
		return err
	}
	for _, img := range images {
		err = errors.Join(err, c.considerImage(img))
	}
	if err = errors.Join(err, c.removeDanglingRefs(), c.keepLeasedLayers()); err != nil {
		return err
	}
	return c.removeLayers()
}

func (c *collection) considerImage(img storedImage) error {
	held := len(img.Holders) > 0
	if img.readErr != nil && (held || !state.Lost(img.readErr)) {
		return fmt.Errorf("keep all layers, since those of one image are unknown: %w", withRemedy(img.readErr))
	}
	if held || len(img.Loaded) > 0 || img.readErr == nil && !c.due(img.LastUsed) {
		for _, name := range img.layers {
			c.wanted[name] = true
		}
		return nil
	}
	if err := os.Remove(img.path); err != nil {
		return err
	}
	failpoint.Hit("image.unrecorded")
	if img.readErr == nil {
		c.Images = append(c.Images, img.Info)
	}
	return nil
}

// due reports whether something last used then can go, and notes when if not.
func (c *collection) due(used time.Time) bool {
	at := used.Add(c.minIdle)
	if c.minIdle <= 0 || !at.After(time.Now()) {
		return true
	}
	if c.Next.IsZero() || at.Before(c.Next) {
		c.Next = at
	}
	return false
}

func (c *collection) removeDanglingRefs() error {
	paths, err := c.store.entries(refsDir)
	for _, path := range paths {
		ref, readErr := readRecord[refRecord](path)
		if unreadable(readErr) || readErr == nil && exists(c.store.imagePath(ref.Image)) {
			continue
		}
		err = errors.Join(err, os.Remove(path))
		failpoint.Hit("image.unnamed")
	}
	return err
}

func (c *collection) keepLeasedLayers() error {
	leases, _, err := c.store.scratchDirs()
	for _, dir := range leases {
		pins, readErr := os.ReadDir(dir)
		if !errors.Is(readErr, fs.ErrNotExist) {
			err = errors.Join(err, readErr)
		}
		for _, pin := range pins {
			c.wanted[pin.Name()] = true
		}
	}
	return err
}

// removeLayers gives the layers of a failed pull as long as an image, for the retry.
func (c *collection) removeLayers() error {
	paths, err := c.store.entries(layersDir)
	for _, path := range paths {
		dir := strings.TrimSuffix(path, recordSuffix)
		if !c.wanted[filepath.Base(dir)] && exists(path) && c.due(modified(dir+recordSuffix)) {
			err = errors.Join(err, c.removeLayer(dir))
		}
	}
	return err
}

// removeLayer only renames the directory, so that no crash leaves half of it in place.
// It spares a layer whose record may be whole but cannot be read.
func (c *collection) removeLayer(dir string) error {
	record, err := readRecord[layerRecord](dir + recordSuffix)
	if unreadable(err) {
		return nil
	}
	if err := os.RemoveAll(dir + recordSuffix); err != nil {
		return err
	}
	failpoint.Hit("image.layer-unrecorded")
	err = os.Rename(dir, c.store.path(tmpDir, "garbage-"+rand.Text()))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	failpoint.Hit("image.layer-discarded")
	c.Freed += record.Size
	return nil
}

// removeUnfinishedRecords relies on the lock: nobody is writing one now.
func (c *collection) removeUnfinishedRecords() error {
	var err error
	for _, kind := range []string{holdsDir, refsDir, imagesDir, layersDir} {
		entries, readErr := os.ReadDir(c.store.path(kind, ""))
		err = errors.Join(err, readErr)
		for _, entry := range entries {
			if strings.HasPrefix(entry.Name(), ".") {
				err = errors.Join(err, os.Remove(c.store.path(kind, entry.Name())))
			}
		}
	}
	return err
}

// scratchDirs sorts the content of tmpDir. The caller has the exclusive lock, so no
// lease is between being made and being locked.
func (s *Store) scratchDirs() (leases, garbage []string, err error) {
	dirs, err := s.entries(tmpDir)
	for _, dir := range dirs {
		switch live, lockErr := leased(dir); {
		case errors.Is(lockErr, fs.ErrNotExist):
		case lockErr != nil:
			err = errors.Join(err, lockErr)
		case live:
			leases = append(leases, dir)
		default:
			garbage = append(garbage, dir)
		}
	}
	return leases, garbage, err
}
