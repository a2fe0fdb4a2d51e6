package translate

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"podns/driver/policy"
	"podns/internal/paths"
)

type access bool

const (
	readAccess  access = true
	writeAccess access = false
)

// hostPath resolves a path that a job names, and notes the grant that it needs. What
// it returns is opened without following links, so that is also what gets used.
func (t *translation) hostPath(key, path string, readOnly access) (string, error) {
	if !filepath.IsAbs(path) {
		path = filepath.Join(t.taskDir(), path)
	}
	// Jobs spell the allocation's directory as the agent does, links and all.
	path = filepath.Clean(path)
	if rest, ok := strings.CutPrefix(path, filepath.Clean(t.nomad.GetAllocDir())+"/"); ok {
		path = filepath.Join(t.Pod.AllocDir, rest)
	}
	resolved, err := resolve(path)
	if err != nil {
		return "", err
	}
	// Who may write the allocation's own directory can put another alloc/logs in place.
	if area := t.area(path); area != "" && (area != t.Pod.AllocDir || readOnly) {
		if !paths.Covers([]string{area}, resolved) {
			return "", fmt.Errorf("%s is a symbolic link out of its directory, which a task may have planted: remove it, and name the host's path itself, within the plugin's host_paths", path)
		}
		return resolved, nil
	}
	if err := checkDockerSocket(path); err != nil {
		return "", err
	}
	t.needPath(key, resolved, readOnly)
	return resolved, nil
}

func (t *translation) needPath(key, path string, readOnly access) {
	t.need(key, policy.Grant{HostPaths: []string{policy.PathNeed(path, bool(readOnly))}})
}

// checkDockerSocket makes an exception to creating what is missing. A directory in the
// socket's place is of no use to the task, and keeps Docker from listening there later.
func checkDockerSocket(path string) error {
	if filepath.Base(path) != "docker.sock" {
		return nil
	}
	if info, err := os.Stat(path); errors.Is(err, fs.ErrNotExist) || err == nil && info.IsDir() {
		return fmt.Errorf("no Docker Engine listens at %s on this node: remove the mount, or constrain the job to nodes that run Docker", path)
	}
	return nil
}

// area returns the part of the allocation's directory that holds path and that tasks
// see as one mount, such as alloc or web/local. Outside that directory there is none.
func (t *translation) area(path string) string {
	if path == t.Pod.AllocDir {
		return path
	}
	rest, ok := strings.CutPrefix(path, t.Pod.AllocDir+"/")
	if !ok {
		return ""
	}
	names, depth := strings.Split(rest, "/"), 2
	if names[0] == "alloc" {
		depth = 1
	}
	return filepath.Join(t.Pod.AllocDir, filepath.Join(names[:min(depth, len(names))]...))
}

// resolve follows the links in as much of a path as exists.
func resolve(path string) (string, error) {
	resolved, err := filepath.EvalSymlinks(path)
	if !errors.Is(err, fs.ErrNotExist) || path == filepath.Dir(path) {
		return resolved, err
	}
	parent, err := resolve(filepath.Dir(path))
	return filepath.Join(parent, filepath.Base(path)), err
}
