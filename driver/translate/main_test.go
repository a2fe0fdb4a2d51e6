package translate

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"podns/driver/config"
	"podns/driver/policy"
	"podns/driver/proto"
	"podns/test/testenv"
)

const allocID = "0a1b2c3d-0000-0000-0000-000000000000"

// A request is a task named "web" with an image, on a node that grants nothing.
type request struct {
	node  *config.Node
	nomad *proto.TaskConfig
	keys  config.Task
}

func newRequest(t *testing.T, keys config.Task) *request {
	t.Helper()
	plugin := config.DefaultPlugin()
	node, err := plugin.Resolve()
	testenv.Must(t, err)
	dir := tempDir(t)
	for _, name := range []string{"alloc/logs", "web/local", "web/secrets", "db/secrets"} {
		testenv.Must(t, os.MkdirAll(filepath.Join(dir, name), 0o755))
	}
	if keys.Image == "" && keys.Command == "" {
		keys.Image = "app:1"
	}
	return &request{node, &proto.TaskConfig{Name: "web", AllocId: allocID, AllocDir: dir, TaskGroupName: "app", Env: map[string]string{}}, keys}
}

func (r *request) grant(g policy.Grant) *request {
	r.node.Grants = append(r.node.Grants, g)
	return r
}

func (r *request) plan(t *testing.T) *Plan {
	t.Helper()
	plan, err := Task(r.node, r.nomad, &r.keys)
	testenv.Must(t, err)
	return plan
}

func (r *request) wantError(t *testing.T, part string) {
	t.Helper()
	_, err := Task(r.node, r.nomad, &r.keys)
	wantError(t, err, part)
}

func wantError(t *testing.T, err error, part string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), part) {
		t.Errorf("got the error %v, want one with %q", err, part)
	}
}

// tempDir has no link in its path, as the paths of a plan have none.
func tempDir(t *testing.T) string {
	t.Helper()
	dir, err := filepath.EvalSymlinks(t.TempDir())
	testenv.Must(t, err)
	return dir
}

func equal[T any](t *testing.T, what string, got, want T) {
	t.Helper()
	if diff := cmp.Diff(want, got, cmpopts.EquateEmpty()); diff != "" {
		t.Errorf("%s (-want +got):\n%s", what, diff)
	}
}
