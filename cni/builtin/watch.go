package builtin

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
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
		if err := listen(ctx, changed); ctx.Err() == nil {
			log(fmt.Sprintf("cannot watch nftables, so flushed rules will return only with the next pod: %v", err))
		}
	})

	poll := time.NewTicker(pollInterval)
	defer poll.Stop()
	var (
		legacy  legacyShape
		failure string
		acted   bool // so legacy may be out of date, and a flush could restore it unseen
	)
	for {
		select {
		case <-ctx.Done():
			return
		case <-changed:
		case <-poll.C:
			if !acted && failure == "" && readLegacyShape() == legacy {
				continue
			}
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(settle):
		}
		legacy, acted = readLegacyShape(), false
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

// listen signals once it is listening, and then whenever tables, chains or rules change.
func listen(ctx context.Context, changed chan<- struct{}) error {
	conn, err := netlink.Dial(unix.NETLINK_NETFILTER, &netlink.Config{Groups: 1 << (unix.NFNLGRP_NFTABLES - 1)})
	if err != nil {
		return err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.SetReadDeadline(time.Unix(1, 0)) })()
	for signal := true; ; {
		if signal {
			select {
			case changed <- struct{}{}:
			default:
			}
		}
		messages, err := conn.Receive()
		signal = errors.Is(err, unix.ENOBUFS) // events were lost
		if err != nil && !signal {
			return err
		}
		for _, m := range messages {
			switch m.Header.Type & 0xff {
			case unix.NFT_MSG_NEWSETELEM, unix.NFT_MSG_DELSETELEM, unix.NFT_MSG_NEWGEN: // pods come and go
			default:
				signal = true
			}
		}
	}
}

// ready reports whether the bridge has been set up. If not, that is for Add to do.
func (b *bridge) ready() bool { return b.setup.Settings.Bridge != "" }

// checkAll is [bridge.checkHost] and, at a cost that grows with them, every pod's ports.
func (b *bridge) checkAll(leases []*lease) error {
	if err := b.checkHost(); err != nil {
		return err
	}
	return b.table.checkPorts(leases)
}

func (b *bridge) repair(log func(string)) error {
	if !b.ready() {
		return nil
	}
	leases, err := b.leases()
	if err != nil {
		return err
	}
	if fault := b.checkAll(leases); fault != nil {
		if len(leases) == 0 && isNotFound(fault) {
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
	changed, err := openFirewalls(b.table.firewalls(), b.name)
	if changed && err == nil {
		log(fmt.Sprintf("let bridge %q through iptables' FORWARD chain", b.name))
	}
	return err
}

// forget leaves a deleted bridge's subnets to another. The next Add starts afresh.
func (b *bridge) forget() error {
	b.table.conn.AddTable(b.table.Table) // since deleting a missing one is an error
	b.table.conn.DelTable(b.table.Table)
	if err := b.table.commit(); err != nil {
		return fmt.Errorf("delete nftables table %q: %w", b.table.Name, err)
	}
	return os.Remove(b.path("bridge.json"))
}
