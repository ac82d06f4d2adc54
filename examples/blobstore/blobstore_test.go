package main

import (
	"context"
	"io/fs"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/ucp"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/tcp"
)

func startServer(t *testing.T, config ucp.Config, address string) (bound string, stop func()) {
	s, err := listen(config, address)
	require.NoError(t, err)
	ctx, cancel := context.WithCancel(t.Context())
	var serving sync.WaitGroup
	serving.Go(func() { assert.NoError(t, s.serve(ctx)) })
	return s.Addr().String(), func() { cancel(); serving.Wait() }
}

func TestReadersOutliveRestartsOfTheServer(t *testing.T) {
	for name, config := range map[string]ucp.Config{"shm": {}, "tcp": {Transports: []uct.Transport{tcp.Transport{}}}} {
		t.Run(name, func(t *testing.T) {
			testenv.CheckLeaks(t)
			address, stop := startServer(t, config, "127.0.0.1:0")
			c := &client{address: address}
			restarted := make(chan struct{})
			var reading sync.WaitGroup
			var rounds atomic.Int64
			reading.Go(func() {
				for last := false; !last && assert.NoError(t, c.checkBlobs(t.Context(), 64)); rounds.Add(1) {
					select {
					case <-restarted:
						last = true
					default:
					}
				}
			})
			for range 3 {
				before := rounds.Load()
				require.Eventually(t, func() bool { return rounds.Load() > before }, time.Minute, time.Millisecond)
				stop()
				_, stop = startServer(t, config, address)
			}
			close(restarted)
			reading.Wait()
			require.Equal(t, name, c.path.Transport)

			_, err := c.read(t.Context(), "nonesuch", nil)
			require.ErrorContains(t, err, fs.ErrNotExist.Error())
			require.NoError(t, c.close())
			require.NoError(t, run(t.Context(), []string{"read", address, "5"}))
			require.ErrorContains(t, run(t.Context(), []string{"read", address, "many"}), "usage")
			stop()
		})
	}
}

func TestWrongAddressIsNotWaitedFor(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), patience/2)
	defer cancel()
	require.ErrorContains(t, run(ctx, []string{"read", "127.0.0.1"}), "missing port")
	require.NoError(t, ctx.Err())
}
