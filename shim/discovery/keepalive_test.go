package discovery

import (
	"errors"
	"io"
	"net"
	"testing"
	"testing/synctest"
	"time"

	"podns/test/testenv"
)

func TestOnlyAConnectionClosedBothWaysRunsOutOfTime(t *testing.T) {
	listener, err := net.ListenTCP("tcp4", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	testenv.Must(t, err)
	defer listener.Close()
	client, err := net.DialTCP("tcp4", nil, listener.Addr().(*net.TCPAddr))
	testenv.Must(t, err)
	defer client.Close()
	accepted, err := listener.AcceptTCP()
	testenv.Must(t, errors.Join(err, client.CloseWrite()))
	defer accepted.Close()
	_, err = io.ReadAll(accepted)
	testenv.Must(t, err)

	synctest.Test(t, func(t *testing.T) {
		ctx, stop := whileConnected(t.Context(), accepted)
		defer stop()
		endsWithin := func(probes time.Duration) bool {
			time.Sleep(probes * probeInterval) // on synctest's clock
			synctest.Wait()
			return ctx.Err() != nil
		}
		if endsWithin(100) {
			t.Fatal("a half-closed client was given up")
		}
		testenv.Must(t, accepted.CloseWrite())
		if endsWithin(drainProbes) {
			t.Fatal("the instance had no time to take the last data")
		}
		if !endsWithin(1) {
			t.Fatal("a connection that is closed both ways is kept")
		}
	})
}
