// Skips prints the tests that were skipped, and fails unless each is on a list.
//
//	go run ./test/skips LIST RUN.json...
//
// Each RUN.json is the output of "go test -json". A line of LIST has the name of a run, a
// test, and the reason why that run may skip it.
package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
)

func main() {
	if len(os.Args) < 3 {
		fmt.Fprintln(os.Stderr, "usage: skips LIST RUN.json...")
		os.Exit(2)
	}
	if err := check(os.Stdout, os.Args[1], os.Args[2:]); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

// skip is a test that one run left out.
type skip struct{ run, test string }

func check(out io.Writer, list string, logs []string) error {
	reasons, err := readList(list)
	if err != nil {
		return err
	}
	var problems error
	for _, log := range logs {
		passed, skipped, err := readLog(log)
		if err != nil {
			problems = errors.Join(problems, err)
			continue
		}
		run := strings.TrimSuffix(filepath.Base(log), ".json")
		fmt.Fprintf(out, "%s: %d passed, %d skipped\n", run, passed, len(skipped))
		for _, test := range skipped {
			reason, listed := reasons[skip{run, test}]
			if !listed {
				reason = "NOT LISTED"
				problems = errors.Join(problems, fmt.Errorf("%s skipped %s: make it run, or add it to %s with the reason", run, test, list))
			}
			fmt.Fprintf(out, "    %s: %s\n", test, reason)
		}
	}
	return problems
}

func readList(path string) (map[skip]string, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	reasons := map[skip]string{}
	for i, line := range strings.Split(string(text), "\n") {
		switch words := strings.Fields(line); {
		case len(words) == 0 || strings.HasPrefix(words[0], "#"):
		case len(words) < 3:
			return nil, fmt.Errorf("%s:%d: want a run, a test and a reason", path, i+1)
		default:
			reasons[skip{words[0], words[1]}] = strings.Join(words[2:], " ")
		}
	}
	return reasons, nil
}
