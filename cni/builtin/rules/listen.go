package rules

import (
	"context"
	"errors"
	"time"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// Listen signals once it is listening, and then whenever tables, chains or rules change,
// until ctx ends.
func Listen(ctx context.Context, changed chan<- struct{}) error {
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
