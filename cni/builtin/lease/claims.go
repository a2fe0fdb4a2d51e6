package lease

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"podns/cni/podnet"
)

// Rivals returns the leases other than l that may have x's port.
func (s *Store) Rivals(l *Lease, x podnet.Binding) (rivals []*Lease, err error) {
	ids, err := names(s.dir.claims(x))
	if err != nil {
		return nil, err
	}
	for _, id := range ids {
		if id == l.ID {
			continue
		}
		other, err := s.Get(id)
		if errors.Is(err, fs.ErrNotExist) {
			err = os.Remove(filepath.Join(s.dir.claims(x), id))
		} else if err == nil {
			rivals = append(rivals, other)
		}
		if err != nil {
			return nil, err
		}
	}
	return rivals, nil
}

// Claim lets [Store.Rivals] find l by x's port. It comes before l is saved with x.
func (s *Store) Claim(l *Lease, x podnet.Binding) error {
	if err := os.MkdirAll(s.dir.claims(x), 0o700); err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(s.dir.claims(x), l.ID), nil, 0o600)
}

// Unbind saves l without some of its bindings, and withdraws the claims that it no longer needs.
func (s *Store) Unbind(l *Lease, gone []podnet.Binding) error {
	l.Bindings = podnet.Without(l.Bindings, gone)
	if err := s.Save(l); err != nil {
		return err
	}
	for _, x := range gone {
		if !slices.ContainsFunc(l.Bindings, x.SamePort) {
			// Claims are hints, and the directory stays while it has others.
			_ = os.Remove(filepath.Join(s.dir.claims(x), l.ID))
			_ = os.Remove(s.dir.claims(x))
		}
	}
	return nil
}
