package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"podns/test/testenv"
)

func write(t *testing.T, name, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	testenv.Must(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

func TestOnlyListedSkipsPass(t *testing.T) {
	const (
		sample = "podns/test/skips/testdata/"
		whole  = "old " + sample + "some.TestSkips it needs a moat\n"
		part   = "old " + sample + "some.TestSkipsInPart/the_rest it needs a wall\n"
		none   = "old " + sample + "none it has only a benchmark\n"
	)
	events := testenv.Run(t, "go", "test", "-trimpath", "-vet=off", "-json", "./testdata/some", "./testdata/none", "./testdata/untested")
	log := write(t, "old.json", events)

	var out strings.Builder
	testenv.Must(t, check(&out, write(t, "list", "# run test reason\n\n"+whole+part+none), []string{log}))
	testenv.WantContains(t, out.String(), "old: 2 passed, 3 skipped", "some.TestSkips: it needs a moat", "the_rest: it needs a wall")

	for name, c := range map[string]struct{ list, want string }{
		"a test":               {part + none, "old skipped " + sample + "some.TestSkips: make it run"},
		"a subtest":            {whole + none, "TestSkipsInPart/the_rest: make it run"},
		"a package":            {whole + part, "none: make it run"},
		"listed for other run": {strings.Replace(whole, "old", "new", 1) + part + none, "some.TestSkips: make it run"},
		"listed with no cause": {part + none + "old " + sample + "some.TestSkips\n", "list:3: want a run, a test and a reason"},
	} {
		t.Run(name, func(t *testing.T) {
			wantFailure(t, write(t, "list", c.list), log, c.want)
		})
	}
}

func TestLogThatProvesNothingFails(t *testing.T) {
	list := write(t, "list", "")
	wantFailure(t, list, filepath.Join(t.TempDir(), "absent.json"), "no such file")
	wantFailure(t, list, write(t, "empty.json", ""), "no test ran")
	wantFailure(t, list, write(t, "cut.json", `{"Action":"run","Package":"p","Test":"T"}`+"\n"+`{"Action":"sk`), "unexpected EOF")
}

func wantFailure(t *testing.T, list, log, want string) {
	t.Helper()
	if err := check(new(strings.Builder), list, []string{log}); err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("got %v, want %q", err, want)
	}
}
