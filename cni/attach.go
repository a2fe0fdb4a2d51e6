package cni

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/containernetworking/cni/pkg/types"

	"podns/internal/failpoint"
)

// Attach runs the chain on the pod's eth0, if it has one, and then adds the extra
// networks. After a failure it undoes what it did, whether or not ctx has ended.
//
// It starts by undoing an earlier Attach, so it can be repeated after a crash but
// must not be under running tasks.
func Attach(ctx context.Context, cfg Config, pod Pod, extra []Network) (err error) {
	if len(cfg.Chain) == 0 && len(extra) == 0 {
		return nil
	}
	// An old DEL that still fails stays in the record, and does not hold the pod up.
	detachErr := Detach(ctx, pod.StateDir, pod.NetNS)
	steps, err := load(pod.StateDir)
	if err != nil || ctx.Err() != nil {
		return errors.Join(err, context.Cause(ctx), detachErr)
	}

	ns, err := openNamespace(pod.NetNS)
	if err != nil {
		return err
	}
	defer ns.Close()
	networks, err := plan(cfg, pod, extra, ns)
	if err != nil {
		return err
	}
	if err := save(pod.StateDir, slices.Concat(steps, slices.Concat(networks...))); err != nil {
		return err
	}
	failpoint.Hit("cni.recorded")

	defer func() {
		if err != nil {
			err = withUndo(err, undo(context.WithoutCancel(ctx), pod.StateDir, pod.NetNS, steps))
		}
	}()
	for _, network := range networks {
		started, err := addNetwork(ctx, ns, network)
		steps = append(steps, network[:started]...)
		if err != nil {
			return err
		}
	}
	if err := save(pod.StateDir, steps); err != nil {
		return err
	}
	failpoint.Hit("cni.attached")
	return nil
}

// withUndo reports a failed undo by its text alone, so that it is the cause that
// decides whether the error is final.
func withUndo(cause, undoErr error) error {
	if undoErr == nil {
		return cause
	}
	return fmt.Errorf("%w; then, undoing it: %s", cause, undoErr.Error())
}

// plan checks the whole request and returns the steps of each network.
func plan(cfg Config, pod Pod, extra []Network, ns *namespace) ([][]step, error) {
	links, err := ns.linkNames()
	if err != nil {
		return nil, err
	}
	var wanted []Network
	if slices.Contains(links, Primary) {
		for _, name := range cfg.Chain {
			wanted = append(wanted, Network{Name: name, Interface: Primary})
		}
	}
	extra, err = NameInterfaces(extra, links)
	if err != nil {
		return nil, err
	}
	c, err := readCatalog(cfg)
	if err != nil {
		return nil, err
	}

	var networks [][]step
	for _, network := range append(wanted, extra...) {
		var steps []step
		list, err := c.find(network.Name)
		if err == nil {
			err = findPlugins(list, cfg.Path)
		}
		if err == nil {
			steps, err = newSteps(cfg, pod, list, network.Interface)
		}
		if err != nil {
			return nil, fmt.Errorf("network %q: %w", network.Name, err)
		}
		networks = append(networks, steps)
	}
	return networks, nil
}

// addNetwork runs the plugins of one network and returns how many it started.
func addNetwork(ctx context.Context, ns *namespace, steps []step) (started int, err error) {
	var result types.Result
	chained := steps[0].Interface == Primary
	if chained {
		if result, err = ns.describePrimary(); err != nil {
			return 0, err
		}
	}
	defaults, err := ns.defaultRoutes()
	if err != nil {
		return 0, err
	}
	for i := range steps {
		if result, err = steps[i].add(ctx, ns.path, result); err != nil {
			return i + 1, err
		}
		failpoint.Hit("cni.added")
	}
	for i := range steps {
		if err := steps[i].setResult(result); err != nil {
			return len(steps), fmt.Errorf("keep the result of network %q: %w", steps[i].Network, err)
		}
	}
	if !chained {
		err = ns.restoreDefaultRoutes(defaults)
	}
	return len(steps), err
}
