//go:build e2e

package faults

import (
	"encoding/json"
	"fmt"
	"net"
	"path/filepath"
	"testing"

	"podns/internal/state"
	"podns/sandbox/shimctl"
	"podns/sandbox/store"
	"podns/shim/api"
	"podns/test/testenv"
)

// wantOldShimsToRefuseNeeds stands for a later driver, with a task that must not be
// started without some feature.
func (u *upgrade) wantOldShimsToRefuseNeeds(t *testing.T) {
	t.Helper()
	dir := u.Path(store.Dirs{Run: store.DefaultRunDir}.Pod(u.plain.ID).Run)
	task := &api.Task{Needs: []state.Feature{"later"}}
	_, err := shimctl.Client{Dir: dir}.Start(t.Context(), "needy", task)
	testenv.WantContains(t, fmt.Sprint(err), `needs "later"`, "replace the allocation")

	// A request that the shim would otherwise answer is refused for its version alone.
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: filepath.Join(dir, api.SocketName)})
	testenv.Must(t, err)
	defer conn.Close()
	var reply api.Reply
	testenv.Must(t, api.WriteHeader(conn, state.Version(task.Needs), api.Stdio{}))
	_ = json.NewEncoder(conn).Encode(api.Request{Op: api.OpStats, Task: task}) // the shim may have hung up
	testenv.Must(t, json.NewDecoder(conn).Decode(&reply))
	if reply.Error == nil {
		t.Errorf("the shim answered %+v", reply)
	}
}
