package translate

import (
	"math"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"

	"podns/driver/config"
	"podns/driver/proto"
	"podns/sandbox/spec"
)

func TestMemoryLimitAndReservation(t *testing.T) {
	for name, tc := range map[string]struct{ memoryMax, hardLimit, limit, reservation int64 }{
		"memory alone":                {0, 0, 100, 0},
		"memory_max":                  {200, 0, 200, 100},
		"the larger of two limits":    {200, 300, 300, 100},
		"the larger of two, reversed": {300, 200, 300, 100},
		"no limit":                    {-1, 200, 0, 100},
	} {
		r := newRequest(t, config.Task{MemoryHardLimit: tc.hardLimit})
		r.nomad.Resources = &proto.Resources{AllocatedResources: &proto.AllocatedResources{
			Memory: &proto.AllocatedMemory{MemoryMb: 100, MemoryMaxMb: tc.memoryMax},
		}}
		mib := func(bytes *int64) int64 {
			if bytes == nil {
				return 0
			}
			return *bytes >> 20
		}
		memory := r.plan(t).Task.OCI.Linux.Resources.Memory
		equal(t, name, []int64{mib(memory.Limit), mib(memory.Reservation)}, []int64{tc.limit, tc.reservation})
	}
}

// An end-to-end test sees only the version of cgroups that its machine has.
func TestCgroupIsWhereNomadExpectsIt(t *testing.T) {
	const name = allocID + ".web"
	for _, tc := range []struct {
		unified     bool
		given, want string
	}{
		{true, "/sys/fs/cgroup/nomad.slice/share.slice/" + name + ".scope", "/nomad.slice/share.slice/" + name + ".scope"},
		{true, "", "/nomad.slice/" + name + ".scope"},
		{false, "/sys/fs/cgroup/cpuset/custom/share", "/custom/" + name},
		{false, "/sys/fs/cgroup/cpuset/nomad/reserve/" + name, "/nomad/" + name},
		{false, "", "/nomad/" + name},
	} {
		r := newRequest(t, config.Task{})
		r.nomad.Resources = &proto.Resources{LinuxResources: &proto.LinuxResources{CpusetCgroup: tc.given}}
		translation := &translation{Plan: &Plan{Task: spec.NewTask()}, nomad: r.nomad}
		translation.cgroup(tc.unified)
		equal(t, tc.given, translation.Task.OCI.Linux.CgroupsPath, tc.want)
	}
}

func TestUlimit(t *testing.T) {
	plan := newRequest(t, config.Task{Ulimit: map[string]string{"memlock": "-1", "nofile": "10:-1", "nproc": "5"}}).plan(t)
	equal(t, "limits", plan.Task.OCI.Process.Rlimits, []specs.POSIXRlimit{
		{Type: "RLIMIT_MEMLOCK", Soft: math.MaxUint64, Hard: math.MaxUint64},
		{Type: "RLIMIT_NOFILE", Soft: 10, Hard: math.MaxUint64},
		{Type: "RLIMIT_NPROC", Soft: 5, Hard: 5},
	})
	for _, value := range []string{"", "unlimited", "20:10", "-1:10", "-2", "1:2:3"} {
		newRequest(t, config.Task{Ulimit: map[string]string{"nofile": value}}).wantError(t, `"soft:hard"`)
	}
}
