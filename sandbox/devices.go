package sandbox

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
	"tags.cncf.io/container-device-interface/pkg/cdi"

	"podns/internal/final"
	"podns/internal/nofollow"
	"podns/shim/api"
)

// addDevices gives a task its devices: a node and a cgroup rule for each.
func addDevices(spec *specs.Spec, task *TaskSpec, cdiDirs []string) error {
	if task.Privileged {
		if err := addDevice(spec, Device{HostPath: "/dev", Path: "/dev", Access: "rwm"}); err != nil {
			return err
		}
	}
	for _, device := range task.Devices {
		if err := addDevice(spec, device); err != nil {
			return final.Errorf("device %q: %w", device.HostPath, err)
		}
	}
	if len(task.CDIDevices) == 0 {
		return nil
	}
	return addCDIDevices(spec, task.CDIDevices, cdiDirs)
}

// addDevice adds a device, or as docker does, all those beneath a directory.
// A node planted among those is passed over, so that it cannot deny the others to anyone.
func addDevice(spec *specs.Spec, device Device) error {
	before := len(spec.Linux.Devices)
	whyNone := errors.New("not a device, nor a directory with devices: mount other files as volumes")
	err := filepath.WalkDir(device.HostPath, func(path string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil && path == device.HostPath:
			return err
		case err != nil: // devices come and go
			return nil
		case path == "/dev/pts" || path == "/dev/shm" || path == "/dev/mqueue":
			return filepath.SkipDir
		case entry.Type()&fs.ModeDevice == 0 || path == "/dev/console" && path != device.HostPath:
			return nil
		}
		if err := addNode(spec, device, path); errors.Is(err, ErrForgeable) {
			whyNone = err
		} else if !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		return nil
	})
	if err == nil && len(spec.Linux.Devices) == before {
		return whyNone
	}
	return err
}

// addNode adds the node at hostPath, which is the device's own path or lies beneath it.
func addNode(spec *specs.Spec, device Device, hostPath string) error {
	file, err := nofollow.Open(hostPath, unix.O_PATH)
	if err != nil {
		return err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil || info.Mode()&fs.ModeDevice == 0 {
		return err
	}
	stat := info.Sys().(*syscall.Stat_t)
	node := specs.LinuxDevice{
		Path: device.Path + strings.TrimPrefix(hostPath, device.HostPath),
		Type: "b", Major: int64(unix.Major(stat.Rdev)), Minor: int64(unix.Minor(stat.Rdev)),
		FileMode: new(info.Mode().Perm()), UID: &stat.Uid, GID: &stat.Gid,
	}
	if info.Mode()&fs.ModeCharDevice != 0 {
		node.Type = "c"
	}
	if device.Guard != nil {
		if err := device.Guard.check(hostPath, node, stat.Dev); err != nil {
			return err
		}
	}
	spec.Linux.Devices = append(spec.Linux.Devices, node)
	spec.Linux.Resources.Devices = append(spec.Linux.Resources.Devices,
		specs.LinuxDeviceCgroup{Allow: true, Type: node.Type, Major: &node.Major, Minor: &node.Minor, Access: device.Access})
	return nil
}

// addCDIDevices reads the node's specs anew, since they change with its drivers.
func addCDIDevices(spec *specs.Spec, names, dirs []string) error {
	cache, err := cdi.NewCache(cdi.WithSpecDirs(dirs...), cdi.WithAutoRefresh(false))
	if err != nil {
		return fmt.Errorf("read CDI specs: %w", err)
	}
	before := slices.Clone(spec.Mounts)
	if _, err := cache.InjectDevices(spec, names...); err != nil {
		return final.Errorf("give the task its GPUs: %w: describe them in %s, for example with \"nvidia-ctk cdi generate --device-name-strategy=uuid\"",
			errors.Join(err, cache.Refresh()), strings.Join(dirs, " or "))
	}
	return resolveAdded(spec, before)
}

// resolveAdded resolves the sources of mounts that the node's own files added to spec.
func resolveAdded(spec *specs.Spec, before []specs.Mount) (err error) {
	for i, m := range spec.Mounts {
		known := slices.ContainsFunc(before, func(b specs.Mount) bool { return b.Source == m.Source })
		if !known && api.IsBind(m) {
			if spec.Mounts[i].Source, err = filepath.EvalSymlinks(m.Source); errors.Is(err, os.ErrNotExist) {
				return fmt.Errorf("%w: regenerate the node's CDI spec", err)
			} else if err != nil {
				return err
			}
		}
	}
	return nil
}
