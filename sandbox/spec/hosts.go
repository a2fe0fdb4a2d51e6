package spec

import (
	"fmt"
	"net/netip"
	"strings"

	"podns/cni"
)

const loopbackHosts = `127.0.0.1	localhost
::1	localhost ip6-localhost ip6-loopback
fe00::	ip6-localnet
ff00::	ip6-mcastprefix
ff02::1	ip6-allnodes
ff02::2	ip6-allrouters
`

// hosts returns a task's /etc/hosts.
func (s Site) hosts(task *Task, hostname string) string {
	var file strings.Builder
	if task.Net != OnHost {
		file.WriteString(loopbackHosts)
	}
	for _, host := range task.ExtraHosts {
		if host.Address == HostGateway {
			host.Address = s.Gateway
		}
		fmt.Fprintf(&file, "%s\t%s\n", host.Address, host.Name)
	}
	// The first line with a name wins, and as under docker the job's overrule the node's.
	if task.Net == OnHost {
		file.WriteString(strings.TrimSuffix(s.NodeHosts, "\n") + "\n")
	}
	addrs := PrimaryAddrs(s.Interfaces)
	if len(addrs) == 0 && (task.Net != OnHost || hostname != s.NodeName) {
		addrs = []netip.Addr{netip.AddrFrom4([4]byte{127, 0, 1, 1})}
	}
	if short, _, dotted := strings.Cut(hostname, "."); dotted {
		hostname += " " + short
	}
	for _, addr := range addrs {
		fmt.Fprintf(&file, "%s\t%s\n", addr, hostname)
	}
	return file.String()
}

// PrimaryAddrs are those of eth0, IPv4 first.
func PrimaryAddrs(interfaces []cni.Interface) (addrs []netip.Addr) {
	for _, link := range interfaces {
		if link.Name == cni.Primary {
			for _, prefix := range link.Addrs {
				addrs = append(addrs, prefix.Addr())
			}
		}
	}
	return addrs
}
