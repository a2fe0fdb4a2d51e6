package sandbox

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"podns/cni"
	"podns/cni/builtin"
	"podns/internal/failpoint"
	"podns/internal/final"
	"podns/netns"
)

// wiredName marks, in the run directory, that the pod's network is complete.
const wiredName = "wired"

// pinNetwork keeps the pod's network namespace under its own name. A group's may be
// unlinked or replaced at any time, and this is how the difference shows.
func (p *pod) pinNetwork() error {
	if _, err := netns.Inode(p.net()); !errors.Is(err, netns.ErrGone) {
		return err
	}
	if err := netns.Remove(p.net()); err != nil {
		return err
	}
	if p.record.GroupNetwork == "" {
		return netns.Create(p.net())
	}
	if _, err := netns.Inode(p.record.GroupNetwork); err != nil {
		return fmt.Errorf("join the group's network: %w", err)
	}
	return netns.Pin(p.record.GroupNetwork, p.net())
}

// wire completes the pod's network before its first task: eth0 if there is no group
// network, then the operator's chain, the extra networks and the sysctls.
func (p *pod) wire(ctx context.Context) error {
	if p.wired() {
		return nil
	}
	if err := p.pinNetwork(); err != nil {
		return err
	}
	failpoint.Hit("pod.network-pinned")
	if err := netns.Do(p.net(), netns.LoopbackUp); err != nil {
		return err
	}
	if p.record.GroupNetwork == "" {
		if _, err := p.m.network.Add(builtin.Attachment{ID: p.id, NetNS: p.net()}); err != nil {
			p.m.Count(CNIFailed)
			return fmt.Errorf("join the built-in network: %w", err)
		}
	}
	if err := p.attach(ctx); err != nil {
		p.m.Count(CNIFailed)
		return err
	}
	failpoint.Hit("pod.attached")
	if err := netns.Do(p.net(), func() error { return writeSysctls(netSysctls(p.record.Settings.Sysctl)) }); err != nil {
		return err
	}
	return os.WriteFile(p.inRun(wiredName), nil, 0o600)
}

func (d podDirs) wired() bool { return !missing(d.inRun(wiredName)) }

func (p *pod) attach(ctx context.Context) error {
	r := p.record
	var extra []cni.Network
	for _, network := range r.Settings.Networks {
		extra = append(extra, cni.Network(network))
	}
	return cni.Attach(ctx, p.m.CNI, cni.Pod{
		ID: p.id, NetNS: p.net(), StateDir: p.cni(), Ports: r.Ports,
		Args: map[string]string{"NOMAD_NAMESPACE": r.Namespace, "NOMAD_JOB_ID": r.Job, "NOMAD_GROUP_NAME": r.Group, "NOMAD_ALLOC_ID": p.id},
	}, extra)
}

// errStillAttached means that all of a pod is gone but what the operator's plugins hold.
var errStillAttached = errors.New("release networks")

// detach undoes attach.
func (p *pod) detach() error {
	defer failpoint.Hit("pod.detached")
	err := cni.Detach(context.Background(), p.cni(), p.net())
	if err != nil {
		p.m.Count(CNIFailed)
	}
	if errors.Is(err, cni.ErrAbandoned) {
		p.m.Log.Error("a plugin may still hold an address", "pod", p.id, "error", err)
		return nil
	}
	return err
}

// disconnect takes the pod off the built-in network.
func (p *pod) disconnect() error {
	defer failpoint.Hit("pod.disconnected")
	return p.m.network.DelIf(p.id, p.endsLease)
}

// netSysctls picks a pod's network sysctls. As in docker, any user may bind low
// ports and ping, since the namespace is the pod's own.
func netSysctls(stated map[string]string) map[string]string {
	all := map[string]string{
		"net.ipv4.ip_unprivileged_port_start": "0",
		"net.ipv4.ping_group_range":           "0 2147483647",
	}
	maps.Copy(all, stated)
	maps.DeleteFunc(all, func(key, _ string) bool { return !strings.HasPrefix(key, "net.") })
	return all
}

func writeSysctls(values map[string]string) error {
	for _, key := range slices.Sorted(maps.Keys(values)) {
		file, err := os.OpenFile(filepath.Join("/proc/sys", strings.ReplaceAll(key, ".", "/")), os.O_WRONLY, 0)
		if err == nil {
			_, err = file.WriteString(values[key])
			err = errors.Join(err, file.Close())
		}
		if err != nil {
			return final.Errorf("podns_sysctl %s=%s: %w: check that the name exists in a network namespace, and the value's range", key, values[key], err)
		}
	}
	return nil
}

// publish forwards the ports of all the pod's tasks but the one that is leaving, if any.
func (p *pod) publish(leaving *Task) error {
	var ports []cni.Port
	for _, t := range p.tasks {
		if t != leaving {
			ports = append(ports, t.record.Ports...)
		}
	}
	if err := p.m.network.SetPorts(p.id, ports); err != nil {
		return fmt.Errorf("publish ports: %w", err)
	}
	failpoint.Hit("pod.published")
	return nil
}

// checkPorts refuses an inner port that another task publishes: under docker each
// had a network to itself, and here one would get the other's traffic.
func (p *pod) checkPorts(t *Task, ports []cni.Port) error {
	for _, other := range p.tasks {
		for _, port := range ports {
			if other != t && slices.ContainsFunc(other.record.Ports, func(taken cni.Port) bool { return taken.PodPort == port.PodPort }) {
				return final.Errorf("tasks %q and %q both publish port %d of the pod's network, which they share: give one another \"to\" port, or move it to its own group",
					other.record.Name, t.record.Name, port.PodPort)
			}
		}
	}
	return nil
}

// addressEnv names the first address of each family on each interface.
func addressEnv(interfaces []cni.Interface) (env []string) {
	for _, link := range interfaces {
		name := strings.NewReplacer("-", "_", ".", "_").Replace(link.Name)
		if i := slices.IndexFunc(link.Addrs, func(p netip.Prefix) bool { return p.Addr().Is4() }); i >= 0 {
			env = append(env, "PODNS_IP_"+name+"="+link.Addrs[i].Addr().String())
		}
		if i := slices.IndexFunc(link.Addrs, func(p netip.Prefix) bool { return p.Addr().Is6() }); i >= 0 {
			env = append(env, "PODNS_IP6_"+name+"="+link.Addrs[i].Addr().String())
		}
	}
	return env
}

func describeInterfaces(interfaces []cni.Interface) string {
	var parts []string
	for _, link := range interfaces {
		words := []string{link.Name}
		for _, prefix := range link.Addrs {
			words = append(words, prefix.String())
		}
		parts = append(parts, strings.Join(words, " "))
	}
	return "Pod addresses: " + strings.Join(parts, ", ")
}
