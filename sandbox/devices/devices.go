// Package devices gives a task the host's devices: a node and a cgroup rule for each.
package devices

import (
	"errors"
	"io/fs"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"podns/internal/final"
	"podns/internal/nofollow"
)

// Device is a device of the host that a task may use, or a directory of them.
type Device struct {
	HostPath, Path string
	Access         string // letters of "rwm"
	Guard          *Guard // for a path that a job chose
}

// AddAll adds every device that the host has.
func AddAll(spec *specs.Spec) error {
	return addDevice(spec, Device{HostPath: "/dev", Path: "/dev", Access: "rwm"})
}

// Add adds the given devices.
func Add(spec *specs.Spec, devices []Device) error {
	for _, device := range devices {
		if err := addDevice(spec, device); err != nil {
			return final.Errorf("device %q: %w", device.HostPath, err)
		}
	}
	return nil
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
