package translate

import (
	"slices"
	"testing"

	"podns/driver/config"
	"podns/driver/policy"
	"podns/driver/proto"
)

func TestCSIPluginGetsNoMoreThanItCanUse(t *testing.T) {
	narrow := policy.Grant{CSIPlugins: []string{"disk*"}, Caps: []string{"sys_admin"}}
	for name, tc := range map[string]struct {
		keys  config.Task
		grant policy.Grant
		want  []string
	}{
		"controller":           {config.Task{}, narrow, []string{"/csi rslave", "/local/csi rslave"}},
		"one that mounts":      {config.Task{CapAdd: []string{"sys_admin"}}, narrow, []string{"/csi rshared", "/local/csi rshared"}},
		"privileged namespace": {config.Task{}, policy.Grant{Privileged: true}, []string{"/csi rshared", "/local/csi rshared", "/dev rbind"}},
	} {
		r := newRequest(t, tc.keys).grant(tc.grant)
		own := len(r.plan(t).Task.OCI.Mounts)
		csi := tempDir(t) + "/csi"
		r.nomad.Mounts = []*proto.Mount{
			{HostPath: csi + "/plugins/" + allocID, TaskPath: "/csi", PropagationMode: bidirectional},
			{HostPath: csi + "/monolith/disks", TaskPath: "/local/csi", PropagationMode: bidirectional},
			{HostPath: "/dev", TaskPath: "/dev"},
		}
		var got []string
		for _, m := range r.plan(t).Task.OCI.Mounts[own:] {
			got = append(got, m.Destination+" "+m.Options[0])
		}
		equal(t, name, got, tc.want)

		if !tc.grant.Privileged {
			r.nomad.Mounts = slices.Insert(r.nomad.Mounts, 0, &proto.Mount{HostPath: "/srv/volume", TaskPath: "/data", PropagationMode: bidirectional})
			r.wantError(t, "privileged = true")
		}
	}
}
