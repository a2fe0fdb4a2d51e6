// Package cli holds end-to-end tests of the operator's commands, the metrics and the
// release packages. Run them with "make test-e2e E2E=./test/cli".
package cli
