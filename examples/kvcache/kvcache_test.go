//go:build linux

package main

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/ucp"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/catalog"
)

const capacity = 4 * slabBlocks

// eachTransport runs a test with a server in another process, which start starts again.
func eachTransport(t *testing.T, test func(t *testing.T, server *testenv.Peer, start func() *testenv.Peer, newClient func() *client)) {
	program := testenv.NewProgram(t, func(link *testenv.Link) {
		s, err := listen(ucp.Config{}, testenv.Receive[string](link), capacity)
		require.NoError(t, err)
		link.Send(s.listener.Addr().String())
		require.NoError(t, s.serve(t.Context()))
	})
	for _, name := range []string{"shm", "tcp"} {
		t.Run(name, func(t *testing.T) {
			transport, err := catalog.Find(name)
			require.NoError(t, err)
			address := "127.0.0.1:0"
			start := func() *testenv.Peer {
				server := program.Start()
				server.Send(address)
				address = testenv.Receive[string](server.Link)
				return server
			}
			test(t, start(), start, func() *client {
				c := &client{address: address, timeout: time.Minute}
				c.dialer.Config.Transports = []uct.Transport{transport}
				t.Cleanup(c.disconnect)
				return c
			})
		})
	}
}

func TestClientsEvictEachOthersBlocks(t *testing.T) {
	eachTransport(t, func(t *testing.T, _ *testenv.Peer, _ func() *testenv.Peer, newClient func() *client) {
		clients := []*client{newClient(), newClient()}
		var group errgroup.Group
		for _, c := range clients {
			group.Go(func() error { return c.work(t.Context(), 4, 600, 2*capacity, nil) })
		}
		require.NoError(t, group.Wait())
		require.Positive(t, clients[0].evicted+clients[1].evicted)
	})
}

func TestAClientSurvivesTheServersRestart(t *testing.T) {
	eachTransport(t, func(t *testing.T, server *testenv.Peer, start func() *testenv.Peer, newClient func() *client) {
		c, done := newClient(), 0
		require.NoError(t, c.work(t.Context(), 4, 100, capacity/2, func() {
			done++
			if done == 1 {
				server.Kill()
				start()
			}
		}))
		require.Equal(t, 2, c.connections)
	})
}

func TestARequestTimesOutAlone(t *testing.T) {
	eachTransport(t, func(t *testing.T, server *testenv.Peer, _ func() *testenv.Peer, newClient func() *client) {
		c := newClient()
		require.NoError(t, c.connect(t.Context()))
		server.Stop()
		c.timeout = 20 * time.Millisecond
		require.ErrorIs(t, c.work(t.Context(), 1, 100, capacity, nil), context.DeadlineExceeded)
		server.Resume()
		c.timeout = time.Minute
		require.NoError(t, c.work(t.Context(), 1, 100, capacity, nil))
		require.Equal(t, 1, c.connections)
		require.ErrorContains(t, c.work(t.Context(), 1, capacity, capacity, nil), "the cache can keep")
	})
}
