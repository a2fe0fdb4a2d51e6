package translate

import (
	"os"
	"testing"

	"podns/driver/config"
	"podns/driver/policy"
	"podns/test/testenv"
)

func TestRefusalNamesTheKeyBehindEachGrant(t *testing.T) {
	for reason, keys := range map[string]config.Task{
		`cap_add needs caps = ["sys_time"]`:                {CapAdd: []string{"SYS_TIME"}},
		`cap_add needs root = true`:                        {Command: "id", CapAdd: []string{"setuid"}},
		`privileged needs privileged = true`:               {Privileged: true},
		`security_opt needs privileged = true`:             {SecurityOpt: []string{"label=disable"}},
		`a negative oom_score_adj needs privileged = true`: {OOMScoreAdj: -1},
		`shared propagation in volumes needs privileged`:   {Volumes: []string{"local:/x:rshared"}},
		`volumes needs host_paths = ["/absent"]`:           {Volumes: []string{"/absent:/x"}},
		`mount needs host_paths = ["/absent:ro"]`:          {Mount: []config.Mount{{Type: "bind", Source: "/absent", Target: "/x", Readonly: true}}},
		`cgroupns needs host_namespaces = ["cgroup"]`:      {Cgroupns: "host"},
		`sysctl needs sysctls = ["net.core.somaxconn"]`:    {Sysctl: map[string]string{"net.core.somaxconn": "1"}},
	} {
		newRequest(t, keys).wantError(t, "\n  "+reason)
	}
	for key, grant := range map[string]string{"podns_networks": "networks", "podns_catalog": "lookups"} {
		r := newRequest(t, config.Task{})
		r.nomad.Env["NOMAD_META_"+key] = "other"
		r.wantError(t, key+" needs "+grant+` = ["other"]`)
	}
}

func TestDockersSocketIsNeverCreated(t *testing.T) {
	dir := tempDir(t)
	socket := dir + "/docker.sock"
	for _, keys := range []config.Task{
		{Volumes: []string{socket + ":/s"}},
		{Mount: []config.Mount{{Type: "bind", Source: socket, Target: "/s"}}},
	} {
		r := newRequest(t, keys).grant(policy.Grant{HostPaths: []string{dir}})
		r.wantError(t, "no Docker Engine listens")
		testenv.Must(t, os.Mkdir(socket, 0o755))
		r.wantError(t, "no Docker Engine listens")
		testenv.Must(t, os.Remove(socket))
		testenv.Must(t, os.WriteFile(socket, nil, 0o600))
		r.plan(t)
		testenv.Must(t, os.Remove(socket))
	}
}
