package rootfs

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"

	securejoin "github.com/cyphar/filepath-securejoin"
	"github.com/opencontainers/runtime-spec/specs-go"
)

// furnish does to an image's root what Docker Engine does before it calls runc.
// No task can race with this yet.
func furnish(root string, mounts []specs.Mount, workDir string) error {
	for _, name := range []string{"dev", "proc", "sys"} {
		if err := ensureDir(filepath.Join(root, name)); err != nil {
			return fmt.Errorf("replace the image's /%s: %w", name, err)
		}
	}
	if err := furnishEtc(root, mounts); err != nil {
		return fmt.Errorf("the image's /etc: %w", err)
	}
	// libcontainer makes a missing directory, but not at the end of a link. It also
	// reports whatever is in the way, once the mounts have had their say.
	if dir, err := securejoin.SecureJoin(root, workDir); err == nil && dir != filepath.Join(root, workDir) {
		_ = os.MkdirAll(dir, 0o755)
	}
	return nil
}

func furnishEtc(root string, mounts []specs.Mount) error {
	// Docker replaces even a link to a directory, and so loses what the image has there.
	etc, err := securejoin.SecureJoin(root, "etc")
	if err != nil || !is(etc, fs.ModeDir) {
		etc = filepath.Join(root, "etc")
		if err := ensureDir(etc); err != nil {
			return err
		}
	}
	// Every task has files mounted on these, and a link may lead where nothing can be.
	for _, name := range []string{"hostname", "hosts", "resolv.conf"} {
		if file := filepath.Join(etc, name); !is(file, 0) {
			if err := os.RemoveAll(file); err != nil {
				return err
			}
		}
	}
	if slices.ContainsFunc(mounts, func(m specs.Mount) bool { return path.Join("/", m.Destination) == "/etc/mtab" }) {
		return nil // nothing can be mounted where the link would lead
	}
	mtab := filepath.Join(etc, "mtab")
	if err := os.RemoveAll(mtab); err != nil {
		return err
	}
	return os.Symlink("/proc/mounts", mtab)
}

// ensureDir puts a directory in the place of anything else.
func ensureDir(name string) error {
	if is(name, fs.ModeDir) {
		return nil
	}
	if err := os.Remove(name); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return os.Mkdir(name, 0o755)
}

// is reports whether there is a file of that type, without following a link to one.
func is(name string, kind fs.FileMode) bool {
	info, err := os.Lstat(name)
	return err == nil && info.Mode().Type() == kind
}
