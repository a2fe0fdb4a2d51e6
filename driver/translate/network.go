package translate

import (
	"cmp"
	"maps"
	"math"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"podns/cni"
	"podns/driver/config"
	"podns/driver/proto"
	"podns/internal/resolvconf"
	"podns/sandbox/spec"
)

func (t *translation) network() {
	switch mode := t.keys.NetworkMode; {
	case mode == "" || mode == "default":
		if t.Pod.GroupNetwork == "" && !t.hasImage() {
			t.Task.Net = spec.OnHost
		}
	case mode == "pod" || mode == "bridge" || t.namesSibling(mode):
	case mode == "host":
		t.Task.Net = spec.OnHost
	case mode == "none":
		t.Task.Net = spec.Private
	default:
		t.failf(`network_mode %q is not supported without Docker Engine: use "pod", "host" or "none"; for another network, name a CNI network in podns_networks`, mode)
	}

	// A group network is there for these even if this task leaves it.
	settings := t.Pod.Settings
	if t.Pod.GroupNetwork == "" && t.Task.Net == spec.OnHost && len(settings.Networks)+len(settings.Upstreams) > 0 {
		t.failf("podns_networks and podns_upstreams need a network of the pod's own: %s", ownNetworkRemedy)
	}
	t.AdvertiseIPv6 = t.keys.AdvertiseIPv6Address
	t.ports()
}

const ownNetworkRemedy = `give the group a network block with mode = "bridge", or set network_mode = "pod" in the task`

// namesSibling recognises docker's way of joining another task of the allocation.
func (t *translation) namesSibling(mode string) bool {
	return strings.HasPrefix(mode, "container:") && strings.HasSuffix(mode, "-"+t.nomad.GetAllocId())
}

func (t *translation) ports() {
	group := t.nomad.GetResources().GetPorts()
	for _, port := range group {
		t.Pod.Ports = append(t.Pod.Ports, forward(port.GetHostIp(), port.GetValue(), port.GetTo())...)
	}
	// On a group network Nomad forwards the ports, and docker too ignores these keys.
	if t.Pod.GroupNetwork != "" {
		return
	}
	t.PortMap = map[string]int32{}
	for label, inner := range t.keys.PortMap {
		if inner < 1 || inner > math.MaxUint16 {
			t.failf("port_map: %s = %d is not a port", label, inner)
		}
		t.PortMap[label] = int32(inner)
		t.env["NOMAD_PORT_"+strings.ReplaceAll(label, "-", "_")] = strconv.FormatInt(inner, 10)
	}

	for _, label := range slices.Compact(slices.Sorted(slices.Values(t.keys.Ports))) {
		i := slices.IndexFunc(group, func(port *proto.PortMapping) bool { return port.GetLabel() == label })
		if i < 0 {
			t.failf("ports: the group's network block has no port %q: add one, or correct the label", label)
			continue
		}
		t.Task.Ports = append(t.Task.Ports, forward(group[i].GetHostIp(), group[i].GetValue(), cmp.Or(t.PortMap[label], group[i].GetTo()))...)
	}
	if len(t.keys.Ports) > 0 {
		return
	}
	// The old task-level network block, all of whose ports are published.
	networks := t.nomad.GetResources().GetAllocatedResources().GetNetworks()
	for _, network := range networks {
		for _, port := range slices.Concat(network.GetReservedPorts(), network.GetDynamicPorts()) {
			t.Task.Ports = append(t.Task.Ports, forward(network.GetIp(), port.GetValue(), t.PortMap[port.GetLabel()])...)
		}
	}
	if len(networks) == 0 && len(t.PortMap) > 0 {
		t.failf(`port_map cannot map a group's ports: give each a "to" in the network block, and list them in ports = %q`, slices.Sorted(maps.Keys(t.PortMap)))
	}
}

func forward(hostIP string, hostPort, podPort int32) []cni.Port {
	if podPort <= 0 {
		podPort = hostPort
	}
	address, _ := netip.ParseAddr(hostIP) // none means every address
	port := cni.Port{HostIP: address, HostPort: uint16(hostPort), PodPort: uint16(podPort), Protocol: "tcp"}
	udp := port
	udp.Protocol = "udp"
	return []cni.Port{port, udp}
}

// names fills in what /etc/hosts and /etc/resolv.conf are made from.
func (t *translation) names() {
	for _, entry := range t.keys.ExtraHosts {
		name, address, _ := strings.Cut(entry, ":")
		if before, after, ok := strings.Cut(entry, "="); ok {
			name, address = before, after
		}
		address = strings.Trim(address, " []")
		if ip, err := netip.ParseAddr(address); (err != nil || ip.Zone() != "") && address != spec.HostGateway {
			t.failf("extra_hosts: %q is not name:address or name:host-gateway", entry)
			continue
		}
		// Docker passes the name through, so jobs list aliases in it.
		aliases := strings.FieldsFunc(name, func(r rune) bool { return r == ' ' })
		if len(aliases) == 0 {
			aliases = []string{name}
		}
		for _, alias := range aliases {
			t.check("extra_hosts", config.CheckDomainName(alias))
		}
		t.Task.ExtraHosts = append(t.Task.ExtraHosts, spec.Host{Name: strings.Join(aliases, " "), Address: address})
	}

	k := t.keys
	if dns := t.nomad.GetDns(); len(dns.GetServers())+len(dns.GetSearches())+len(dns.GetOptions()) > 0 {
		t.Task.DNS = &resolvconf.Task{Servers: dns.GetServers(), Searches: dns.GetSearches(), Options: dns.GetOptions()}
		if len(k.DNSServers)+len(k.DNSSearchDomains)+len(k.DNSOptions) > 0 {
			t.noticef("dns_servers, dns_search_domains and dns_options have no effect, as under docker: the network's dns block applies")
		}
	} else {
		t.Task.DNS = &resolvconf.Task{Searches: k.DNSSearchDomains, Options: k.DNSOptions}
		for _, server := range k.DNSServers {
			if _, err := netip.ParseAddr(server); err != nil {
				t.noticef("dns_servers: %q is not an IP address, and is skipped as under docker", server)
			} else {
				t.Task.DNS.Servers = append(t.Task.DNS.Servers, server)
			}
		}
	}
}
