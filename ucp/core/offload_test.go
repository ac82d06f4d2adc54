package core_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/mlx5sim"
	"github.com/gouct/gouct/ucp/core"
	"github.com/gouct/gouct/ucp/internal/testbed"
	"github.com/gouct/gouct/ucs"
)

func (p *pair) postReceives(count int) (receives []*core.Request) {
	for range count {
		receives = append(receives, p.recv(1, exact, make([]byte, 1)))
	}
	return receives
}

// fill sends from ep to each receive in turn, and checks where each message lands.
func (p *pair) fill(ep *core.Endpoint, receives []*core.Request) {
	for i, r := range receives {
		p.succeed(p.post(func(s *core.Request) error { return ep.SendSync(1, []byte{byte(i)}, s) }), r)
		require.Equal(p, []byte{byte(i)}, r.Bytes())
	}
}

func TestReceivesThatOverflowTheDeviceMoveUpInOrder(t *testing.T) {
	testenv.CheckLeaks(t)
	bed := testbed.Named(t, "offload")
	p := newPair(t, bed, core.Config{})
	p.fill(p.a, p.postReceives(250))
	require.Greater(t, bed.Adapter.Stats().TagMatches, uint64(200))

	left := p.postReceives(100)
	require.NoError(t, p.wb.Close())
	for _, r := range left {
		require.False(t, r.Pending())
		require.ErrorIs(t, r.Err(), ucs.ErrClosed)
	}
}

func TestAPeerWithoutOffloadSuspendsIt(t *testing.T) {
	testenv.CheckLeaks(t)
	plain := testbed.Model(t, mlx5sim.Config{})
	p, matches := newPair(t, plain.WithTagOffload(), core.Config{}), func() uint64 { return plain.Adapter.Stats().TagMatches }
	receives := p.postReceives(30)
	p.fill(p.a, receives[:10])
	require.NotZero(t, matches())

	p.bed = plain
	from, to := p.newWorker(core.Config{}).NewEndpoint(core.EndpointConfig{}), p.wb.NewEndpoint(core.EndpointConfig{})
	p.connect(from, to)
	before := matches()
	p.fill(from, receives[10:15])
	p.fill(p.a, receives[15:20])
	require.Equal(t, before, matches())

	to.Close()
	p.fill(p.a, receives[20:])
	require.Greater(t, matches(), before)
}
