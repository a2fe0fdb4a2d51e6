package doctor

import (
	"bytes"
	"context"
	"net/netip"
	"os/exec"
	"slices"

	"podns/cli/command"
	"podns/cni"
	"podns/cni/podnet"
	"podns/sandbox/inspect"
)

// nomadBridge looks for pods in mode "bridge" whose rules were flushed. The reference
// plugins write them once, and nothing puts them back.
func (e *exam) nomadBridge(ctx context.Context) {
	pods := e.podsOnNomadBridge()
	if len(pods) == 0 {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	rules, err := exec.CommandContext(ctx, "iptables", "-w", "-t", "nat", "-S").Output()
	if err != nil { // then the plugins have not used it either
		return
	}
	for _, pod := range e.podsOnNomadBridge() { // but for those that have stopped meanwhile
		listed := slices.ContainsFunc(pods, func(p inspect.Pod) bool { return p.ID == pod.ID })
		if listed && !bytes.Contains(rules, []byte(pod.ID)) { // the rules' comments have it
			e.notef(command.Fail, `pod %s of job %q is on Nomad's bridge and has lost its iptables rules, as after a flush, so its ports `+
				`are dead and it reaches nothing beyond the node: replace it with "nomad alloc stop %.8[1]s"; mode "cni/podns" survives a flush`, pod.ID, pod.Job)
		}
	}
}

// podsOnNomadBridge lists those with a running task.
func (e *exam) podsOnNomadBridge() []inspect.Pod {
	subnet, err := netip.ParsePrefix(e.agent.BridgeSubnet)
	if err != nil || slices.ContainsFunc(e.plugin.Network.Subnets, subnet.Overlaps) {
		return nil
	}
	onBridge := func(link cni.Interface) bool {
		return link.Name == podnet.Primary && slices.ContainsFunc(link.Addrs, func(addr netip.Prefix) bool { return addr.Masked() == subnet.Masked() })
	}
	running := func(t inspect.Task) bool { return t.Status == inspect.Running }
	pods, _ := inspect.Pods(command.Dirs(e.plugin)) // the check for leftovers reports that
	return slices.DeleteFunc(pods, func(p inspect.Pod) bool {
		return !slices.ContainsFunc(p.Interfaces, onBridge) || !slices.ContainsFunc(p.Tasks, running)
	})
}
