package discovery_test

import (
	"testing"

	"github.com/miekg/dns"

	"podns/shim/api"
	"podns/test/testenv"
)

func TestNamesOutliveATasksFirewall(t *testing.T) {
	agent, socket := newNode(t)
	agent.set("default", "web", "10.0.0.1:80")
	for _, script := range []string{
		"nft flush ruleset",
		"nft 'flush ruleset; add table inet mine; add chain inet mine in { type filter hook input priority 0; }' && nft list chain inet mine in",
		"nft flush table ip podns-dns || true",
		"nft delete table ip podns-dns || true",
		"nft 'add table ip podns-dns { flags dormant; }' || true",
		"iptables -t raw -A OUTPUT -j ACCEPT && iptables-save | iptables-restore && iptables -t raw -F",
	} {
		p := startPod(t, socket, api.Discovery{})
		p.run(t, "sh", "-c", script)
		for _, network := range []string{"udp", "tcp"} {
			if err := p.answers(network, resolverAddr, "web.default.service.nomad", dns.TypeA, "NOERROR 10.0.0.1"); err != nil {
				t.Errorf("after %s: %v", script, err)
			}
		}
	}
}

// The shims of earlier releases leave their table behind when they are killed.
func TestTableWithoutAnOwnerIsReplaced(t *testing.T) {
	agent, socket := newNode(t)
	agent.set("default", "web", "10.0.0.1:80")
	netNS := testenv.NetNS(t)
	testenv.Run(t, "nsenter", "--net="+netNS, "nft", `add table ip podns-dns
		add chain ip podns-dns output { type filter hook output priority raw; }
		add rule ip podns-dns output udp dport 53 udp dport set 66`)
	p := startPod(t, socket, api.Discovery{NetNS: netNS})
	testenv.Must(t, p.resolves("web.default.service.nomad", "NOERROR 10.0.0.1"))
	p.run(t, "nft", "flush", "ruleset")
	testenv.Must(t, p.resolves("web.default.service.nomad", "NOERROR 10.0.0.1"))
}
