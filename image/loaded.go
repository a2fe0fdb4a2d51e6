package image

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"podns/image/layer"
	"podns/image/registry"
)

const everyTenant = ""

// loadedScope is that of the operator's names. No request of a job writes to it.
func loadedScope(tenant string) string { return fileName("loaded", tenant) }

// Loaded is a name that the operator has given an image.
type Loaded struct {
	Ref    string `json:"ref"`
	ID     string `json:"id"`
	Tenant string `json:"namespace,omitempty"` // who may use it; empty for all
}

func (l Loaded) compare(other Loaded) int {
	return cmp.Or(cmp.Compare(l.Ref, other.Ref), cmp.Compare(l.Tenant, other.Tenant))
}

// ErrUnnamed means that an archive has an image that no job could ask for.
var ErrUnnamed = errors.New("an image in the archive has no name")

// Load stores the images of the operator's docker or OCI archive under their names, or
// only the one that goes by name. They are for the given tenants, or else for all, and
// stay until [Store.Unload]. With an error, the result still tells what was stored.
func (s *Store) Load(ctx context.Context, input *os.File, name string, tenants []string) ([]Loaded, error) {
	l := &loading{tenants: orEveryTenant(tenants), assembled: map[string]imageRecord{}}
	if err := l.run(ctx, s, input, name); err != nil {
		return l.done, fmt.Errorf("load images: %w", s.judge(err))
	}
	return l.done, nil
}

func orEveryTenant(tenants []string) []string {
	if len(tenants) == 0 {
		return []string{everyTenant}
	}
	return slices.Compact(slices.Sorted(slices.Values(tenants)))
}

// loading is one call of Load.
type loading struct {
	*lease
	archive   *archive
	tenants   []string
	assembled map[string]imageRecord // by id, since an image may have many names
	done      []Loaded
}

func (l *loading) run(ctx context.Context, s *Store, input *os.File, name string) (err error) {
	if l.lease, err = s.newLease(); err != nil {
		return err
	}
	defer l.end()
	// Only a plain file can be read in place.
	if l.archive, err = indexArchive(input); err != nil {
		spool, err := os.Create(filepath.Join(l.dir, "archive.tar"))
		if err != nil {
			return err
		}
		defer spool.Close()
		if err := l.decompress(ctx, spool, input); err != nil {
			return fmt.Errorf("read archive: %w", err)
		}
		if l.archive, err = indexArchive(spool); err != nil {
			return notAnArchive(err)
		}
	}
	if name != "" {
		return l.add(ctx, name)
	}
	return l.addAll(ctx)
}

// decompress has no bound, unlike a job's: max_size is for one image, and here may be many.
func (l *loading) decompress(ctx context.Context, to io.Writer, from io.Reader) error {
	plain, err := layer.Decompress(ctx, from, l.dir, everyTenant)
	if err != nil {
		return err
	}
	_, err = io.Copy(to, plain)
	return cmp.Or(err, plain.Close())
}

func (l *loading) addAll(ctx context.Context) error {
	images, err := l.archive.names()
	if err != nil {
		return err
	}
	if len(images) == 0 {
		return errors.New("the archive holds no image")
	}
	var unnamed error
	for _, names := range images {
		// An OCI archive may have a bare tag, which is not to be taken for a repository.
		if names = slices.DeleteFunc(names, func(name string) bool { return !strings.ContainsAny(name, ":/") }); len(names) == 0 {
			unnamed = ErrUnnamed
		}
		for _, name := range names {
			if err := l.add(ctx, name); err != nil {
				return err
			}
		}
	}
	return unnamed
}

func (l *loading) add(ctx context.Context, name string) error {
	ref, err := registry.ParseRef(name)
	if err != nil {
		return err
	}
	record, err := l.assemble(ctx, ref)
	if err != nil {
		return fmt.Errorf("%s: %w", ref, err)
	}
	a := &acquisition{store: l.store, ref: ref}
	for _, tenant := range l.tenants {
		if _, err := a.commit(record, loadedScope(tenant), refRecord{Loaded: true, Tenant: tenant}); err != nil {
			return fmt.Errorf("%s: %w", ref, err)
		}
		l.done = append(l.done, Loaded{Ref: ref.String(), ID: record.ID, Tenant: tenant})
	}
	return nil
}

func (l *loading) assemble(ctx context.Context, ref registry.Ref) (imageRecord, error) {
	plan, err := l.archive.plan(ctx, ref)
	if err != nil {
		return imageRecord{}, err
	}
	record, done := l.assembled[digestOf(plan.config).String()]
	if !done {
		if record, err = assemble(ctx, l.lease, plan, Request{}); err == nil {
			l.assembled[record.ID] = record
		}
	}
	return record, err
}

// ErrNotLoaded means that the operator has not given a name to a tenant, or to all.
var ErrNotLoaded = errors.New("no such name is loaded")

// Unload takes back a name that [Store.Load] gave to the same tenants. Its image is then
// collected like any other. With an error, the result still tells what was done.
func (s *Store) Unload(name string, tenants []string) (done []Loaded, errs error) {
	ref, err := registry.ParseRef(name)
	if err != nil {
		return nil, err
	}
	for _, tenant := range orEveryTenant(tenants) {
		err := s.shared(func() error {
			path := s.refPath(ref.String(), loadedScope(tenant))
			record, err := readRecord[refRecord](path)
			if errors.Is(err, errNotStored) {
				return fmt.Errorf("%w for %s", ErrNotLoaded, cmp.Or(tenant, "all"))
			} else if err != nil {
				return err
			}
			if err := os.Remove(path); err != nil {
				return err
			}
			done = append(done, Loaded{Ref: record.Ref, ID: record.Image, Tenant: tenant})
			return nil
		})
		if err != nil {
			errs = errors.Join(errs, fmt.Errorf("unload image %q: %w", ref, err))
		}
	}
	return done, errs
}
