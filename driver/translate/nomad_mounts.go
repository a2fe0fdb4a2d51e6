package translate

import (
	"errors"
	"fmt"
	"path"
	"path/filepath"
	"regexp"
	"slices"

	"podns/driver/policy"
	"podns/driver/proto"
	"podns/internal/paths"
)

// Nomad does not say what a mount is for, but keeps all of CSI in one directory:
//
//	csi/plugins/<alloc id>                                a plugin's socket
//	csi/<type>/<plugin id>                                all that the plugin mounts
//	    per-alloc/<alloc id>/<volume id>/<usage>          a volume, for one allocation
//
// It joins the two kinds of id into these paths unchecked, ".." and all.
var (
	csiSocketDir = regexp.MustCompile(`^(.*/csi)/plugins/([^/]+)$`)
	csiPluginDir = regexp.MustCompile(`^(.*/csi)/(?:controller|node|monolith)/([^/]+)$`)
	csiVolumeDir = regexp.MustCompile(`^(.*?/csi/(?:node|monolith)/(.+?))/per-alloc/([^/]+)/`)
	csiUsage     = regexp.MustCompile(`/r[ow]-(?:file-system|block-device)-[a-z-]*$`)
)

const bidirectional = "bidirectional"

// nomadMounts adds host and CSI volumes, the mounts of device plugins, and those of a csi_plugin block.
func (t *translation) nomadMounts() {
	mounts := t.nomad.GetMounts()
	if !t.keys.Privileged && !policy.For(t.node.Grants, t.Pod.Namespace).Privileged {
		mounts = t.csiPlugin(mounts)
	}
	for _, m := range mounts {
		propagation, known := map[string]string{"": "", "private": "", "host-to-task": "rslave", bidirectional: "rshared"}[m.GetPropagationMode()]
		if !known {
			t.failf("volume at %q: propagation_mode %q is not private, host-to-task or bidirectional", m.GetTaskPath(), m.GetPropagationMode())
		}
		t.needPropagation("volume_mount or csi_plugin", propagation)
		t.nomadMount(m, propagation)
	}
}

func (t *translation) nomadMount(m *proto.Mount, propagation string) {
	source, err := resolve(m.GetHostPath())
	if err == nil && csiUsage.MatchString(m.GetHostPath()) {
		err = t.checkCSIVolume(m, source)
	}
	if t.check(fmt.Sprintf("volume at %q", m.GetTaskPath()), errors.Join(err, checkTarget(path.Join("/", m.GetTaskPath())))) {
		t.bind(source, m.GetTaskPath(), propagation, accessOption(m.GetReadonly()))
	}
}

// csiPlugin takes the mounts that Nomad adds for a csi_plugin block, and returns the
// others. It gives them in a form that needs no more than the plugin's id in csi_plugins.
func (t *translation) csiPlugin(mounts []*proto.Mount) (others []*proto.Mount) {
	socket := slices.IndexFunc(mounts, func(m *proto.Mount) bool {
		match := csiSocketDir.FindStringSubmatch(m.GetHostPath())
		return match != nil && match[2] == t.nomad.GetAllocId()
	})
	if socket < 0 {
		return mounts
	}
	// A task that cannot mount loses nothing, and the mounts that its job asks for
	// beneath these directories stay off the host.
	propagation := "rslave"
	if slices.Contains(t.Task.OCI.Process.Capabilities.Bounding, "CAP_SYS_ADMIN") {
		propagation = "rshared"
	}
	csiDir, named := filepath.Dir(filepath.Dir(mounts[socket].GetHostPath())), false
	for i, m := range mounts {
		switch plugin := csiPluginDir.FindStringSubmatch(m.GetHostPath()); {
		case i == socket:
			t.nomadMount(m, propagation)
		case plugin != nil && plugin[1] == csiDir:
			named = true
			t.need("csi_plugin", policy.Grant{CSIPlugins: []string{plugin[2]}})
			t.nomadMount(m, propagation)
		case m.GetHostPath() == "/dev" && m.GetTaskPath() == "/dev":
			// The task could open none of the host's disks, but could replace their nodes.
		default:
			others = append(others, m)
		}
	}
	if !named {
		t.failf(`csi_plugin's id does not name one directory: choose an id without slashes, other than "." and ".."`)
		return nil
	}
	return others
}

// checkCSIVolume keeps the volume's id, and a plugin that is not privileged, from choosing what is mounted.
func (t *translation) checkCSIVolume(m *proto.Mount, source string) error {
	match := csiVolumeDir.FindStringSubmatch(m.GetHostPath())
	if match == nil || match[3] != t.nomad.GetAllocId() {
		return errors.New("the CSI volume's id leads out of this allocation's directory of volumes: register the volume under another id")
	}
	pluginDir, err := resolve(match[1])
	if err == nil && policy.NamesCSIPlugin(t.node.Grants, match[2]) && !paths.Covers([]string{pluginDir}, source) {
		// The plugin left a link, which leads to the host's files rather than its own.
		t.needPath("volume_mount", source, access(m.GetReadonly()))
	}
	return err
}
