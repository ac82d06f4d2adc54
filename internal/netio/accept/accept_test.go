package accept

import (
	"context"
	"errors"
	"net"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

// A scripted listener answers Accept with each error that it is sent.
type scripted struct {
	net.Listener
	answers chan error
}

func (l scripted) Accept() (net.Conn, error) { return nil, <-l.answers }

func TestOnlyTheSilentMakeRoomAndFailuresAreRetried(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const silent, waiting = 2, 3
		l := scripted{answers: make(chan error, MaxStrangers+waiting+1)}
		l.answers <- syscall.EMFILE
		for range MaxStrangers + waiting {
			l.answers <- nil
		}
		var served, evicted atomic.Int32
		failures := make(chan error, 1)
		go Loop(t.Context(), l, func(ctx context.Context, _ net.Conn, heard func()) {
			if served.Add(1) > silent {
				heard()
			}
			<-ctx.Done()
			if errors.Is(context.Cause(ctx), errCrowdedOut) {
				evicted.Add(1)
			}
		}, func(err error) { failures <- err })
		time.Sleep(SilenceAllowed / 2)
		require.ErrorIs(t, <-failures, syscall.EMFILE)
		require.EqualValues(t, MaxStrangers, served.Load())

		time.Sleep(10 * SilenceAllowed)
		require.EqualValues(t, silent, evicted.Load())
		require.EqualValues(t, MaxStrangers+silent, served.Load())
		t.Cleanup(func() { time.Sleep(2 * Pause) })
	})
}
