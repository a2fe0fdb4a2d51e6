package translate

import (
	"os"
	"path/filepath"
	"testing"

	"podns/driver/config"
	"podns/driver/policy"
	"podns/test/testenv"
)

func TestWhatIsMountedIsWhatWasChecked(t *testing.T) {
	host := tempDir(t)
	testenv.Must(t, os.Mkdir(host+"/granted", 0o755))
	testenv.Must(t, os.Mkdir(host+"/granted-not", 0o755))
	testenv.Must(t, os.Symlink("granted", host+"/way-in"))
	testenv.Must(t, os.Symlink("../granted-not", host+"/granted/way-out"))

	for source, tc := range map[string]struct{ mounted, refusal string }{
		"local":           {mounted: "web/local"},
		"local/inside":    {mounted: "web/local/file"},
		"new/dir":         {mounted: "web/new/dir"},
		"../alloc":        {mounted: "alloc"},
		"local/to-secret": {refusal: "symbolic link out of its directory"},
		"local/to-host":   {refusal: "symbolic link out of its directory"}, // though it is granted
		"local/to-host/x": {refusal: "symbolic link out of its directory"},
		"../..":           {refusal: "host_paths"},

		host + "/way-in":              {mounted: host + "/granted"},
		host + "/way-in/new":          {mounted: host + "/granted/new"},
		host + "/granted-not":         {refusal: host + "/granted-not"},
		host + "/granted/way-out/new": {refusal: host + "/granted-not/new"},
		host + "/granted/..":          {refusal: `["` + host + `"]`},
	} {
		r := newRequest(t, config.Task{Volumes: []string{source + ":/x"}}).grant(policy.Grant{HostPaths: []string{host + "/granted"}})
		dir := r.nomad.GetAllocDir()
		testenv.Must(t, os.WriteFile(dir+"/web/local/file", nil, 0o644))
		for name, target := range map[string]string{"inside": "file", "to-secret": "../../db/secrets", "to-host": host + "/granted"} {
			testenv.Must(t, os.Symlink(target, dir+"/web/local/"+name))
		}
		if tc.refusal != "" {
			r.wantError(t, tc.refusal)
			continue
		}
		if !filepath.IsAbs(tc.mounted) {
			tc.mounted = filepath.Join(dir, tc.mounted)
		}
		mounts := r.plan(t).Task.OCI.Mounts
		equal(t, source, mounts[len(mounts)-1].Source, tc.mounted)
	}
}

func TestAllocationsDirectoryMayBeBehindALink(t *testing.T) {
	link := tempDir(t) + "/link"
	r := newRequest(t, config.Task{Volumes: []string{link + "/web/local:/x"}})
	dir := r.nomad.GetAllocDir()
	testenv.Must(t, os.Symlink(dir, link))
	r.nomad.AllocDir = link
	mounts := r.plan(t).Task.OCI.Mounts
	equal(t, "source", mounts[len(mounts)-1].Source, dir+"/web/local")
}
