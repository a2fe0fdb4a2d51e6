package builtin

import (
	"context"
	"fmt"
	"os"
	"sync"
	"time"

	"podns/cni/builtin/link"
	"podns/cni/builtin/rules"
)

const (
	// settle lets a firewall finish its reload, and bounds the work when rules churn.
	settle = 500 * time.Millisecond
	// pollInterval is for legacy iptables, which sends no events, and for retries.
	pollInterval = 3 * time.Second
)

// Watch puts back what a firewall reload takes away, for every bridge in use on the
// node, until ctx ends. It tells log of each repair and failure, in one line.
func (n *Network) Watch(ctx context.Context, log func(message string)) {
	changed := make(chan struct{}, 1)
	var listener sync.WaitGroup
	defer listener.Wait()
	listener.Go(func() {
		if err := rules.Listen(ctx, changed); ctx.Err() == nil {
			log(fmt.Sprintf("cannot watch nftables, so flushed rules will return only with the next pod: %v", err))
		}
	})

	poll := time.NewTicker(pollInterval)
	defer poll.Stop()
	var (
		legacy  rules.LegacyShape
		failure string
		acted   bool // so legacy may be out of date, and a flush could restore it unseen
	)
	for {
		select {
		case <-ctx.Done():
			return
		case <-changed:
		case <-poll.C:
			if !acted && failure == "" && rules.ReadLegacyShape() == legacy {
				continue
			}
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(settle):
		}
		legacy, acted = rules.ReadLegacyShape(), false
		report := func(message string) {
			acted = true
			log(message)
		}
		if err := eachBridge(func(b *bridge) error { return b.repair(report) }); err == nil {
			failure = ""
		} else if failure != err.Error() {
			failure = err.Error()
			log("cannot repair the built-in network: " + failure)
		}
	}
}

func (b *bridge) repair(log func(string)) error {
	if !b.setup.ready() {
		return nil
	}
	leases, err := b.leases.All()
	if err != nil {
		return err
	}
	if fault := b.checkAll(leases); fault != nil {
		if len(leases) == 0 && link.IsNotFound(fault) {
			if err := b.forget(); err != nil {
				return err
			}
			log(fmt.Sprintf("forgot bridge %q, which has no pods and was deleted", b.name))
			return nil
		}
		if err := b.setUp(b.setup.Settings); err != nil {
			return err
		}
		log(fmt.Sprintf("repaired bridge %q: %v", b.name, fault))
		return nil
	}
	changed, err := rules.OpenFirewalls(b.rules.Firewalls(), b.name)
	if changed && err == nil {
		log(fmt.Sprintf("let bridge %q through iptables' FORWARD chain", b.name))
	}
	return err
}

// forget leaves a deleted bridge's subnets to another. The next Add starts afresh.
func (b *bridge) forget() error {
	if err := b.rules.Delete(); err != nil {
		return err
	}
	return os.Remove(setupPath(b.name))
}
