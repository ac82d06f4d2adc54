package poller

import (
	"os"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/testenv"
)

func newPoller(t *testing.T) *Poller {
	testenv.CheckLeaks(t)
	p, err := New()
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, p.Close()) })
	return p
}

// sleepsThrough checks that p sleeps until event, but for a few early returns.
func sleepsThrough(t *testing.T, p *Poller, event func()) {
	var happened atomic.Bool
	time.AfterFunc(20*time.Millisecond, func() {
		happened.Store(true)
		event()
	})
	for returns := 0; !happened.Load(); returns++ {
		require.Less(t, returns, 5)
		require.NoError(t, p.Sleep())
	}
}

func TestSleepEndsWhileADescriptorIsReadable(t *testing.T) {
	p := newPoller(t)
	r, w, err := os.Pipe()
	require.NoError(t, err)
	defer func() { _, _ = r.Close(), w.Close() }()
	require.NoError(t, p.Add(int(r.Fd())))
	sleepsThrough(t, p, func() { _, _ = w.WriteString("x") })
	for range 3 {
		require.NoError(t, p.Sleep())
	}

	require.NoError(t, p.Remove(int(r.Fd())))
	require.Error(t, p.Remove(int(r.Fd())))
	sleepsThrough(t, p, p.Wake)
}

func TestNoWakeIsLost(t *testing.T) {
	const rounds = 20_000
	players := [2]*Poller{newPoller(t), newPoller(t)}
	var turn atomic.Int64
	play := func(side int64) (err error) {
		for next := side; next < rounds && err == nil; next += 2 {
			for turn.Load() != next && err == nil {
				err = players[side].Sleep()
			}
			turn.Add(1)
			players[1-side].Wake()
		}
		return err
	}
	other := make(chan error)
	go func() { other <- play(1) }()
	require.NoError(t, play(0))
	require.NoError(t, <-other)
}

func TestClosedPollerRefusesSleep(t *testing.T) {
	p, err := New()
	require.NoError(t, err)
	require.NoError(t, p.Close())
	p.Wake()
	require.Error(t, p.Sleep())
}
