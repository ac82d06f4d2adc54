package core_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ucp/core"
	"github.com/gouct/gouct/ucp/internal/testbed"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

func TestAForkKeepsMemoryAndKeysAfterItsParentHasClosed(t *testing.T) {
	testbed.Each(t, func(t *testing.T, bed testbed.Bed) {
		p := newPair(t, bed, core.Config{})
		m := p.allocate(p.wb, 5000, uct.RemoteRead)
		want := string(testbed.Fill(m.Bytes(), 1))
		key, err := p.b.Share(m)
		require.NoError(t, err)
		fork, err := p.wb.Fork()
		require.NoError(t, err)
		defer func() { require.NoError(t, fork.Close()) }()
		require.NoError(t, p.wb.Close())
		_, err = p.wb.Fork()
		require.ErrorIs(t, err, ucs.ErrClosed)

		p.workers = []*core.Worker{p.wa, fork}
		a, b := p.wa.NewEndpoint(core.EndpointConfig{}), fork.NewEndpoint(core.EndpointConfig{})
		p.connect(a, b)
		again, err := b.Share(m)
		require.NoError(t, err)
		require.Equal(t, key, again)
		remote, err := a.Open(key)
		require.NoError(t, err)
		got := make([]byte, len(want))
		p.succeed(p.post(func(r *core.Request) error { return remote.Get(got, 0, r) }))
		testbed.SameBytes(t, []byte(want), got)
	})
}
