package image

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"podns/image/layer"
	"podns/internal/failpoint"
)

// load files the image under the digest of its archive. So only a job that has the
// same archive finds it there, and only the first of those pays for unpacking.
func (a *acquisition) load(ctx context.Context) (*Image, error) {
	info, err := a.Archive.Stat()
	if err != nil {
		return nil, err
	}
	if !info.Mode().IsRegular() {
		return nil, errors.New("the archive is not a regular file")
	}
	input := func() io.Reader { return io.NewSectionReader(a.Archive, 0, info.Size()) }
	scope, err := archiveScope(ctx, input(), func(io.Reader) error { return nil })
	if err != nil {
		return nil, err
	}
	var img *Image
	// Taking turns keeps a burst of allocations from filling the disk with copies.
	// As with layers, each tenant has its own turns.
	err = a.store.exclusively(ctx, fileName(a.Tenant, scope), func() (err error) {
		if img, err = a.reuse(scope); errors.Is(err, errNotStored) {
			img, err = a.unpackArchive(ctx, input())
		}
		return err
	})
	return img, err
}

func (a *acquisition) unpackArchive(ctx context.Context, input io.Reader) (*Image, error) {
	lease, err := a.store.newLease()
	if err != nil {
		return nil, err
	}
	defer lease.end()
	spool, err := os.Create(filepath.Join(lease.dir, "archive.tar"))
	if err != nil {
		return nil, err
	}
	defer func() { _ = spool.Close() }()
	// A task can rewrite the file at any time. What counts is the private copy, and
	// the digest of the very bytes that went into it.
	scope, err := archiveScope(ctx, input, func(r io.Reader) error { return a.spool(ctx, spool, r, lease.dir) })
	if err != nil {
		return nil, fmt.Errorf("read archive: %w", err)
	}
	failpoint.Hit("image.archive-copied")

	archive, err := indexArchive(spool)
	if err != nil {
		return nil, notAnArchive(err)
	}
	plan, err := archive.plan(ctx, a.ref)
	if err != nil {
		return nil, err
	}
	record, err := assemble(ctx, lease, plan, a.Request)
	if err != nil {
		return nil, err
	}
	return a.commit(record, scope, refRecord{})
}

// archiveScope lets consume read an archive, and returns the scope for its content.
func archiveScope(ctx context.Context, r io.Reader, consume func(io.Reader) error) (string, error) {
	sum := sha256.New()
	if err := consume(io.TeeReader(r, sum)); err != nil {
		return "", err
	}
	for ctx.Err() == nil {
		if _, err := io.CopyN(sum, r, 8<<20); errors.Is(err, io.EOF) {
			return fileName("archive", hex.EncodeToString(sum.Sum(nil))), nil
		} else if err != nil {
			return "", err
		}
	}
	return "", ctx.Err()
}

// spool decompresses an archive, whose members are needed out of order.
func (a *acquisition) spool(ctx context.Context, to io.Writer, from io.Reader, scratch string) (err error) {
	plain, err := layer.Decompress(ctx, a.store.capped(from), scratch, a.Tenant)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, plain.Close()) }()
	if a.store.maxSize == 0 {
		_, err = io.Copy(to, plain)
		return err
	}
	// Beside the files, an archive has headers and manifests.
	limit := a.store.maxSize + a.store.maxSize/4 + maxDocumentSize
	n, err := io.Copy(to, io.LimitReader(plain, limit+1))
	if n > limit {
		return errTooLarge
	}
	return err
}
