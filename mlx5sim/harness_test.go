package mlx5sim_test

import (
	"encoding/binary"
	"math/bits"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/devx"
	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/internal/rdma/ibpath"
	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/mlx5sim"
)

// These tests post and poll by hand, so that they can do what a driver would not.

var be = binary.BigEndian

const (
	opNOP, opWrite, opWriteImm, opSend, opSendImm, opRead = 0x00, 0x08, 0x09, 0x0a, 0x0b, 0x10
	opCSwap, opFAdd, opMaskedCSwap, opMaskedFAdd          = 0x11, 0x12, 0x0814, 0x0815 // with the modifier for 32 bits
	wide                                                  = 0x0100                     // makes that 64
	opTagList                                             = 0x28

	signaled, solicited, fenced = 0x08, 0x02, 4 << 5

	kindRequest, kindWriteImm, kindSend, kindSendImm, kindRequestError, kindReceiveError = 0, 1, 2, 3, 13, 14

	localLength, localOperation, localProtection, flushed    = 0x01, 0x02, 0x04, 0x05
	invalidRequest, remoteAccess, retryExceeded, rnrExceeded = 0x12, 0x13, 0x15, 0x16

	allAccess = devx.LocalWrite | devx.RemoteWrite | devx.RemoteRead | devx.RemoteAtomic
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func newFabric() *mlx5sim.Fabric {
	return mlx5sim.NewFabric(mlx5sim.FabricConfig{Stepped: true, Seed: 1})
}

// node is an adapter with what its queue pairs share.
type node struct {
	t testing.TB
	*mlx5sim.Adapter
	fabric *mlx5sim.Fabric
	tap    *tap
	dev    *devx.Device
	local  *devx.Local
	pd     *devx.PD
	uar    *devx.UAR
	tx, rx *completions
	srq    *receives
	memory *devx.MKey
}

func newNode(t testing.TB, f *mlx5sim.Fabric, cfg mlx5sim.Config) *node {
	n := &node{t: t, fabric: f, Adapter: must(f.NewAdapter(cfg))}
	n.tap = &tap{Driver: must(n.Open())}
	n.dev = must(devx.Open(n.tap))
	t.Cleanup(func() {
		require.NoError(t, n.dev.Close())
		require.Zero(t, n.Objects())
	})
	n.local = must(n.dev.Local(1, devx.PathOptions{}))
	n.pd, n.uar = must(n.dev.AllocPD()), must(n.dev.AllocUAR(devx.BlueFlame))
	n.tx, n.rx = n.newCQ(256), n.newCQ(256)
	n.srq = newReceives(must(n.pd.CreateRMP(devx.SRQConfig{Entries: 16})))
	n.memory = must(n.pd.Register(make([]byte, 1<<16), allAccess))
	return n
}

// pair is two connected queue pairs on adapters of their own.
func pair(t *testing.T, cfg mlx5sim.Config) (a, b *endpoint) {
	testenv.CheckLeaks(t)
	f := newFabric()
	a, b = newNode(t, f, cfg).newRC(), newNode(t, f, cfg).newRC()
	connect(a, b, nil)
	return a, b
}

func connect(a, b *endpoint, tweak func(*devx.Path)) {
	psn := ibpath.RandomPSN()
	a.connectTo(b, psn, tweak)
	b.connectTo(a, psn, tweak)
}

func (e *endpoint) connectTo(peer *endpoint, psn uint32, tweak func(*devx.Path)) {
	path := must(e.local.PathTo(peer.local.Address))
	if tweak != nil {
		tweak(&path)
	}
	require.NoError(e.t, e.qp.Connect(devx.Peer{QPN: peer.qp.Number(), SendPSN: psn, RecvPSN: psn, Path: path}))
}

type endpoint struct {
	*node
	qp     *devx.QP
	posted uint16
}

func (n *node) qpConfig() devx.QPConfig {
	return devx.QPConfig{Local: n.local, UAR: n.uar, SendCQ: n.tx.CQ, RecvCQ: n.rx.CQ, SendBlocks: 64, SRQ: n.srq.SRQ, UserIndex: 7}
}

func (n *node) newRC() *endpoint { return n.endpoint(must(n.pd.CreateRC(n.qpConfig()))) }

func (n *node) endpoint(qp *devx.QP) *endpoint {
	return &endpoint{node: n, qp: qp, posted: uint16(qp.Send.Start)}
}

func storeRecord(record []byte, v uint32) {
	atomic.StoreUint32(mem.Uint32(record), bits.ReverseBytes32(v))
}

// post writes an entry and rings. op has the modifier in its high byte.
func (e *endpoint) post(op uint16, flags byte, segments ...[]byte) (index uint16) {
	var wqe [256]byte
	size := 16
	for _, s := range segments {
		size += copy(wqe[size:], s)
	}
	index = e.posted
	be.PutUint32(wqe[:], uint32(op>>8)<<24|uint32(index)<<8|uint32(op&0xff))
	be.PutUint32(wqe[4:], e.qp.Number()<<8|uint32(size/16))
	wqe[11] = flags
	be.PutUint32(wqe[12:], testImm)
	for off := 0; off < size; off += 64 {
		copy(e.block(e.posted), wqe[off:])
		e.posted++
	}
	storeRecord(e.qp.Send.Record, uint32(e.posted))
	copy(e.uar.Page[0x800:], wqe[:8])
	return index
}

const testImm = 0x01020304

func (e *endpoint) block(index uint16) []byte {
	return e.qp.Send.Buf[int(index)%e.qp.Send.Entries*64:][:64]
}

// do posts a signaled entry and returns its completion.
func (e *endpoint) do(op uint16, segments ...[]byte) cqe {
	e.t.Helper()
	index := e.post(op, signaled, segments...)
	e.fabric.Settle()
	c := e.tx.next(e.t)
	require.Equal(e.t, index, c.counter())
	return c
}

func pad(b []byte) []byte { return append(b, make([]byte, -len(b)&15)...) }

func inline(data ...[]byte) []byte {
	all := slices.Concat(data...)
	return pad(append(be.AppendUint32(nil, 1<<31|uint32(len(all))), all...))
}

func pointer(k *devx.MKey, off, n int) []byte {
	return be.AppendUint64(be.AppendUint32(be.AppendUint32(nil, uint32(n)), k.Key), k.Addr+uint64(off))
}

func remote(k *devx.MKey, off int) []byte {
	return pad(be.AppendUint32(be.AppendUint64(nil, k.Addr+uint64(off)), k.Key))
}

// operands encodes an atomic's, each of size bytes.
func operands(size int, values ...uint64) (b []byte) {
	for _, v := range values {
		b = append(b, be.AppendUint64(nil, v)[8-size:]...)
	}
	return pad(b)
}

func pattern(n int) []byte {
	b := make([]byte, n)
	for i := range b {
		b[i] = byte(i*7 + i>>8 + 1)
	}
	return b
}

type receives struct {
	*devx.SRQ
	posted uint16
}

func newReceives(s *devx.SRQ) *receives {
	for i := range s.Entries {
		be.PutUint16(s.Buf[i*s.Stride+2:], uint16((i+1)%s.Entries))
	}
	return &receives{s, uint16(s.Start)}
}

func (r *receives) post(buffer []byte) {
	copy(r.Buf[int(r.posted)%r.Entries*r.Stride+16:], buffer)
	r.posted++
	storeRecord(r.Record, uint32(r.posted))
}

type completions struct {
	*devx.CQ
	consumed uint32
}

func (n *node) newCQ(entries int) *completions {
	cq := must(n.dev.CreateCQ(devx.CQConfig{Entries: entries, EntrySize: 128, UAR: n.uar}))
	return &completions{cq, cq.Start}
}

type cqe [128]byte

func (c cqe) kind() int         { return int(c[127] >> 4) }
func (c cqe) syndrome() int     { return int(c[64+55]) }
func (c cqe) counter() uint16   { return be.Uint16(c[64+60:]) }
func (c cqe) length() int       { return int(be.Uint32(c[64+44:])) }
func (c cqe) userIndex() uint32 { return be.Uint32(c[64+32:]) }
func (c cqe) imm() uint32       { return be.Uint32(c[64+36:]) }

// scattered returns the data in the entry itself, or nil.
func (c cqe) scattered() []byte {
	switch c[127] & 0x0c {
	case 4:
		return c[64:][:c.length()]
	case 8:
		return c[:c.length()]
	}
	return nil
}

func (q *completions) poll() (c cqe, ok bool) {
	entry := q.Buf[int(q.consumed)%q.Entries*128:]
	last := byte(atomic.LoadUint32(mem.Uint32(entry[124:])) >> 24)
	if last>>4 == 15 || (last&1 != 0) != (q.consumed&uint32(q.Entries) != 0) {
		return c, false
	}
	c = cqe(entry)
	q.consumed++
	storeRecord(q.Record, q.consumed&0xffffff)
	return c, true
}

func (q *completions) next(t testing.TB) cqe {
	t.Helper()
	c, ok := q.poll()
	require.True(t, ok, "no completion")
	return c
}

func (q *completions) requireEmpty(t testing.TB) {
	t.Helper()
	c, ok := q.poll()
	require.False(t, ok, "unexpected completion %x", c[64:])
}

func (q *completions) arm(sequence uint32, solicitedOnly bool) {
	request := sequence<<28 | q.consumed&0xffffff
	if solicitedOnly {
		request |= 1 << 24
	}
	storeRecord(q.Record[4:], request)
}

func (t *tap) StartCounters() (cq uint32, wq uint16) {
	return t.Driver.(devx.AgedDriver).StartCounters()
}
