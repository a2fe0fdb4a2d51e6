package network

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/hashicorp/go-hclog"

	"podns/cni"
	"podns/cni/builtin"
	"podns/internal/failpoint"
	"podns/internal/final"
	"podns/netns"
	"podns/sandbox/spec"
)

// Node is what a node wires its pods to.
type Node struct {
	Builtin *builtin.Network
	CNI     cni.Config
	Log     hclog.Logger
	Failed  func() // hears of each ADD or DEL that fails
}

// Wire completes a network before its first task: eth0 if it is the pod's [Own], then
// the operator's chain, the extra networks and the sysctls.
func (node *Node) Wire(ctx context.Context, n Network) error {
	if n.Wired() {
		return nil
	}
	if err := n.Pin(); err != nil {
		return err
	}
	failpoint.Hit("pod.network-pinned")
	if err := netns.Do(n.Path(), netns.LoopbackUp); err != nil {
		return err
	}
	if err := node.attach(ctx, n); err != nil {
		node.Failed()
		return err
	}
	failpoint.Hit("pod.attached")
	if err := netns.Do(n.Path(), func() error { return writeSysctls(spec.NetSysctls(n.record.Settings.Sysctl)) }); err != nil {
		return err
	}
	return os.WriteFile(n.wiredMark(), nil, 0o600)
}

func (node *Node) attach(ctx context.Context, n Network) error {
	r := n.record
	if n.Kind == Own {
		if _, err := node.Builtin.Add(builtin.Attachment{ID: r.ID, NetNS: n.Path()}); err != nil {
			return fmt.Errorf("join the built-in network: %w", err)
		}
	}
	var extra []cni.Network
	for _, network := range r.Settings.Networks {
		extra = append(extra, cni.Network(network))
	}
	return cni.Attach(ctx, node.CNI, cni.Pod{
		ID: r.ID, NetNS: n.Path(), StateDir: n.files.CNI(), Ports: r.Ports,
		Args: map[string]string{"NOMAD_NAMESPACE": r.Namespace, "NOMAD_JOB_ID": r.Job, "NOMAD_GROUP_NAME": r.Group, "NOMAD_ALLOC_ID": r.ID},
	}, extra)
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

// Publish makes ports all that the node forwards to a pod's [Own] network.
func (node *Node) Publish(n Network, ports []cni.Port) error {
	if err := node.Builtin.SetPorts(n.record.ID, ports); err != nil {
		return fmt.Errorf("publish ports: %w", err)
	}
	failpoint.Hit("pod.published")
	return nil
}

// Detach has the operator's plugins release what they gave the pod.
func (node *Node) Detach(n Network) error {
	defer failpoint.Hit("pod.detached")
	err := cni.Detach(context.Background(), n.files.CNI(), n.Path())
	if err != nil {
		node.Failed()
	}
	if errors.Is(err, cni.ErrAbandoned) {
		node.Log.Error("a plugin may still hold an address", "pod", n.record.ID, "error", err)
		return nil
	}
	return err
}

// Disconnect takes the pod off the built-in network.
func (node *Node) Disconnect(n Network) error {
	defer failpoint.Hit("pod.disconnected")
	return node.Builtin.DelIf(n.record.ID, n.endsLease)
}

// endsLease reports whether a lease of the built-in network under the pod's id goes
// with the pod. Nomad's own does unless its namespace lives on: Nomad never repeats
// a DEL that failed.
func (n Network) endsLease(ours bool) bool {
	if n.Kind == Own {
		return ours // which tells even if the record was damaged
	}
	_, err := netns.Inode(n.record.GroupNetwork)
	return errors.Is(err, netns.ErrGone) || n.record.Abandoned() || n.stillLent()
}
