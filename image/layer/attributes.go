package layer

import (
	"archive/tar"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	paxXattr      = "SCHILY.xattr."
	overlayXattrs = "trusted.overlay."
	opaqueXattr   = overlayXattrs + "opaque"
	maxXattrSize  = 64 << 10 // of a value, and of a list of names
)

// makePlainDir makes root's directory of mode 0755, whatever the umask and the parent.
func makePlainDir(dir string) error {
	if err := os.Mkdir(dir, 0o700); err != nil {
		return err
	}
	return setAttributes(dir, &tar.Header{Mode: 0o755, ModTime: time.Now()})
}

// setAttributes never follows path. The owner goes first, because changing it
// clears setuid bits and file capabilities.
func setAttributes(path string, hdr *tar.Header) error {
	for _, id := range []int{hdr.Uid, hdr.Gid} {
		if id < 0 || int64(id) >= math.MaxUint32 {
			return fmt.Errorf("owner %d:%d is out of range", hdr.Uid, hdr.Gid)
		}
	}
	if err := os.Lchown(path, hdr.Uid, hdr.Gid); err != nil {
		return err
	}
	if hdr.Typeflag != tar.TypeSymlink {
		if err := unix.Chmod(path, uint32(hdr.Mode&0o7777)); err != nil {
			return os.NewSyscallError("chmod", err)
		}
	}
	for key, value := range hdr.PAXRecords {
		name, ok := strings.CutPrefix(key, paxXattr)
		if !ok || reservedXattr(name) {
			continue
		}
		// Like docker, drop what the filesystem or this type of file cannot hold.
		err := unix.Lsetxattr(path, name, []byte(value), 0)
		if err != nil && !errors.Is(err, unix.ENOTSUP) && !errors.Is(err, unix.EPERM) {
			return fmt.Errorf("set attribute %q: %w", name, err)
		}
	}
	return setTime(path, hdr.ModTime)
}

// reservedXattr reports whether an attribute is the host's to set. With those of
// overlayfs, a layer could make one path show the content of another.
func reservedXattr(name string) bool {
	return strings.HasPrefix(name, overlayXattrs) || name == "security.selinux"
}

func setTime(path string, t time.Time) error {
	spec, err := unix.TimeToTimespec(t)
	if err != nil || t.Unix() < 0 {
		spec = unix.Timespec{}
	}
	times := []unix.Timespec{spec, spec}
	return os.NewSyscallError("utimensat", unix.UtimesNanoAt(unix.AT_FDCWD, path, times, unix.AT_SYMLINK_NOFOLLOW))
}

// keepingTimes changes a directory's content but not its time. Setting all times at
// the end instead would take a list that grows with the layer, of paths that later
// entries can turn into links.
func keepingTimes(dir string, change func() error) error {
	before, err := os.Lstat(dir)
	if err != nil {
		return err
	}
	if err := change(); err != nil {
		return err
	}
	return setTime(dir, before.ModTime())
}

func isWhiteout(info fs.FileInfo) bool {
	stat, ok := info.Sys().(*syscall.Stat_t)
	return ok && info.Mode()&fs.ModeCharDevice != 0 && stat.Rdev == 0
}

func isOpaque(dir string) bool {
	_, err := unix.Lgetxattr(dir, opaqueXattr, nil)
	return err == nil
}

// dirHeader describes an unpacked directory as an entry of the given name.
func dirHeader(dir, name string) (*tar.Header, error) {
	var stat unix.Stat_t
	if err := unix.Lstat(dir, &stat); err != nil {
		return nil, fmt.Errorf("stat %q: %w", dir, err)
	}
	hdr := &tar.Header{
		Typeflag: tar.TypeDir, Name: name, Format: tar.FormatPAX, PAXRecords: map[string]string{},
		Mode: int64(stat.Mode & 0o7777), Uid: int(stat.Uid), Gid: int(stat.Gid), ModTime: time.Unix(stat.Mtim.Unix()),
	}
	buffer := make([]byte, maxXattrSize)
	n, err := unix.Llistxattr(dir, buffer)
	if err != nil {
		return nil, fmt.Errorf("list attributes of %q: %w", dir, err)
	}
	for xattr := range strings.SplitSeq(string(buffer[:n]), "\x00") {
		if xattr == "" || reservedXattr(xattr) {
			continue
		}
		if n, err = unix.Lgetxattr(dir, xattr, buffer); err != nil {
			return nil, fmt.Errorf("read attribute %q of %q: %w", xattr, dir, err)
		}
		hdr.PAXRecords[paxXattr+xattr] = string(buffer[:n])
	}
	return hdr, nil
}
