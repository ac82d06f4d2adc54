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

const opUMR, anyQP, mustBeFree, changesFree, bindError = 0x25, 0xffffff, 0x20, 1 << 29, 0x06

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
	mkc.QPN().Set(anyQP)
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
	a, b := pair(t, mlx5sim.Config{})
	k := b.indirectKey(mlx5ifc.KeyModeKlms)
	fill := func() cqe {
		return b.changeKey(k, mustBeFree, changesFree, make(mlx5ifc.MKC, mlx5ifc.MKCSize), pointer(b.memory, 64, 32)...)
	}
	require.Equal(t, kindRequest, fill().kind())
	a.do(opWrite, remote(k, 1), inline([]byte{9}))
	assert.EqualValues(t, 9, b.memory.Bytes[65])
	assert.Equal(t, bindError, fill().syndrome())
}

// changeKey posts a UMR request with an inline list.
func (e *endpoint) changeKey(k *devx.MKey, flags byte, mask uint64, mkc mlx5ifc.MKC, list ...byte) cqe {
	const inlineList = 0x80
	control := make([]byte, 48)
	control[0], control[5] = inlineList|flags, byte(len(list)/16)
	be.PutUint64(control[8:], mask)
	index := e.post(opUMR, signaled, control, mkc, list)
	be.PutUint32(e.block(index)[12:], k.Key)
	e.fabric.Settle()
	return e.tx.next(e.t)
}

func TestAnInterleavedKeyRepeatsItsPattern(t *testing.T) {
	a, b := pair(t, mlx5sim.Config{})
	k := b.indirectKey(mlx5ifc.KeyModeKlms)
	entry := func(off, size, stride int) []byte { return pointer(b.memory, off, stride<<16|size) }
	header := operands(4, 8, 0x400, 4, 2) // four rounds of 8 bytes, from two entries
	b.changeKey(k, 0, changesFree, make(mlx5ifc.MKC, mlx5ifc.MKCSize), slices.Concat(header, entry(0, 3, 5), entry(100, 5, 5))...)
	require.Equal(t, kindRequest, a.do(opWrite, remote(k, 7), inline([]byte("abcdefghijk"))).kind())
	assert.Equal(t, "\x00\x00\x00\x00\x00bcd\x00\x00jk\x00", string(b.memory.Bytes[:13]))
	assert.Equal(t, "\x00\x00\x00\x00aefghi\x00", string(b.memory.Bytes[100:111]))
}

// bindWindow opens 32 bytes of the node's memory to the peer of one queue pair.
func (e *endpoint) bindWindow(k *devx.MKey, variant uint32) *devx.MKey {
	const changesQP, changesVariant, changesInvalidation = 1 << 14, 1 << 13, 1 << 8
	mkc := make(mlx5ifc.MKC, mlx5ifc.MKCSize)
	mkc.QPN().Set(e.qp.Number())
	mkc.Mkey70().Set(variant)
	mkc.EnRinval().Set(true)
	mask := uint64(changesFree | changesQP | changesVariant | changesInvalidation)
	require.Equal(e.t, kindRequest, e.changeKey(k, mustBeFree, mask, mkc, pointer(e.memory, 64, 32)...).kind())
	return &devx.MKey{Key: k.Key | variant, Addr: k.Addr}
}

func TestAWindowOpensItsBytesToOneQueuePair(t *testing.T) {
	const checksQP = 0x08
	a, b := pair(t, mlx5sim.Config{})
	window := b.bindWindow(b.indirectKey(mlx5ifc.KeyModeKlms), 1)
	stranger, other := a.newRC(), b.newRC()
	connect(stranger, other, nil)

	assert.Equal(t, remoteAccess, stranger.do(opWrite, remote(window, 0), inline([]byte{1})).syndrome())
	other = b.newRC()
	connect(a.newRC(), other, nil)
	free := make(mlx5ifc.MKC, mlx5ifc.MKCSize)
	free.Free().Set(true)
	assert.Equal(t, bindError, other.changeKey(window, checksQP, changesFree, free).syndrome())

	a.do(opWrite, remote(window, 1), inline([]byte{2}))
	require.Equal(t, kindRequest, b.changeKey(window, checksQP, changesFree, free).kind())
	assert.Equal(t, remoteAccess, a.do(opWrite, remote(window, 2), inline([]byte{3})).syndrome())
	assert.Equal(t, []byte{0, 2, 0}, b.memory.Bytes[64:67])
}

func TestAPeerClosesAWindowAndItsOldKeyStaysDead(t *testing.T) {
	const opSendInv, kindSendInv = 0x01, 4
	a, b := pair(t, mlx5sim.Config{})
	k := b.indirectKey(mlx5ifc.KeyModeKlms)
	old := b.bindWindow(k, 1)
	b.srq.post(pointer(b.memory, 0, 8))
	be.PutUint32(a.block(a.post(opSendInv, 0, inline([]byte{1})))[12:], old.Key)
	a.fabric.Settle()
	c := b.rx.next(t)
	require.Equal(t, []uint32{kindSendInv, old.Key}, []uint32{uint32(c.kind()), c.imm()})

	a.do(opWrite, remote(b.bindWindow(k, 2), 0), inline([]byte{4}))
	assert.Equal(t, remoteAccess, a.do(opWrite, remote(old, 0), inline([]byte{5})).syndrome())
	assert.EqualValues(t, 4, b.memory.Bytes[64])
}
