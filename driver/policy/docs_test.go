package policy

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"podns/driver/schema"
)

func securityPage(t *testing.T) string {
	t.Helper()
	page, err := os.ReadFile("../../docs/security.md")
	if err != nil {
		t.Fatal(err)
	}
	return string(page)
}

// The page names a test as directory.TestName, or alone if it is in test/security.
func TestSecurityPageNamesTestsThatExist(t *testing.T) {
	names := regexp.MustCompile("`(?:([a-z0-9/]+)\\.)?((?:Test|Fuzz)\\w+)`").FindAllStringSubmatch(securityPage(t), -1)
	if len(names) == 0 {
		t.Fatal("the page names no test")
	}
	for _, name := range names {
		dir, found := name[1], false
		if dir == "" {
			dir = "test/security"
		}
		files, _ := filepath.Glob(filepath.Join("../..", dir, "*_test.go"))
		for _, file := range files {
			source, err := os.ReadFile(file)
			if err != nil {
				t.Fatal(err)
			}
			found = found || strings.Contains(string(source), "\nfunc "+name[2]+"(")
		}
		if !found {
			t.Errorf("%s has no %s", dir, name[2])
		}
	}
}

func TestSecurityPageWeighsEveryGrant(t *testing.T) {
	page := securityPage(t)
	for _, key := range schema.Keys[Grant]() {
		if !strings.Contains(page, "`"+key+"`") {
			t.Errorf("the page does not mention %s", key)
		}
	}
}
