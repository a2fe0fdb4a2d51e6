package rules

import (
	"errors"
	"fmt"
	"strings"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
)

// DiagnoseFirewalls looks for iptables chains that [OpenFirewalls] would change, or cannot read.
// It gives remedy for the first kind.
func (t *Table) DiagnoseFirewalls(remedy error) (found []error) {
	for _, f := range t.Firewalls() {
		switch commands, err := f.missing(t.bridge); {
		case errors.Is(err, errForeignChain) && !f.Legacy: // see DiagnoseForeignChains
		case err != nil:
			found = append(found, fmt.Errorf("the FORWARD chain may drop pods' traffic: %w: make sure that %s works", err, f))
		case len(commands) > 0:
			found = append(found, fmt.Errorf("the FORWARD chain of %s does not accept bridge %q: %w", f, t.bridge, remedy))
		}
	}
	return found
}

// DiagnoseForeignChains looks for native nftables firewalls, which podns does not edit.
func (t *Table) DiagnoseForeignChains() (found []error) {
	chains, err := t.conn.ListChains()
	if err != nil {
		return []error{fmt.Errorf("list nftables chains: %w: the built-in network needs root and a kernel with nf_tables", err)}
	}
	for _, c := range chains {
		routed := c.Table.Family == nftables.TableFamilyINet ||
			c.Table.Family == nftables.TableFamilyIPv4 || c.Table.Family == nftables.TableFamilyIPv6
		forward := routed && c.Hooknum != nil && *c.Hooknum == *nftables.ChainHookForward
		if forward && drops(c) && !t.mentionsBridge(c) && !managedByIptables(c, t.bridge) {
			found = append(found, fmt.Errorf(`chain %q of nftables table %q drops forwarded traffic: add the rules `+
				`'iifname %q accept' and 'oifname %q ct state established,related accept' and 'ct status dnat accept'`,
				c.Name, c.Table.Name, t.bridge, t.bridge))
		}
	}
	return found
}

func managedByIptables(c *nftables.Chain, bridge string) bool {
	if c.Table.Name != "filter" || c.Name != "FORWARD" || c.Table.Family == nftables.TableFamilyINet {
		return false
	}
	_, err := Firewall{IPv6: c.Table.Family == nftables.TableFamilyIPv6}.missing(bridge)
	return !errors.Is(err, errForeignChain)
}

// mentionsBridge reports whether the operator has a rule for the bridge in c.
func (t *Table) mentionsBridge(c *nftables.Chain) bool {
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
