//go:build e2e

package cli

import (
	"debug/buildinfo"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"podns/test/cluster"
	"podns/test/testenv"
)

// This builds what is committed, not what is in the working tree.
func TestAFreshCloneAndItsPackagesRunAPod(t *testing.T) {
	t.Parallel()
	clone := filepath.Join(t.TempDir(), "clone")
	sh := func(script string) outcome {
		t.Helper()
		cmd := exec.Command("sh", "-ec", script)
		cmd.Dir, cmd.Env = filepath.Dir(clone), append(os.Environ(), "MAKEFLAGS=", "SOURCE="+cluster.Path("."), "ARCHES="+runtime.GOARCH)
		return run(t, cmd).want(t, 0)
	}
	sh(`git clone -q --upload-pack "git -c safe.directory='*' upload-pack" "file://$SOURCE" clone && make -C clone build dist`)
	sh(`cd clone/dist && sha256sum -c SHA256SUMS && tar -xzf podns_*.tar.gz -C ../.. --strip-components 1`).want(t, 0, ".deb: OK", ".tar.gz: OK")
	sh(`cmp podns clone/bin/podns`)

	build, err := buildinfo.ReadFile(filepath.Join(clone, "bin/podns"))
	testenv.Must(t, err)
	notices := sh("cat NOTICES").want(t, 0, "GNU C Library", "libseccomp", "LESSER GENERAL PUBLIC LICENSE", "relink").Stdout
	for _, module := range build.Deps {
		testenv.WantContains(t, notices, module.Path+"@"+module.Version)
	}

	// The node's /usr is the machine's own, so the package gets another root.
	node := cluster.NewNode(t, cluster.NodeConfig{NoPodns: true, NoCNI: true})
	testenv.WantContains(t, node.Sh(t, "mkdir -p /opt/root/var/lib/dpkg; dpkg --root /opt/root --log /dev/null --force-script-chrootless -i "+clone+"/dist/*.deb"), "podns install")
	for _, file := range []string{networkdFile, networkManagerFile} {
		testenv.WantContains(t, node.Sh(t, "cat "+strings.Replace(file, "/etc", "/opt/root/usr/lib", 1)), "podns0")
	}
	node.Sh(t, "cp "+clone+"/bin/podns /opt/built")
	testenv.Must(t, os.RemoveAll(clone))
	for _, binary := range []string{"/opt/root/usr/bin/podns", "/opt/built"} {
		node.Sh(t, binary+" install")
		restart(t, node)
		alloc := node.Run(t, webPod("cni/podns"))
		testenv.WantContains(t, alloc.WaitHTTP(t, "http", "/"), "hello")
		alloc.Job.Stop(t)
		waitForPods(t, node, 0)
		node.Sh(t, binary+" uninstall")
	}
}
