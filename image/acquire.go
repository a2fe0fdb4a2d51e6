package image

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"syscall"

	"podns/image/registry"
	"podns/internal/failpoint"
	"podns/internal/final"
	"podns/internal/state"
)

// publicScope is that of names which any job could have pulled for itself.
const publicScope = ""

// acquisition is one call of Acquire.
type acquisition struct {
	Request
	store  *Store
	holder string
	ref    registry.Ref
}

// Acquire returns an image, pulled or loaded if need be, and keeps it for holder
// until Release. The hold outlives the process, and replaces the holder's last one.
// With no holder, the image is merely stored. An error is [final] unless the same
// request may well succeed later.
func (s *Store) Acquire(ctx context.Context, holder string, req Request) (*Image, error) {
	ref, err := registry.ParseRef(req.Ref)
	if err != nil {
		return nil, final.Mark(err)
	}
	if req.Auth != nil && req.Auth.Username == "" && req.Auth.Password == "" {
		req.Auth = nil
	}
	a := &acquisition{Request: req, store: s, holder: holder, ref: ref}
	verb, fetch := "pull", a.pull
	if req.Archive != nil {
		verb, fetch = "load", a.load
	}
	img, err := a.cached()
	if errors.Is(err, errNotStored) {
		img, err = fetch(ctx)
	}
	if err != nil {
		return nil, fmt.Errorf("%s image %q: %w", verb, ref, s.judge(err))
	}
	return img, nil
}

// judge makes final every failure but those known to pass.
func (s *Store) judge(err error) error {
	_, judged := errors.AsType[*registry.Error](err)
	switch {
	case diskFull(err):
		return fmt.Errorf(`%w; make room in %s, for example with "podns prune"`, err, s.dir)
	case judged, errors.Is(err, context.DeadlineExceeded):
		return err
	}
	return final.Mark(err)
}

func diskFull(err error) bool {
	return errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT)
}

// cached returns a stored copy, if the request allows one without asking anybody.
func (a *acquisition) cached() (*Image, error) {
	for _, scope := range a.storedScopes() {
		if img, err := a.reuse(scope); !errors.Is(err, errNotStored) {
			return img, err
		}
	}
	return nil, errNotStored
}

// storedScopes lists where a stored copy may come from, in order. "latest" is looked up
// at each start, unless the operator has said what it is and the task brings no archive.
func (a *acquisition) storedScopes() []string {
	loaded, latest := []string{loadedScope(a.Tenant), loadedScope(everyTenant)}, a.ref.Tag == "latest"
	switch {
	case a.ForcePull || latest && a.Archive != nil:
		return nil
	case latest:
		return loaded
	}
	return slices.Compact(append(loaded, a.pullScope(), publicScope))
}

// pullScope sets what a job's own login pulled apart from all else.
func (a *acquisition) pullScope() string {
	if a.Auth == nil {
		return publicScope
	}
	return fileName("auth", a.Auth.Username, a.Auth.Password)
}

// reuse holds the image that the name stands for in a scope. A damaged record
// counts as none: fetching the image again replaces it.
func (a *acquisition) reuse(scope string) (img *Image, err error) {
	s := a.store
	err = s.shared(func() error {
		ref, err := readRecord[refRecord](s.refPath(a.ref.String(), scope))
		if err != nil {
			return err
		}
		record, err := s.readImage(ref.Image)
		if err != nil {
			return err
		}
		img = a.image(record)
		return s.hold(a.holder, record.ID)
	})
	return img, err
}

// commit records an image whose layers are stored and still leased, and holds it.
// It completes ref with the name and the image.
func (a *acquisition) commit(record imageRecord, scope string, ref refRecord) (*Image, error) {
	s := a.store
	ref.Ref, ref.Image = a.ref.String(), record.ID
	refPath := s.refPath(ref.Ref, scope)
	err := s.shared(func() error {
		if _, err := readRecord[refRecord](refPath); unreadable(err) {
			return err
		}
		// A record that is there names the directories that its holders have mounted,
		// and another release may have stacked them differently.
		stored, err := s.readImage(record.ID)
		if err == nil {
			record = stored
		} else if errors.Is(err, errNotStored) {
			err = state.Write(s.imagePath(record.ID), record)
		}
		if err != nil {
			return err
		}
		failpoint.Hit("image.recorded")
		if err := state.Write(refPath, ref); err != nil {
			return err
		}
		failpoint.Hit("image.named")
		return s.hold(a.holder, record.ID)
	})
	return a.image(record), err
}

func (a *acquisition) image(record imageRecord) *Image {
	img := &Image{ID: record.ID, Ref: a.ref.String(), Config: record.Config}
	for _, name := range record.Layers {
		img.Layers = append(img.Layers, a.store.path(layersDir, name))
	}
	return img
}
