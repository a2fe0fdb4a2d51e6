// Package docker tests, on real Nomad, that a docker task runs under podns when only
// its driver is changed. Run it with "make test-e2e".
package docker
