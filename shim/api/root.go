package api

import (
	"cmp"
	"io/fs"
	"slices"

	"github.com/opencontainers/runtime-spec/specs-go"
)

// Root describes a root filesystem: exactly one of Host and Image.
type Root struct {
	Host  *HostRoot  `json:"host,omitempty"`
	Image *ImageRoot `json:"image,omitempty"`
	// Files are mounted over the root, by path. They live in memory and end with the task.
	Files         map[string]string `json:"files,omitempty"`
	ReadonlyFiles bool              `json:"readonly_files,omitempty"`
	// Template is a nearly empty mount namespace to start from, in place of the host's.
	Template string `json:"template,omitempty"`
}

// Origin is the mount namespace that the task's starts as a copy of.
func (r Root) Origin() string { return cmp.Or(r.Template, "/proc/self/ns/mnt") }

// RootName is the root's name in the staging directory. libcontainer wants an empty
// directory of that name on the host as well.
const RootName = "root"

// ImageRoot is a writable overlay on an image's layers. Nothing is copied.
type ImageRoot struct {
	Layers  []string `json:"layers"`  // topmost first, in one directory, with none of ",:\" in their names
	Scratch string   `json:"scratch"` // an empty directory for what the task writes
	Volumes []string `json:"volumes,omitempty"`
}

// HostRoot shows some of the host's paths, read-only. Nothing is copied.
type HostRoot struct {
	Paths []string `json:"paths"` // absolute and clean; those that the host lacks are left out
	// TaskDir is needed by mounts with [LiveOption].
	TaskDir *TaskDir `json:"task_dir,omitempty"`
}

// TaskDir is a directory of the host whose entries appear in a [HostRoot]. It cannot be
// the root itself: a sibling that may write there could then move the task's /proc.
type TaskDir struct {
	Path   string `json:"path"`
	Hidden string `json:"hidden"` // a directory in it that is not for the task
}

// TaskDirView is where a root with live files has its [TaskDir]. The view is read-only,
// and has the root's mounts too: a path in it opens no more than the same path in the
// root, and a program that resolves its own link finds its volumes beside it.
const TaskDirView = "/.podns-task"

// IsMountPoint reports whether an entry of a [TaskDir] was made only for [TaskDirView] to
// mount on. Such entries outlast a restart, so a mode that has no other use marks them.
func IsMountPoint(entry fs.DirEntry) bool {
	info, err := entry.Info()
	return err == nil && (info.Mode() == fs.ModeDir|fs.ModeSticky|0o755 || info.Mode() == fs.ModeSticky|0o644)
}

// podns's own options for bind mounts.
const (
	// CreateOption makes a missing source a directory.
	CreateOption = "x-podns.create"
	// ProtectOption followed by the name of a directory in the source makes that
	// read-only. A second mount would not do: links in an image can lead it astray.
	ProtectOption = "x-podns.protect="
	// LiveOption on the mount of a file of [TaskDir], at the same path in the root, has the
	// task see any file that is renamed over it. A mount would stay with the old file, so the
	// root gets a link into [TaskDirView] instead. Shims that lack the option make the mount.
	LiveOption = "x-podns.live"
)

// IsBind reports whether m is a bind mount.
func IsBind(m specs.Mount) bool {
	return m.Type == "bind" || slices.Contains(m.Options, "bind") || slices.Contains(m.Options, "rbind")
}
