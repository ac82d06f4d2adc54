package mlx5sim_test

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/devx"
	"github.com/gouct/gouct/internal/mlx5/mlx5ifc"
	"github.com/gouct/gouct/mlx5sim"
)

const opUMR = 0x25

// indirectKey makes a key of 32 bytes at address 0x1003 from a list of two
// entries, or a free one if there is no list.
func (e *endpoint) indirectKey(mode uint32, list ...byte) *devx.MKey {
	query, qp := make(mlx5ifc.MboxIn, 16), make(mlx5ifc.QueryQPOut, mlx5ifc.QueryQPOutSize)
	query.Opcode().Set(mlx5ifc.OpQueryQP)
	query.Number().Set(e.qp.Number())
	require.NoError(e.t, e.tap.Query(e.tap.qp, query, qp))

	in, out := append(make(mlx5ifc.CreateMkeyIn, mlx5ifc.CreateMkeyInSize), list...), make(mlx5ifc.MboxOut, 16)
	mlx5ifc.MboxIn(in).Opcode().Set(mlx5ifc.OpCreateMkey)
	in.TranslationsOctwordActualSize().Set(uint32(len(list) / 16))
	mkc := in.MemoryKeyMkeyEntry()
	mkc.AccessMode10().Set(mode)
	mkc.PD().Set(qp.QPC().PD().Get())
	mkc.TranslationsOctwordSize().Set(2)
	mkc.LogPageSize().Set(4)
	mkc.StartAddr().Set(0x1003)
	mkc.Len().Set(32)
	mkc.Free().Set(len(list) == 0)
	for _, flag := range []mlx5ifc.Flag{mkc.UMREn(), mkc.Lr(), mkc.Lw(), mkc.Rw()} {
		flag.Set(true)
	}
	must(e.tap.Create(in, out))
	return &devx.MKey{Key: out.Number().Get() << 8, Addr: 0x1003}
}

func TestIndirectKeysSpanTheirEntries(t *testing.T) {
	for mode, first := range map[uint32]int{mlx5ifc.KeyModeKSM: 16, mlx5ifc.KeyModeKlms: 10} {
		a, b := pair(t, mlx5sim.Config{})
		k := b.indirectKey(mode, slices.Concat(pointer(b.memory, 500, 10), pointer(b.memory, 100, 22))...)
		data := pattern(30)
		require.Equal(t, kindRequest, a.do(opWrite, remote(k, 2), inline(data)).kind())
		assert.Equal(t, data, slices.Concat(b.memory.Bytes[502:500+first], b.memory.Bytes[100:132-first]))
		assert.Equal(t, remoteAccess, a.do(opWrite, remote(k, 3), inline(data)).syndrome())
	}
}

func TestUMRFillsAFreeKeyOnce(t *testing.T) {
	const inlineList, mustBeFree, changesFree, bindError = 0x80, 0x20, 1 << 29, 0x06
	a, b := pair(t, mlx5sim.Config{})
	k := b.indirectKey(mlx5ifc.KeyModeKlms)
	fill := func() cqe {
		control := make([]byte, 48)
		control[0], control[5] = inlineList|mustBeFree, 1
		be.PutUint64(control[8:], changesFree)
		index := b.post(opUMR, signaled, control, make([]byte, mlx5ifc.MKCSize), pointer(b.memory, 64, 32))
		be.PutUint32(b.block(index)[12:], k.Key)
		b.fabric.Settle()
		return b.tx.next(t)
	}
	require.Equal(t, kindRequest, fill().kind())
	a.do(opWrite, remote(k, 1), inline([]byte{9}))
	assert.EqualValues(t, 9, b.memory.Bytes[65])
	assert.Equal(t, bindError, fill().syndrome())
}
