//go:build e2e

package dns

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"podns/test/cluster"
	"podns/test/testenv"
)

// instances is a group that registers a service many times, each on a port of its
// own. If address is not nil, it replaces the node's.
func instances(name string, count int, address func(i int) string) cluster.Group {
	var ports, services strings.Builder
	for i := range count {
		fmt.Fprintf(&ports, "port \"p%d\" {}\n", i)
		fmt.Fprintf(&services, "service {\nname = %q\nprovider = \"nomad\"\nport = \"p%d\"\n", name, i)
		if address != nil {
			fmt.Fprintf(&services, "address = %q\n", address(i))
		}
		services.WriteString("}\n")
	}
	group := client(nil)
	group.Mode, group.HCL = "", "network {\n"+ports.String()+"}\n"+services.String()
	return group
}

func (p pair) resolversAgree(t *testing.T) {
	var ports, addresses []string
	for _, node := range []*cluster.Node{p.near, p.far} {
		for _, port := range run(t, node, "Research", instances("fleet", 100, nil)).Info(t).AllocatedResources.Shared.Ports {
			ports = append(ports, fmt.Sprint(port.Value))
		}
	}
	run(t, p.far, "Research", instances("spread", 200, func(i int) string {
		addresses = append(addresses, fmt.Sprint("198.19.0.", i+1))
		return addresses[i]
	}))

	pod := run(t, p.near, "default", client(nil))
	self, err := os.Executable()
	testenv.Must(t, err)
	testenv.Run(t, "cp", self, pod.Path("alloc/"+goLookup))
	testenv.Run(t, "musl-gcc", "-static", "-o", pod.Path("alloc/musl-lookup"), cluster.Path("shim/discovery/testdata/lookup.c"))

	output := func(script string) []string {
		return slices.Sorted(slices.Values(strings.Fields(pod.Sh(t, "main", script))))
	}
	want := func(script string, want []string) {
		t.Helper()
		if got := output(script); !slices.Equal(got, slices.Sorted(slices.Values(want))) {
			t.Errorf("%s: got %q, want %q", script, got, want)
		}
	}
	for _, service := range []string{"fleet", "spread"} {
		waitOutput(t, pod, "dig +short SRV "+service+".research.service.nomad | wc -l", "200")
	}

	const musl = "/alloc/musl-lookup %s"
	clients := []string{address("%s"), "/alloc/" + goLookup + " %s", "dig +search +short %s", "dig +search +short +tcp %s", "dig +search +short +noedns %s"}
	for _, command := range append(clients, musl) {
		want(fmt.Sprintf(command, "fleet.research"), []string{p.near.Addr, p.far.Addr})
	}
	for _, command := range clients {
		want(fmt.Sprintf(command, "spread.research"), addresses)
	}
	want("/alloc/"+goLookup+" _fleet._tcp.research.service.nomad.", ports)
	want("dig +short SRV _fleet._tcp.research.service.nomad | cut -d ' ' -f 3", ports)

	// Before 1.2.4 musl has no DNS over TCP, and takes the addresses that 512 bytes hold.
	some := output(fmt.Sprintf(musl, "spread.research"))
	if len(some) < 25 || slices.ContainsFunc(some, func(a string) bool { return !slices.Contains(addresses, a) }) {
		t.Errorf("musl found %q", some)
	}
}
