package logs

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"podns/internal/nofollow"
	"podns/shim/api"
)

// rotator writes <prefix>0, <prefix>1, … as Nomad's logmon does, which is how
// "nomad alloc logs" finds and follows them. Nothing is buffered.
//
// Tasks can write in the directory, so nothing found there is trusted.
type rotator struct {
	dir    *os.File
	prefix string
	limits api.LogLimits

	file  *os.File // nil until the first write, and after a rotation
	index int
	size  int64
}

// lineWindow is how near its limit a file ends at the next line break.
const lineWindow = 32 << 10

func newRotator(dir *os.File, prefix string, limits api.LogLimits) *rotator {
	r := &rotator{dir: dir, prefix: prefix, limits: limits}
	if indexes := r.indexes(); len(indexes) > 0 {
		r.index = slices.Max(indexes)
	}
	_ = r.open() // readers expect a file from the start; a write tries again
	return r
}

func (r *rotator) Write(p []byte) (int, error) {
	written := 0
	for written < len(p) {
		if r.file == nil {
			if err := r.open(); err != nil {
				return written, err
			}
		}
		chunk, last := r.fit(p[written:])
		n, err := r.file.Write(chunk)
		written += n
		r.size += int64(n)
		if err != nil {
			return written, err
		}
		if last {
			r.file.Close()
			r.file = nil
			r.index++
		}
	}
	return written, nil
}

// fit returns the part of p that belongs in the current file, and whether it ends the file.
func (r *rotator) fit(p []byte) (chunk []byte, last bool) {
	room := r.limits.FileSize - r.size
	if int64(len(p)) < room-min(lineWindow, r.limits.FileSize/2) {
		return p, false
	}
	chunk = p[:min(int64(len(p)), room)]
	if end := bytes.LastIndexByte(chunk, '\n'); end >= 0 {
		return chunk[:end+1], true
	}
	return chunk, int64(len(chunk)) == room
}

// open appends to the current file, passing over one that is full or planted.
func (r *rotator) open() error {
	const tries = 16
	var err error
	for range tries {
		if err = r.openCurrent(); err == nil {
			r.purge()
			return nil
		}
		// No other name would do better, and a higher index would purge older files.
		if unix.Fstatat(int(r.dir.Fd()), r.name(r.index), new(unix.Stat_t), unix.AT_SYMLINK_NOFOLLOW) != nil {
			break
		}
		r.index++
	}
	return err
}

func (r *rotator) openCurrent() error {
	name := r.name(r.index)
	file, err := nofollow.OpenAt(r.dir, name, unix.O_WRONLY|unix.O_APPEND|unix.O_CREAT|unix.O_EXCL, 0o644)
	if errors.Is(err, fs.ErrExist) {
		file, err = openAs(r.dir, name, 0, unix.O_WRONLY|unix.O_APPEND)
	}
	if err != nil {
		return err
	}
	info, err := file.Stat()
	if err == nil && (info.Sys().(*syscall.Stat_t).Nlink != 1 || info.Size() >= r.limits.FileSize) {
		err = fmt.Errorf("%s is full or has another name", name)
	}
	if err != nil {
		return errors.Join(err, file.Close())
	}
	r.file, r.size = file, info.Size()
	return nil
}

func (r *rotator) purge() {
	if r.index < r.limits.Files {
		return
	}
	for _, index := range r.indexes() {
		if index <= r.index-r.limits.Files {
			_ = unix.Unlinkat(int(r.dir.Fd()), r.name(index), 0)
		}
	}
}

func (r *rotator) name(index int) string { return r.prefix + strconv.Itoa(index) }

func (r *rotator) indexes() (all []int) {
	dir, err := nofollow.OpenAt(r.dir, ".", unix.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return nil
	}
	defer dir.Close()
	for err == nil {
		var names []string
		names, err = dir.Readdirnames(256)
		for _, name := range names {
			suffix, ours := strings.CutPrefix(name, r.prefix)
			if index, err := strconv.ParseUint(suffix, 10, 31); ours && err == nil {
				all = append(all, int(index))
			}
		}
	}
	return all
}

func (r *rotator) Close() error {
	if r.file == nil {
		return nil
	}
	return r.file.Close()
}

func openAs(dir *os.File, name string, kind fs.FileMode, flags int) (*os.File, error) {
	handle, err := nofollow.OpenAt(dir, name, unix.O_PATH, 0)
	if err != nil {
		return nil, err
	}
	defer handle.Close()
	return nofollow.Reopen(handle, kind, flags)
}
