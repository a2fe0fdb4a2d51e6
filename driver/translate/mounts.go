package translate

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"

	"podns/driver/config"
	"podns/driver/policy"
	"podns/internal/paths"
	"podns/shim/api"
)

// mounts lists them from the general to the particular, since the last one at a path wins.
func (t *translation) mounts() {
	t.bind(filepath.Join(t.Pod.AllocDir, "alloc"), "/alloc")
	t.bind(filepath.Join(t.taskDir(), "local"), "/local")
	t.bind(filepath.Join(t.taskDir(), "secrets"), "/secrets")
	if !t.hasImage() {
		t.bindTaskDir()
	}
	t.nomadMounts()
	for _, volume := range t.keys.Volumes {
		t.check(fmt.Sprintf("volumes %q", volume), t.volume(volume))
	}
	for _, m := range slices.Concat(t.keys.Mount, t.keys.Mounts) {
		t.check(fmt.Sprintf("mount at %q", m.Target), t.mount(m))
	}
}

// bind keeps alloc/logs read-only by whatever name it is mounted. Nomad's logmon is
// root, and opens what it finds there.
func (t *translation) bind(source, target string, options ...string) {
	if logs := filepath.Join(t.Pod.AllocDir, "alloc", "logs"); paths.Covers([]string{logs}, source) {
		options = append(options, "ro")
	} else if source == filepath.Dir(logs) {
		options = append(options, api.ProtectOption+filepath.Base(logs))
	}
	options = slices.DeleteFunc(append(options, "rbind"), func(option string) bool { return option == "" })
	t.Task.OCI.Mounts = append(t.Task.OCI.Mounts, specs.Mount{Type: "bind", Source: source, Destination: target, Options: options})
}

// needPropagation notes that mounts which reach the host need a grant.
func (t *translation) needPropagation(key string, options ...string) {
	if slices.Contains(options, "shared") || slices.Contains(options, "rshared") {
		t.need("shared propagation in "+key, policy.Grant{Privileged: true})
	}
}

func accessOption(readOnly bool) string {
	if readOnly {
		return "ro"
	}
	return ""
}

// bindTaskDir shows the rest of the task's directory at the root, as the exec driver
// does: /tmp, and artifacts and templates whose destination is outside local/.
func (t *translation) bindTaskDir() {
	t.Task.Root.Host.TaskDir = &api.TaskDir{Path: t.taskDir(), Hidden: "private"}
	t.bind(filepath.Join(t.taskDir(), "tmp"), "/tmp", api.CreateOption)
	t.bindEntries("/")
}

func (t *translation) bindEntries(dir string) {
	reserved := []string{"/alloc", "/local", "/secrets", "/private", "/tmp", "/proc", "/sys", "/dev", api.TaskDirView}
	entries, _ := os.ReadDir(filepath.Join(t.taskDir(), dir))
	for _, entry := range entries {
		target := path.Join(dir, entry.Name())
		holdsHostPath := target == "/etc" || slices.ContainsFunc(t.node.HostRoot, func(shown string) bool { return strings.HasPrefix(shown, target+"/") })
		switch {
		case slices.Contains(reserved, target) || !entry.IsDir() && !entry.Type().IsRegular() || api.IsMountPoint(entry):
		case paths.Covers(t.node.HostRoot, target):
			t.noticef("%s of the task's directory is hidden by the host's: put it under local/", target)
		case holdsHostPath:
			t.bindEntries(target)
		case !entry.IsDir():
			t.bind(filepath.Join(t.taskDir(), target), target, api.LiveOption)
		default:
			t.bind(filepath.Join(t.taskDir(), target), target)
		}
	}
}

func checkTarget(target string) error {
	if !path.IsAbs(target) || path.Clean(target) == "/" {
		return errors.New("the target must be an absolute path in the task, other than /")
	}
	// The stage is executed through /proc/self/fd, with capabilities that the task is not
	// to have. libcontainer alone would allow some such mounts.
	if path.Clean(target) == "/proc" {
		return errors.New("a task's /proc cannot be replaced: choose another target, such as /host/proc")
	}
	return nil
}

func isPropagation(option string) bool {
	return slices.Contains([]string{"private", "rprivate", "slave", "rslave", "shared", "rshared"}, option)
}

func (t *translation) volume(spec string) error {
	parts := strings.Split(spec, ":")
	if len(parts) < 2 || len(parts) > 3 || parts[0] == "" {
		return errors.New("want source:target or source:target:options")
	}
	var options []string
	if len(parts) == 3 {
		for option := range strings.SplitSeq(parts[2], ",") {
			switch {
			case option == "ro" || isPropagation(option):
				options = append(options, option)
			// The rest ask for the default, for SELinux labels that no task needs, or for Docker Desktop.
			case !slices.Contains([]string{"", "rw", "z", "Z", "nocopy", "cached", "delegated", "consistent"}, option):
				return fmt.Errorf("unknown option %q: want ro, rw, z, Z or a propagation such as rslave", option)
			}
		}
	}
	source, err := t.hostPath("volumes", parts[0], access(slices.Contains(options, "ro")))
	if err := errors.Join(err, checkTarget(parts[1])); err != nil {
		return err
	}
	if _, err := os.Lstat(source); errors.Is(err, fs.ErrNotExist) {
		// Docker creates it, which is a write even for a read-only mount.
		if _, err := t.hostPath("volumes", parts[0], writeAccess); err != nil {
			return err
		}
		options = append(options, api.CreateOption)
	}
	t.needPropagation("volumes", options...)
	t.bind(source, parts[1], options...)
	return nil
}

func (t *translation) mount(m config.Mount) error {
	if err := checkTarget(m.Target); err != nil {
		return err
	}
	switch kind := cmp.Or(m.Type, "volume"); {
	case kind == "bind":
		if m.Source == "" {
			return errors.New("a bind mount needs a source")
		}
		propagation := m.BindOptions.Propagation
		if propagation != "" && !isPropagation(propagation) {
			return fmt.Errorf("propagation %q is not one of rprivate, rslave and rshared", propagation)
		}
		source, err := t.hostPath("mount", m.Source, access(m.Readonly))
		t.needPropagation("mount", propagation)
		t.bind(source, m.Target, propagation, accessOption(m.Readonly))
		return err
	case kind == "tmpfs":
		return t.tmpfs(m)
	case kind != "volume":
		return fmt.Errorf("type %q is not bind, tmpfs or volume", kind)
	case m.Source == "" && m.VolumeOptions.DriverConfig == nil && !m.VolumeOptions.NoCopy && !m.Readonly && t.hasImage():
		t.Task.Root.Image.Volumes = append(t.Task.Root.Image.Volumes, m.Target)
		return nil
	default:
		return errors.New(`Docker Engine's volumes are not supported: use a Nomad host or CSI volume with volume_mount, or type = "bind" or "tmpfs"`) //nolint:staticcheck // a name
	}
}

// unmounted returns those of an image's volumes at which the task mounts nothing.
// Docker ignores the others, which may not even be directories.
func (p *Plan) unmounted(volumes []string) (kept []string) {
	for _, volume := range volumes {
		volume = path.Join("/", volume)
		if volume != "/" && !slices.ContainsFunc(p.Task.OCI.Mounts, func(m specs.Mount) bool { return path.Join("/", m.Destination) == volume }) {
			kept = append(kept, volume)
		}
	}
	slices.Sort(kept)
	return slices.Compact(kept)
}

func (t *translation) tmpfs(m config.Mount) error {
	size, mode := m.TmpfsOptions.Size, m.TmpfsOptions.Mode
	if m.Source != "" || size < 0 || mode < 0 || mode > 0o7777 {
		return errors.New("a tmpfs takes no source, a size in bytes, and a mode as a decimal number (1023 is 01777)")
	}
	options := []string{"nosuid", "nodev", "noexec"}
	if size > 0 {
		options = append(options, fmt.Sprint("size=", size))
	}
	if mode > 0 {
		options = append(options, fmt.Sprintf("mode=%o", mode))
	}
	if m.Readonly {
		options = append(options, "ro")
	}
	t.Task.OCI.Mounts = append(t.Task.OCI.Mounts, specs.Mount{Type: "tmpfs", Source: "tmpfs", Destination: m.Target, Options: options})
	return nil
}
