package translate

import (
	"cmp"
	"errors"
	"fmt"
	"path"
	"strings"

	"podns/driver/policy"
	"podns/sandbox/devices"
)

func (t *translation) devices() {
	for _, d := range t.nomad.GetDevices() {
		device, err := newDevice(d.GetHostPath(), d.GetTaskPath(), d.GetCgroupPermissions())
		if t.check(fmt.Sprintf("device %q", d.GetHostPath()), err) {
			t.Task.Devices = append(t.Task.Devices, device)
		}
	}
	for _, d := range t.keys.Devices {
		device, err := newDevice(d.HostPath, d.ContainerPath, d.CgroupPermissions)
		if err == nil {
			err = devices.CheckPath(device.HostPath)
		}
		if t.check(fmt.Sprintf("devices %q", d.HostPath), err) {
			device.Guard = &devices.Guard{Writable: policy.Writable(t.node.Grants)}
			t.Task.Devices = append(t.Task.Devices, device)
			t.needPath("devices", device.HostPath, access(!strings.Contains(device.Access, "w")))
		}
	}
	t.gpus()
}

func newDevice(hostPath, taskPath, access string) (device devices.Device, err error) {
	device = devices.Device{Path: path.Join("/", cmp.Or(taskPath, hostPath)), Access: cmp.Or(access, "rwm")}
	if !path.IsAbs(hostPath) {
		return device, errors.New("host_path must be an absolute path")
	}
	if strings.Trim(device.Access, "rwm") != "" {
		return device, fmt.Errorf("cgroup_permissions %q must be letters of rwm", access)
	}
	device.HostPath, err = resolve(path.Clean(hostPath))
	return device, err
}

// gpus goes by what Nomad's device plugin set, never by the job's own environment.
func (t *translation) gpus() {
	const variable = "NVIDIA_VISIBLE_DEVICES"
	some := func(list string) bool { return list != "" && list != "none" && list != "void" }
	given := t.nomad.GetDeviceEnv()[variable]
	if !some(given) {
		if some(t.nomad.GetEnv()[variable]) || t.keys.Runtime == "nvidia" {
			t.failf(`the task expects GPUs (%s or runtime = "nvidia"), but Nomad gave it none: ask for them with device "nvidia/gpu" in its resources block`, variable)
		}
		return
	}
	for id := range strings.SplitSeq(given, ",") {
		t.Task.CDIDevices = append(t.Task.CDIDevices, "nvidia.com/gpu="+strings.TrimSpace(id))
	}
}
