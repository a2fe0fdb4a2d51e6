package image

import (
	"archive/tar"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"path"
	"slices"
	"strings"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"podns/image/registry"
)

const (
	maxMembers    = 10000
	maxMemberName = 1024
	maxLinkDepth  = 8

	dockerManifest = "manifest.json"
	ociIndex       = "index.json"
)

// archive is an uncompressed docker or OCI archive. Its members are read in place,
// and their names never reach the filesystem.
type archive struct {
	file    io.ReaderAt
	members map[string]member
}

type member struct {
	offset, size int64
	link         string // docker links a repeated layer to its first copy
}

func indexArchive(file io.ReaderAt) (*archive, error) {
	a := &archive{file: file, members: map[string]member{}}
	position := io.NewSectionReader(file, 0, math.MaxInt64)
	entries := tar.NewReader(position)
	for range maxMembers {
		hdr, err := entries.Next()
		if errors.Is(err, io.EOF) {
			return a, nil
		} else if err != nil {
			return nil, err
		}
		if len(hdr.Name)+len(hdr.Linkname) > maxMemberName {
			continue
		}
		name := path.Join("/", hdr.Name)
		switch hdr.Typeflag {
		case tar.TypeReg:
			offset, err := position.Seek(0, io.SeekCurrent)
			if err != nil {
				return nil, err
			}
			a.members[name] = member{offset: offset, size: hdr.Size}
		case tar.TypeSymlink:
			a.members[name] = member{link: path.Join(path.Dir(name), hdr.Linkname)}
		case tar.TypeLink:
			a.members[name] = member{link: path.Join("/", hdr.Linkname)}
		}
	}
	return nil, fmt.Errorf("it has more than %d members", maxMembers)
}

func notAnArchive(err error) error {
	return fmt.Errorf(`read archive, which should be as "docker save" writes it: %w`, err)
}

func (a *archive) find(name string) (member, bool) {
	m, ok := a.members[path.Join("/", name)]
	for range maxLinkDepth {
		if m.link != "" {
			m, ok = a.members[m.link]
		}
	}
	return m, ok && m.link == ""
}

func (a *archive) open(name string) (io.ReadCloser, error) {
	m, ok := a.find(name)
	if !ok {
		return nil, fmt.Errorf("the archive lacks %.200q", name)
	}
	return io.NopCloser(io.NewSectionReader(a.file, m.offset, m.size)), nil
}

func (a *archive) Manifest(_ context.Context, digest string) (io.ReadCloser, error) {
	return a.open("blobs/" + strings.Replace(digest, ":", "/", 1))
}

func (a *archive) Blob(ctx context.Context, digest v1.Hash) (io.ReadCloser, error) {
	return a.Manifest(ctx, digest.String())
}

// plan finds ref in the archive. Docker now writes both formats in one: its own list
// has only the platform that was saved, but only the OCI index knows digests.
func (a *archive) plan(ctx context.Context, ref registry.Ref) (*plan, error) {
	_, docker := a.find(dockerManifest)
	_, oci := a.find(ociIndex)
	switch {
	case oci && (!docker || ref.Tag == ""):
		return a.planOCI(ctx, ref)
	case docker:
		return a.planDocker(ref)
	}
	return nil, errNoList
}

var errNoList = errors.New("the archive has neither " + dockerManifest + " nor " + ociIndex + `; make it with "docker save"`)

// names lists those of each image, as the archive spells them.
func (a *archive) names() (names [][]string, err error) {
	if _, ok := a.find(dockerManifest); ok {
		_, names, err = a.dockerImages()
	} else if _, ok := a.find(ociIndex); ok {
		_, names, err = a.ociImages()
	} else {
		err = errNoList
	}
	return names, err
}

// dockerImage is an entry of docker's list. Config and Layers name members.
type dockerImage struct {
	Config           string
	RepoTags, Layers []string
}

func (a *archive) dockerImages() (images []dockerImage, names [][]string, err error) {
	images, err = readList[[]dockerImage](a, dockerManifest)
	for _, image := range images {
		names = append(names, image.RepoTags)
	}
	return images, names, err
}

func (a *archive) ociImages() (images []v1.Descriptor, names [][]string, err error) {
	index, err := readList[manifest](a, ociIndex)
	for _, entry := range index.Manifests {
		names = append(names, ociNames(entry))
	}
	return index.Manifests, names, err
}

func readList[T []dockerImage | manifest](a *archive, name string) (list T, err error) {
	document, err := readAll(a.open(name))
	if err != nil {
		return list, err
	}
	if err := json.Unmarshal(document, &list); err != nil {
		return list, fmt.Errorf("read %s: %w", name, err)
	}
	return list, nil
}

func (a *archive) planDocker(ref registry.Ref) (*plan, error) {
	images, names, err := a.dockerImages()
	if err != nil {
		return nil, err
	}
	i, err := chooseByName(names, ref)
	if err != nil {
		return nil, err
	}
	config, err := readAll(a.open(images[i].Config))
	if err != nil {
		return nil, err
	}
	p := &plan{config: config}
	for _, name := range images[i].Layers {
		m, _ := a.find(name)
		open := func(context.Context) (io.ReadCloser, error) { return a.open(name) }
		p.layers = append(p.layers, blob{size: m.size, open: open})
	}
	return p, nil
}

func (a *archive) planOCI(ctx context.Context, ref registry.Ref) (*plan, error) {
	digest := ref.Digest
	if ref.Tag != "" {
		images, names, err := a.ociImages()
		if err != nil {
			return nil, err
		}
		i, err := chooseByName(names, ref)
		if err != nil {
			return nil, err
		}
		digest = images[i].Digest
	}
	document, err := readManifest(ctx, a, digest.String(), digest)
	if err != nil {
		return nil, err
	}
	return resolve(ctx, a, document)
}

// ociNames prefers containerd's annotation, since the standard one may be a bare tag.
func ociNames(entry v1.Descriptor) []string {
	for _, key := range []string{"io.containerd.image.name", "org.opencontainers.image.ref.name"} {
		if name := entry.Annotations[key]; name != "" {
			return []string{name}
		}
	}
	return nil
}

// chooseByName returns the index of the image that goes by ref. A lone image without
// a name goes by any tag, but a digest is a promise that only a manifest can keep.
func chooseByName(names [][]string, ref registry.Ref) (int, error) {
	if ref.Tag == "" {
		return 0, errors.New("a docker archive has no digests; name the image by its tag")
	}
	if len(names) == 1 && len(names[0]) == 0 {
		return 0, nil
	}
	for i := range names {
		for _, name := range names[i] {
			if parsed, err := registry.ParseRef(name); name == ref.Tag || err == nil && parsed == ref {
				return i, nil
			}
		}
	}
	return 0, fmt.Errorf("the archive has only %.300q; name one of those", strings.Join(slices.Concat(names...), ", "))
}
