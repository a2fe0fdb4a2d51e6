//go:build failpoints

package image

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"podns/internal/failpoint"
	"podns/test/testenv"
)

// lifeOfImages is the process that TestCrashAtEveryStep kills.
func lifeOfImages(t *testing.T, dir string) {
	s := must(Open(dir, Options{}))
	acquire(t, s, "h", Request{Ref: os.Getenv("CRASH_REF")})
	acquire(t, s, "h", Request{Ref: "loaded:1", Archive: open(t, os.Getenv("CRASH_ARCHIVE"))})
	check(t, s.Release("h"))
	collect(t, s, 0)
}

func TestCrashAtEveryStep(t *testing.T) {
	if dir := os.Getenv("CRASH_STORE"); dir != "" {
		lifeOfImages(t, dir)
		return
	}
	testenv.Root(t)
	for _, dir := range []string{failpoint.SeenDir, failpoint.ArmedDir} {
		check(t, os.MkdirAll(dir, 0o700))
	}
	r, base := newRegistry(t), tarOf(dir("d").owned(0o700, 1, 1))
	bystander := Request{Ref: r.push("bystander:1", imageOf(base))}
	pulled := Request{Ref: r.push("a:1", imageOf(base, tarOf(file("d/a", "1"), file("d/b", "2"))))}
	loaded := Request{Ref: "loaded:1", Archive: archiveFile(t, saying("x").savedAs("loaded:1"))}
	live := func(s *Store) error {
		cmd := exec.Command(os.Args[0], "-test.run=^TestCrashAtEveryStep$")
		cmd.Env = append(os.Environ(), "CRASH_STORE="+s.dir, "CRASH_REF="+pulled.Ref, "CRASH_ARCHIVE="+loaded.Archive.Name())
		return cmd.Run()
	}
	check(t, live(newStore(t, Options{})))
	steps := must(filepath.Glob(failpoint.SeenDir + "/image.*"))
	if len(steps) == 0 {
		t.Fatal("no steps were seen")
	}
	for _, step := range steps {
		for _, sequel := range []string{"retry", "collect"} {
			t.Run(strings.TrimPrefix(step, failpoint.SeenDir+"/image.")+" then "+sequel, func(t *testing.T) {
				s := newStore(t, Options{})
				held := acquire(t, s, "bystander", bystander)
				writeFile(t, filepath.Join(failpoint.ArmedDir, filepath.Base(step)), nil, 0o600)
				wantError(t, live(s), "killed")

				if sequel == "retry" {
					equal(t, "pulled", tree(t, mount(t, acquire(t, s, "h", pulled))),
						map[string]string{"d": "700 1:1 dir", "d/a": "644 0:0 1", "d/b": "644 0:0 2"})
					equal(t, "loaded", fileOf(t, acquire(t, s, "h", loaded), "f"), "x")
				}
				collect(t, s, time.Hour)
				equal(t, "scratch", must(s.entries(tmpDir)), nil)
				check(t, s.Release("h"))
				collect(t, s, 0)
				equal(t, "bystander", tree(t, mount(t, held)), map[string]string{"d": "700 1:1 dir"})
				check(t, s.Release("bystander"))
				collect(t, s, 0)
				wantEmpty(t, s)
			})
		}
	}
}
