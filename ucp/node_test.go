package ucp_test

import (
	"bytes"
	"context"
	"errors"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ucp"
	"github.com/gouct/gouct/ucp/internal/testbed"
	"github.com/gouct/gouct/ucs"
)

func TestConnectionsOnSeveralWorkersShareMemoryAndKeys(t *testing.T) {
	testbed.Each(t, func(t *testing.T, bed testbed.Bed) {
		const count, size = 5, 300_000
		ctx, config := testbed.Context(t), on(bed, ucp.Config{Workers: 3})
		d, l := &ucp.Dialer{Config: config}, listen(t, config)
		early, err := l.Allocate(size, ucp.RemoteRead) // before most workers exist
		require.NoError(t, err)
		want := bytes.Clone(testbed.Fill(early.Bytes(), 1))
		clients, servers := make([]*ucp.Conn, count), make([]*ucp.Conn, count)
		for i := range count {
			clients[i], servers[i] = connect(t, d, l)
		}
		workers := map[string]int{"shm": 3, "tcp": 3, "rc_mlx5": 1, "ud_mlx5": 1}[bed.Transport.Name()]
		require.Equal(t, [2]int{workers, workers}, [2]int{ucp.WorkersOf(clients), ucp.WorkersOf(servers)})
		late, err := l.Register(make([]byte, count*size), ucp.RemoteAll)
		require.NoError(t, err)
		key, err := servers[1].Share(ctx, late)
		require.NoError(t, err)

		var wg sync.WaitGroup
		for i, c := range clients {
			wg.Go(func() { assert.NoError(t, servers[i].Send(ctx, 1, early.Bytes())) })
			wg.Go(func() {
				_, got, err := c.RecvNew(ctx, 1, ucp.ExactTag, size)
				assert.NoError(t, err)
				assert.True(t, bytes.Equal(want, got))
				assert.EqualValues(t, 1, c.Counters().Pulled, "it was known as a Memory")
				remote, err := c.Open(ctx, key)
				if assert.NoError(t, err) {
					_, err = remote.WriteAt(testbed.Bytes(size, uint64(i)), int64(i*size))
					assert.NoError(t, err)
				}
			})
		}
		wg.Wait()
		written := late.Bytes()
		require.NoError(t, late.Close())
		require.Nil(t, late.Bytes())
		for i := range count {
			testbed.SameBytes(t, testbed.Bytes(size, uint64(i)), written[i*size:][:size])
		}

		// A call on any worker keeps the memory open.
		brief, cancel := context.WithCancel(ctx)
		sent := start(func() error { return servers[2].Send(brief, 2, early.Bytes()) })
		require.Eventually(t, func() bool { _, ok := clients[2].Probe(2, ucp.ExactTag); return ok }, time.Minute, time.Millisecond)
		require.ErrorIs(t, early.Close(), ucs.ErrBusy)
		cancel()
		require.ErrorIs(t, <-sent, context.Canceled)
		require.NoError(t, errors.Join(early.Close(), early.Close()))
		_, err = servers[2].Share(ctx, early)
		require.ErrorIs(t, err, ucs.ErrClosed)
	})
}
