package sandbox

import (
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"strings"

	"github.com/vishvananda/netlink"

	"podns/cni"
	"podns/internal/final"
	"podns/internal/resolvconf"
	"podns/netns"
	"podns/shim/api"
)

const loopbackHosts = `127.0.0.1	localhost
::1	localhost ip6-localhost ip6-loopback
fe00::	ip6-localnet
ff00::	ip6-mcastprefix
ff02::1	ip6-allnodes
ff02::2	ip6-allrouters
`

// addEtc gives a task its /etc/hostname, /etc/hosts and /etc/resolv.conf.
func (p *pod) addEtc(task *api.Task, spec *TaskSpec, hostname string, addrs []netip.Addr) error {
	hosts, err := p.hosts(spec, hostname, addrs)
	if err != nil {
		return err
	}
	root := &task.Container.Root
	root.Files = map[string]string{"/etc/hostname": hostname + "\n", "/etc/hosts": hosts}
	root.ReadonlyFiles = spec.ReadonlyRoot
	if spec.Net == InPod {
		task.DNS = &spec.DNS
		return nil
	}
	conf, err := resolvconf.Plain(spec.DNS, spec.Net == OnHost)
	if err != nil {
		return final.Mark(err)
	}
	root.Files["/etc/resolv.conf"] = string(conf)
	return nil
}

// hosts returns a task's /etc/hosts.
func (p *pod) hosts(task *TaskSpec, hostname string, addrs []netip.Addr) (string, error) {
	var file strings.Builder
	if task.Net == OnHost {
		own, err := os.ReadFile("/etc/hosts")
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return "", err
		}
		file.WriteString(strings.TrimSuffix(string(own), "\n") + "\n")
	} else {
		file.WriteString(loopbackHosts)
	}
	for _, host := range task.ExtraHosts {
		if host.Address == HostGateway {
			var err error
			if host.Address, err = p.gateway(task); err != nil {
				return "", final.Errorf("extra_hosts %s:%s: %w: give an address", host.Name, HostGateway, err)
			}
		}
		fmt.Fprintf(&file, "%s\t%s\n", host.Address, host.Name)
	}
	if hostsName, _ := os.Hostname(); len(addrs) == 0 && (task.Net != OnHost || hostname != hostsName) {
		addrs = []netip.Addr{netip.AddrFrom4([4]byte{127, 0, 1, 1})}
	}
	for _, addr := range addrs {
		fmt.Fprintf(&file, "%s\t%s\n", addr, hostname)
	}
	return file.String(), nil
}

// gateway is the address at which a task reaches its host.
func (p *pod) gateway(task *TaskSpec) (address string, err error) {
	if task.Net != InPod {
		return "127.0.0.1", nil
	}
	err = netns.Do(p.net(), func() error {
		routes, err := netlink.RouteList(nil, netlink.FAMILY_ALL) // IPv4 first
		for _, route := range routes {
			if route.Gw != nil && (route.Dst == nil || route.Dst.IP.IsUnspecified()) {
				address = route.Gw.String()
				return nil
			}
		}
		return errors.Join(errors.New("the pod has no default route"), err)
	})
	return address, err
}

// primaryAddrs are those of eth0, IPv4 first.
func primaryAddrs(interfaces []cni.Interface) (addrs []netip.Addr) {
	for _, link := range interfaces {
		if link.Name == cni.Primary {
			for _, prefix := range link.Addrs {
				addrs = append(addrs, prefix.Addr())
			}
		}
	}
	return addrs
}
