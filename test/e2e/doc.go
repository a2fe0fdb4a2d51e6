// Package e2e tests podns as its users meet it: through jobs on a real Nomad.
// Run it with "make test-e2e".
package e2e
