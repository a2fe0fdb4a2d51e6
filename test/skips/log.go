package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
)

// event is a line of "go test -json". Test is empty for the package as a whole.
type event struct{ Action, Package, Test string }

// readLog names each skipped test as PACKAGE.TEST. A package that has test files and ran
// no test, as when a pattern matches nothing, counts as skipped under its own name.
func readLog(path string) (passed int, skipped []string, err error) {
	file, err := os.Open(path)
	if err != nil {
		return 0, nil, err
	}
	defer file.Close()
	began := map[string]bool{}
	for events := json.NewDecoder(file); ; {
		var e event
		if err := events.Decode(&e); errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return 0, nil, fmt.Errorf("read %q: %w", path, err)
		}
		switch {
		case e.Test == "":
			if e.Action == "pass" && !began[e.Package] {
				skipped = append(skipped, e.Package)
			}
		case e.Action == "run":
			began[e.Package] = true
		case e.Action == "pass":
			passed++
		case e.Action == "skip":
			skipped = append(skipped, e.Package+"."+e.Test)
		}
	}
	if len(began) == 0 {
		return 0, nil, fmt.Errorf("read %q: no test ran", path)
	}
	slices.Sort(skipped)
	return passed, skipped, nil
}
