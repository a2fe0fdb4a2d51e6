package install

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"podns/cli/install/unmanaged"
	"podns/cluster/agent"
	"podns/cni/builtin"
	"podns/driver"
	"podns/internal/embedded"
)

const blockName = "podns.hcl"

const pluginBlock = `# The podns task driver. Settings go in a config block inside this one.
plugin "podns" {}
`

// file is one that podns needs, as install would write it.
type file struct {
	path    string
	content []byte
	mode    fs.FileMode
	manager *unmanaged.Manager // if the file is a network manager's
}

func program(path string, content []byte) file {
	return file{path: path, content: content, mode: 0o755}
}

func text(path, content string) file { return file{path: path, content: []byte(content), mode: 0o644} }

// unedited reports whether present is what some install has written.
func (f file) unedited(present []byte) bool {
	return f.isProgram() || bytes.Equal(present, f.content) || f.manager != nil && f.manager.Unedited(present)
}

func (f file) isProgram() bool { return f.mode&0o100 != 0 }

// read returns what is at the file's path now, which is nil only if nothing is.
func (f file) read() ([]byte, fs.FileMode, error) {
	info, err := os.Stat(f.path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, 0, nil
	} else if err != nil {
		return nil, 0, err
	}
	content, err := os.ReadFile(f.path)
	return append([]byte{}, content...), info.Mode(), err
}

// layout lists an agent's files, each after those that it names. Where the operator has
// put one under another name or in another directory, that is the one.
func (i *installer) layout(a *agent.Agent) ([]file, error) {
	binary, err := os.ReadFile("/proc/self/exe")
	if err != nil {
		return nil, fmt.Errorf("read this binary: %w", err)
	}
	whole := program(filepath.Join(a.PluginDir, driver.Name), binary)
	// Nomad runs the CNI plugin for every group, and the small executable starts sooner.
	// A file that has other duties must stay whole.
	plugin := program(cmp.Or(FindCNIPlugin(a, driver.Name), filepath.Join(a.CNIPath[0], driver.Name)), embedded.Shim)
	if embedded.Check() != nil || samePath(plugin.path, whole.path) || samePath(plugin.path, "/proc/self/exe") {
		plugin.content = binary
	}
	files := []file{
		whole,
		plugin,
		text(cmp.Or(FindConflist(a), filepath.Join(a.CNIConfigDir, "podns.conflist")), builtin.Conflist+"\n"),
	}
	// An operator's own block may stand beside the one that an earlier install wrote.
	if own := filepath.Join(configDir(a), blockName); configDir(a) != "" && own != a.PluginFile && (a.PluginFile == "" || !canAddBlock(a)) {
		files = append(files, text(own, pluginBlock))
	}
	if a.PluginFile != "" {
		files = append(files, text(a.PluginFile, pluginBlock))
	}
	return append(files, i.managerFiles(a)...), nil
}

// managerFiles lists one for each network manager that the host has.
func (i *installer) managerFiles(a *agent.Agent) (files []file) {
	bridge := builtin.DefaultBridge
	if plugin, err := i.node.Plugin(a); err == nil { // doctor reports a block that is wrong
		bridge = cmp.Or(plugin.Network.Bridge, bridge)
	}
	for _, m := range unmanaged.Managers() {
		if m.Configurable() {
			files = append(files, file{path: m.Path(), content: m.Content(bridge), mode: 0o644, manager: &m})
		}
	}
	return files
}

// samePath reports whether two paths lead to one place, where nothing need be yet.
func samePath(a, b string) bool {
	resolve := func(path string) string {
		dir, _ := filepath.EvalSymlinks(filepath.Dir(path))
		file, _ := filepath.EvalSymlinks(path)
		return cmp.Or(file, filepath.Join(cmp.Or(dir, filepath.Dir(path)), filepath.Base(path)))
	}
	return resolve(a) == resolve(b)
}

// canAddBlock reports whether the plugin block can have a new file of its own.
func canAddBlock(a *agent.Agent) bool {
	_, err := os.Lstat(filepath.Join(configDir(a), blockName))
	return configDir(a) != "" && err != nil
}

// configDir is a directory all of whose files the agent reads, if there is one.
func configDir(a *agent.Agent) string {
	for _, source := range a.Sources {
		if info, err := os.Stat(source); err == nil && info.IsDir() {
			return source
		}
	}
	return ""
}

// FindCNIPlugin returns the file that an agent runs for a CNI plugin, if there is one.
func FindCNIPlugin(a *agent.Agent, name string) string {
	for _, dir := range a.CNIPath {
		path := filepath.Join(dir, name)
		if info, err := os.Stat(path); err == nil && info.Mode().IsRegular() {
			return path
		}
	}
	return ""
}

// FindConflist returns the file that gives an agent the mode cni/podns, if there is one.
func FindConflist(a *agent.Agent) string {
	entries, _ := os.ReadDir(a.CNIConfigDir)
	for _, entry := range entries {
		if !slices.Contains([]string{".conflist", ".conf", ".json"}, filepath.Ext(entry.Name())) {
			continue
		}
		var network struct{ Name string }
		path := filepath.Join(a.CNIConfigDir, entry.Name())
		if data, err := os.ReadFile(path); err == nil && json.Unmarshal(data, &network) == nil && network.Name == driver.Name {
			return path
		}
	}
	return ""
}
