// Package vm holds the test that "make test-vm" runs on cgroup v2, beside the scripts
// that boot its small guest. On a machine with cgroup v2, "make test-e2e" runs it too.
package vm
