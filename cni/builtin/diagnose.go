package builtin

import (
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
)

// Diagnose returns all that keeps, or will keep, the network from working, each with
// its remedy. It changes neither links nor rules.
func (n *Network) Diagnose() []error {
	if err := n.settings.Validate(); err != nil {
		return []error{err}
	}
	var found findings
	found.add(checkOverlap(n.settings))
	found.add(diagnoseForeignChains(n.settings.Bridge, &found))
	found.add(eachBridge(func(b *bridge) error { return b.diagnose(&found) }))
	return found
}

type findings []error

func (f *findings) add(err error) {
	if err != nil {
		*f = append(*f, err)
	}
}

// diagnoseForeignChains looks for native nftables firewalls, which podns does not edit.
func diagnoseForeignChains(bridge string, found *findings) error {
	t, err := openTable(bridge)
	if err != nil {
		return err
	}
	defer t.close()
	chains, err := t.conn.ListChains()
	if err != nil {
		return fmt.Errorf("list nftables chains: %w: the built-in network needs root and a kernel with nf_tables", err)
	}
	for _, c := range chains {
		routed := c.Table.Family == nftables.TableFamilyINet ||
			c.Table.Family == nftables.TableFamilyIPv4 || c.Table.Family == nftables.TableFamilyIPv6
		forward := routed && c.Hooknum != nil && *c.Hooknum == *nftables.ChainHookForward
		if forward && drops(c) && !t.mentionsBridge(c) && !managedByIptables(c, bridge) {
			found.add(fmt.Errorf(`chain %q of nftables table %q drops forwarded traffic: add the rules `+
				`'iifname %q accept' and 'oifname %q ct state established,related accept' and 'ct status dnat accept'`,
				c.Name, c.Table.Name, bridge, bridge))
		}
	}
	return nil
}

func managedByIptables(c *nftables.Chain, bridge string) bool {
	if c.Table.Name != "filter" || c.Name != "FORWARD" || c.Table.Family == nftables.TableFamilyINet {
		return false
	}
	_, err := firewall{IPv6: c.Table.Family == nftables.TableFamilyIPv6}.missing(bridge)
	return !errors.Is(err, errForeignChain)
}

func (b *bridge) diagnose(found *findings) error {
	if !b.ready() {
		return nil
	}
	leases, err := b.leases()
	if err != nil {
		return err
	}
	const remedy = "restart Nomad, since the driver repairs this when it starts, and after a firewall reload"
	if err := b.checkAll(leases); err != nil {
		found.add(fmt.Errorf("bridge %q: %w: %s; look for what undoes it", b.name, err, remedy))
	}
	for _, f := range b.table.firewalls() {
		switch commands, err := f.missing(b.name); {
		case errors.Is(err, errForeignChain) && !f.Legacy: // see diagnoseForeignChains
		case err != nil:
			found.add(fmt.Errorf("the FORWARD chain may drop pods' traffic: %w: make sure that %s works", err, f))
		case len(commands) > 0:
			found.add(fmt.Errorf("the FORWARD chain of %s does not accept bridge %q: %s", f, b.name, remedy))
		}
	}

	var dead []string
	for _, l := range leases {
		if b.dead(l) {
			dead = append(dead, l.ID)
		}
	}
	if len(dead) > 0 {
		found.add(fmt.Errorf(`bridge %q has leases of pods that are gone (%s): run "nomad system gc"; `+
			`those that stay give way when their address or port is needed`, b.name, strings.Join(dead, ", ")))
	}
	live := len(leases) - len(dead)
	if live >= b.setup.Settings.capacity() {
		found.add(fmt.Errorf("subnet %v is full with %d pods: set a larger one in network.subnets", b.setup.Settings.Subnets, live))
	}
	// The host knows each pod and each pod the host, in one table for all namespaces.
	if limit, err := strconv.Atoi(sysctl("ipv4/neigh/default/gc_thresh3")); err == nil && 3*live > limit {
		found.add(fmt.Errorf("%d pods may overflow the neighbour table of %d entries: raise sysctl net.ipv4.neigh.default.gc_thresh3", live, limit))
	}
	return nil
}

// mentionsBridge reports whether the operator has a rule for the bridge in c.
func (t *table) mentionsBridge(c *nftables.Chain) bool {
	rules, _ := t.conn.GetRules(c.Table, c) // unreadable rules count as none
	for _, r := range rules {
		for _, e := range r.Exprs {
			if test, ok := e.(*expr.Cmp); ok && strings.TrimRight(string(test.Data), "\x00") == t.bridge {
				return true
			}
		}
	}
	return false
}
