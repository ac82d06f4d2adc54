//go:build guest

package verbs

import (
	"encoding/binary"
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ibv"
	"github.com/gouct/gouct/ucs"
)

// window returns a window for part, which peers have no other way to. Its region is all
// of memory, if the device can keep them out of the rest.
func (n *node) window(memory, part []byte) (*ibv.MW, buffer) {
	if !n.dev.Attr().PartialWindows {
		memory = part
	}
	mr := must(n.pd.Register(memory, ibv.LocalWrite|ibv.WindowBind))(n.t)
	return must(n.qp.AllocMW(mr))(n.t), buffer{mr, part}
}

func (n *node) bind(mw *ibv.MW, b []byte, access ibv.Access) ibv.Remote {
	n.t.Helper()
	remote := must(mw.Bind(7, ibv.Signaled, b, access))(n.t)
	wc := n.success()
	require.Equal(n.t, []any{uint64(7), ibv.OpBind}, []any{wc.ID, wc.Op})
	return remote
}

func (n *node) invalidate(mw *ibv.MW) {
	n.t.Helper()
	require.NoError(n.t, mw.Invalidate(8, ibv.Signaled))
	wc := n.success()
	require.Equal(n.t, []any{uint64(8), ibv.OpInvalidate}, []any{wc.ID, wc.Op})
}

// The send queue is short, so that the requests wrap around it at every place.
func testAWindowCarriesEveryOperation(t *testing.T) {
	const size = 5000
	a, b := pair(t, ibv.QPConfig{Windows: true, Cap: ibv.QPCap{SendWR: 2}}, ibv.PortOptions{})
	pool := make([]byte, 2*size)
	part := pool[4000:][:size]
	mw, memory := b.window(pool, part)
	src, back, inbox, seen := a.alloc(size), a.alloc(size), a.alloc(12), map[ibv.Remote]bool{}
	for round := range 9 {
		// The peer learns of the window from a send that does not wait for the bind.
		a.postRecv(0, inbox)
		given := must(mw.Bind(0, 0, part, allAccess))(t)
		b.do(ibv.SendWR{Inline: binary.LittleEndian.AppendUint32(binary.LittleEndian.AppendUint64(nil, given.Addr), given.Key)})
		a.success()
		remote := ibv.Remote{Addr: binary.LittleEndian.Uint64(inbox.b), Key: binary.LittleEndian.Uint32(inbox.b[8:])}
		require.False(t, seen[ibv.Remote{Key: remote.Key}], "a key came back")
		seen[ibv.Remote{Key: remote.Key}] = true
		if b.dev.Driver() == "mlx5" {
			require.NotEqual(t, memory.SGE(part).Addr, remote.Addr, "the peer can work out the region's address")
		}

		copy(src.b, pattern(size, byte(round)))
		a.do(ibv.SendWR{Op: ibv.OpWrite, SGL: src.sgl(), Remote: remote})
		a.do(ibv.SendWR{Op: ibv.OpRead, SGL: back.sgl(), Remote: remote})
		require.Equal(t, src.b, back.b)
		require.Equal(t, src.b, part)
		a.do(ibv.SendWR{Op: ibv.OpFetchAdd, Operand: 3, SGL: []ibv.SGE{back.SGE(back.b[:8])}, Remote: remote})
		require.Equal(t, binary.NativeEndian.Uint64(src.b)+3, binary.NativeEndian.Uint64(part))
		b.invalidate(mw)
	}
}

func testAWindowGivesNoMoreThanItsBytes(t *testing.T) {
	a, b := openNode(t, devices[0], ibv.PortOptions{}), openNode(t, devices[1], ibv.PortOptions{})
	reconnect := func() { connect(t, a.createQP(ibv.QPConfig{}), b.createQP(ibv.QPConfig{Windows: true})) }
	for name, trespass := range map[string]func(mw *ibv.MW, memory buffer, given ibv.Remote) ibv.Remote{
		"before": func(_ *ibv.MW, _ buffer, r ibv.Remote) ibv.Remote { return ibv.Remote{Addr: r.Addr - 1, Key: r.Key} },
		"after":  func(_ *ibv.MW, _ buffer, r ibv.Remote) ibv.Remote { return ibv.Remote{Addr: r.Addr + 2, Key: r.Key} },
		"region": func(_ *ibv.MW, memory buffer, _ ibv.Remote) ibv.Remote { return memory.Remote(1) },
		"invalidated": func(mw *ibv.MW, _ buffer, r ibv.Remote) ibv.Remote {
			b.invalidate(mw)
			return r
		},
		"bound again": func(mw *ibv.MW, memory buffer, r ibv.Remote) ibv.Remote {
			b.invalidate(mw)
			b.bind(mw, memory.b, ibv.RemoteWrite)
			return r
		},
		"for reading": func(mw *ibv.MW, memory buffer, _ ibv.Remote) ibv.Remote {
			b.invalidate(mw)
			return b.bind(mw, memory.b, ibv.RemoteRead)
		},
		"closed": func(mw *ibv.MW, _ buffer, r ibv.Remote) ibv.Remote {
			require.NoError(t, mw.Close())
			return r
		},
		"another pair": func(_ *ibv.MW, _ buffer, r ibv.Remote) ibv.Remote {
			reconnect()
			return r
		},
	} {
		reconnect()
		pool := make([]byte, 4)
		mw, memory := b.window(pool, pool[1:3])
		given := b.bind(mw, memory.b, ibv.RemoteWrite)
		a.do(ibv.SendWR{Op: ibv.OpWrite, Inline: []byte{1, 2}, Remote: given})
		wc := a.try(ibv.SendWR{Op: ibv.OpWrite, Inline: []byte{9}, Remote: trespass(mw, memory, given)})
		assert.Equal(t, ibv.StatusRemoteAccess, wc.Status, name)
		assert.Equal(t, []byte{0, 1, 2, 0}, pool, name)
	}
}

func testWindowsRefuseMisuse(t *testing.T) {
	_, n := pair(t, ibv.QPConfig{Windows: true}, ibv.PortOptions{})
	pool := make([]byte, 16)
	mw, memory := n.window(pool, pool)
	refused := func(_ ibv.Remote, err error) { t.Helper(); assert.ErrorIs(t, err, ucs.ErrInvalid) }
	refused(mw.Bind(0, 0, make([]byte, 16), ibv.RemoteRead))
	refused(mw.Bind(0, 0, nil, ibv.RemoteRead))
	refused(mw.Bind(0, 0, memory.b, ibv.LocalWrite))
	refused(must(n.qp.AllocMW(must(n.pd.Register(memory.b, ibv.WindowBind))(t)))(t).Bind(0, 0, memory.b, ibv.RemoteWrite))
	assert.ErrorIs(t, mw.Invalidate(0, 0), ucs.ErrInvalid)
	if n.dev.Driver() == "rxe" {
		_, err := mw.Bind(0, 0, pool[1:], ibv.RemoteRead)
		assert.ErrorIs(t, err, errors.ErrUnsupported)
	}
	n.bind(mw, memory.b, ibv.RemoteRead)
	refused(mw.Bind(0, 0, memory.b, ibv.RemoteRead))
	assert.ErrorIs(t, memory.Close(), ucs.ErrBusy)
	assert.ErrorIs(t, n.qp.Close(), ucs.ErrBusy)

	_, err := n.qp.AllocMW(n.alloc(1).MR)
	assert.ErrorContains(t, err, "WindowBind")
	_, err = n.createQP(ibv.QPConfig{}).AllocMW(memory.MR)
	assert.ErrorContains(t, err, "made with Windows")
	require.NoError(t, mw.Close())
	assert.ErrorIs(t, mw.Invalidate(0, 0), ucs.ErrClosed)
}
