// Package dns tests how pods find services and resolve other names on a real Nomad.
// Run it with "make test-e2e".
package dns
