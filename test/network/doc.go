// Package network tests CNI chains, extra networks and the built-in network on a
// real Nomad. Run it with "make test-e2e".
package network
