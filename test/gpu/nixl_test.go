//go:build linux

package gpu

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/ucx"
	"github.com/gouct/gouct/ucx/nixl"
)

// An agent has one Memory. Both agents here are ours.
type agent struct {
	*nixl.Agent
	area
	memory *ucx.Memory
}

func newAgent(t *testing.T, name string, k kind, size int, seed uint64) *agent {
	a := new(agent)
	var err error
	a.Agent, err = nixl.NewAgent(name, nixl.Config{UCX: ucx.Config{Interfaces: []string{"lo"}, NoRDMA: true}})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, a.Close()) })
	if k == host {
		a.bytes = make([]byte, size)
		a.memory, err = a.Register(a.bytes, readWrite)
	} else {
		a.buffer, err = allocate(size)
		require.NoError(t, err)
		a.memory, err = a.RegisterGPU(a.buffer, readWrite)
	}
	require.NoError(t, err)
	require.NoError(t, a.write(stretch{Len: size, Seed: seed}))
	return a
}

func TestNIXL(t *testing.T) {
	blocks, size := ladder(1 << 17)
	blocks, size = append(blocks, block{size + 3, size + 5, longest}), size+longest+16
	for _, pair := range [][2]kind{{gpu, gpu}, {gpu, host}, {host, gpu}} {
		t.Run(fmt.Sprint(pair[0], " and ", pair[1]), func(t *testing.T) {
			ctx, local, remote := t.Context(), newAgent(t, "local", pair[0], size, 1), newAgent(t, "remote", pair[1], size, 2)
			address, err := remote.Listen("127.0.0.1:0")
			require.NoError(t, err)
			peer, err := local.FetchPeer(ctx, address.String())
			require.NoError(t, err)
			base := remote.memory.Address()
			require.Equal(t, []nixl.Region{{Address: base, Len: size, Kind: map[kind]nixl.Kind{gpu: nixl.VRAM}[pair[1]]}}, peer.Regions())

			spans := []nixl.Span{{Memory: local.memory, MemoryOffset: int64(size), Len: 1, Address: base}}
			for _, b := range blocks {
				spans = append(spans, nixl.Span{Memory: local.memory, MemoryOffset: int64(b.local), Len: b.n, Address: base + uint64(b.remote)})
			}
			got, put := landings(blocks, 1, 2)
			read, err := peer.StartTransfer(ctx, nixl.TransferConfig{Direction: nixl.Read, Spans: spans})
			require.NoError(t, err)
			require.ErrorIs(t, read.Wait(ctx), ucs.ErrInvalid, "the first span, which fails alone")
			require.NoError(t, local.check(withGaps(got, size, 1)...))

			require.NoError(t, local.write(stretch{Len: size, Seed: 1}))
			write, err := peer.StartTransfer(ctx, nixl.TransferConfig{Direction: nixl.Write, Spans: spans[1:], Notification: []byte("done")})
			require.NoError(t, err)
			_, err = remote.NextNotification(ctx)
			require.NoError(t, err)
			require.NoError(t, remote.check(withGaps(put, size, 2)...))
			require.NoError(t, write.Wait(ctx))

			require.NoError(t, local.memory.Close())
			require.NoError(t, write.Start())
			require.ErrorIs(t, write.Wait(ctx), ucs.ErrClosed)
		})
	}
}
