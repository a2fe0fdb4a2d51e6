// Package accept serves a listener that untrusted clients can flood.
package accept

import (
	"context"
	"errors"
	"net"
	"sync"
	"time"
)

// errorPause keeps a lasting failure, such as a lack of descriptors, from spinning.
const errorPause = 100 * time.Millisecond

// Serve hands each connection to handle, which must close it, as slots allow: others
// wait their turn. When ctx ends, it closes the listener and waits for the handlers.
func Serve(ctx context.Context, listener net.Listener, slots Slots, handle func(net.Conn)) {
	var handlers sync.WaitGroup
	defer handlers.Wait()
	context.AfterFunc(ctx, func() { listener.Close() })
	for {
		conn, err := listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil {
			time.Sleep(errorPause)
			continue
		}
		pool := slots.take(ctx)
		if pool == nil {
			conn.Close()
			return
		}
		handlers.Go(func() {
			defer func() { <-pool }()
			handle(conn)
		})
	}
}
