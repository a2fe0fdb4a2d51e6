package image

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"podns/internal/state"
)

// Info describes a stored image.
type Info struct {
	ID       string    `json:"id"`
	Refs     []string  `json:"refs"` // none once its tag has moved on
	Size     int64     `json:"size"` // unpacked, with the layers that it shares
	LastUsed time.Time `json:"last_used"`
	Holders  []string  `json:"holders"`
	Loaded   []Loaded  `json:"loaded,omitempty"` // those of Refs that keep it from being collected
}

// List returns the stored images, the last used first. It leaves out those whose
// records it cannot read.
func (s *Store) List() ([]Info, error) {
	var infos []Info
	err := s.shared(func() error {
		holds, _ := s.holds() // Holders and Collect report the damage
		refs, _ := s.refs()
		images, err := s.images(holds, refs)
		for _, img := range images {
			if img.readErr == nil {
				infos = append(infos, img.Info)
			}
		}
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("list images: %w", err)
	}
	slices.SortFunc(infos, func(a, b Info) int { return b.LastUsed.Compare(a.LastUsed) })
	return infos, nil
}

// storedImage is an image's record together with all that points at it.
type storedImage struct {
	Info
	path    string
	layers  []string
	readErr error // of the record
}

// refs returns the names that it can read. With an error, another may be whole and keep
// its image. That of a newer podns is no error: it would stop collection for good.
func (s *Store) refs() ([]refRecord, error) {
	paths, failure := s.entries(refsDir)
	var refs []refRecord
	for _, path := range paths {
		if ref, err := readRecord[refRecord](path); err == nil {
			refs = append(refs, ref)
		} else if unreadable(err) && !errors.Is(err, state.ErrNewer) {
			failure = errors.Join(failure, err)
		}
	}
	return refs, failure
}

func (s *Store) images(holds []hold, refs []refRecord) ([]storedImage, error) {
	holders := map[string][]string{}
	for _, h := range holds {
		path := s.imagePath(h.image)
		holders[path] = append(holders[path], h.holder)
	}
	named, loaded := map[string][]string{}, map[string][]Loaded{}
	for _, ref := range refs {
		named[ref.Image] = append(named[ref.Image], ref.Ref)
		if ref.Loaded {
			loaded[ref.Image] = append(loaded[ref.Image], Loaded{Ref: ref.Ref, ID: ref.Image, Tenant: ref.Tenant})
		}
	}
	paths, err := s.entries(imagesDir)
	if err != nil {
		return nil, err
	}
	for path := range holders {
		if !slices.Contains(paths, path) {
			paths = append(paths, path) // held but missing, which is damage too
		}
	}
	var images []storedImage
	for _, path := range paths {
		record, readErr := state.Read[imageRecord](path)
		names := slices.Compact(slices.Sorted(slices.Values(named[record.ID])))
		info := Info{ID: record.ID, Refs: names, Size: record.Size, LastUsed: modified(path), Holders: holders[path]}
		info.Loaded = slices.SortedFunc(slices.Values(loaded[record.ID]), Loaded.compare)
		images = append(images, storedImage{Info: info, path: path, layers: record.Layers, readErr: readErr})
	}
	return images, nil
}

// modified returns the zero time for a missing file.
func modified(path string) time.Time {
	info, err := os.Lstat(path)
	if err != nil {
		return time.Time{}
	}
	return info.ModTime()
}
