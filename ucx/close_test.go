package ucx

import (
	"io"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ucs"
)

func TestCloseDeliversAllWhileALongMessageComesIn(t *testing.T) {
	for name, connect := range ways {
		t.Run(name, func(t *testing.T) {
			a, b := newWorker(t, Config{}), newWorker(t, Config{})
			closing, other := connect(t, a, b)
			ctx, long, stream := patience(t), make([]byte, 32<<20), random(1<<20, 1)
			_, err := closing.Write(stream)
			require.NoError(t, err)
			ended := make(chan struct{})
			go func() {
				_ = other.Send(ctx, 1, long) // which the Close may cut short
				ended <- struct{}{}
			}()
			go func() {
				_, _ = a.Recv(ctx, 1, ExactTag, make([]byte, len(long))) // likewise
				ended <- struct{}{}
			}()
			for start := time.Now(); closing.asking.Load() == 0 && time.Since(start) < time.Second; {
				time.Sleep(50 * time.Microsecond)
			}
			require.NoError(t, closing.Close())
			got, err := io.ReadAll(other)
			require.NoError(t, err)
			require.True(t, string(stream) == string(got))
			<-ended
			<-ended
		})
	}
}

func TestAConnectionThatFailsDoesNotEndItsStreamInGoodOrder(t *testing.T) {
	t.Parallel()
	x, y := byListener(t, newWorker(t, Config{}), newWorker(t, Config{}))
	closeQueuePairs := func() {
		select {
		case <-y.Done():
		case <-briefly(t).Done():
		}
	}
	x.mu.Lock()
	x.owned = slices.Insert(x.owned, 1, closeQueuePairs) // between the two sockets
	x.mu.Unlock()
	x.abort(ucs.ErrDevice)
	_, err := io.ReadAll(y)
	require.ErrorIs(t, err, ucs.ErrPeerFailed)
	require.NotErrorIs(t, err, io.EOF)
}
