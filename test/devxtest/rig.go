// Package devxtest is the test suite of package devx that does not depend on
// the driver. It runs in process on the model, and in a guest on the kernel,
// with DEVX and without.
package devxtest

import (
	"math/rand/v2"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/devx"
	"github.com/gouct/gouct/internal/mlx5/mlx5hw"
	"github.com/gouct/gouct/internal/rdma/ibpath"
)

const (
	patience  = 30 * time.Second
	allAccess = devx.RemoteWrite | devx.RemoteRead | devx.RemoteAtomic
)

// must returns v, and panics on an error: it is for set-up that a test takes
// for granted.
func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// Rig is a device with all that its queue pairs share.
type Rig struct {
	*devx.Device
	PD *devx.PD
	// Config is for a queue pair on the rig's queues.
	Config devx.QPConfig

	t        *testing.T
	register *mlx5hw.Register
	tx, rx   mlx5hw.CompletionQueue
	receives *mlx5hw.SharedQueue
}

// NewRig takes over a device, and closes it when the test ends.
func NewRig(t *testing.T, d *devx.Device) *Rig {
	t.Cleanup(func() { require.NoError(t, d.Close()) })
	r := &Rig{Device: d, PD: must(d.AllocPD()), t: t}
	uar := must(d.AllocUAR(devx.BlueFlame))
	r.register = mlx5hw.NewRegister(uar.Page[mlx5hw.RegisterOffset:], uar.BlueFlameSize)
	r.Config = devx.QPConfig{
		Local: must(d.Local(1, devx.PathOptions{})), UAR: uar, SendBlocks: 64, UserIndex: 0xabcde,
		SendCQ: must(d.CreateCQ(devx.CQConfig{Entries: 64, UAR: uar})),
		RecvCQ: must(d.CreateCQ(devx.CQConfig{Entries: 64, EntrySize: 128, UAR: uar, Vector: 1})),
		SRQ:    must(r.PD.CreateRMP(devx.SRQConfig{Entries: 16})),
	}
	r.tx.Init(mlx5hw.Ring(r.Config.SendCQ.Ring), r.Config.SendCQ.Number(), uar.Page)
	r.rx.Init(mlx5hw.Ring(r.Config.RecvCQ.Ring), r.Config.RecvCQ.Number(), uar.Page)
	r.receives = mlx5hw.NewSharedQueue(mlx5hw.Ring(r.Config.SRQ.Ring))
	return r
}

// sender is a queue pair with its send queue.
type sender struct {
	*devx.QP
	rig   *Rig
	queue mlx5hw.SendQueue
}

func (r *Rig) sender(qp *devx.QP) *sender {
	s := &sender{QP: qp, rig: r}
	s.queue.Init(mlx5hw.Ring(qp.Send), qp.Number(), r.register)
	return s
}

// Connect connects two of the rig's queue pairs to each other.
func (r *Rig) Connect(a, b *devx.QP) {
	local := r.Config.Local
	psnA, psnB := ibpath.RandomPSN(), ibpath.RandomPSN()
	require.NoError(r.t, a.Connect(devx.Peer{QPN: b.Number(), SendPSN: psnA, RecvPSN: psnB, Path: must(local.PathTo(local.Address))}))
	require.NoError(r.t, b.Connect(devx.Peer{QPN: a.Number(), SendPSN: psnB, RecvPSN: psnA, Path: must(local.PathTo(local.Address))}))
}

func (r *Rig) pair() (a, b *sender) {
	a, b = r.sender(must(r.PD.CreateRC(r.Config))), r.sender(must(r.PD.CreateRC(r.Config)))
	r.Connect(a.QP, b.QP)
	return a, b
}

// random registers n random bytes of Go memory.
func (r *Rig) random(n int) *devx.MKey {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{byte(n), byte(rand.Uint32())}).Read(b) // never fails
	return must(r.PD.Register(b, allAccess))
}

func whole(k *devx.MKey) mlx5hw.Data {
	return mlx5hw.Data{Addr: k.Addr, Length: uint32(len(k.Bytes)), Key: k.Key}
}

func (r *Rig) receive(into *devx.MKey) {
	r.receives.Post(whole(into))
	r.receives.Ring()
}

// post builds a WQE and rings.
func (s *sender) post(flags mlx5hw.Flags, build func(w *mlx5hw.WQE) mlx5hw.Opcode) {
	w := s.queue.Begin()
	w.Commit(build(&w), flags, 0)
	s.queue.Ring()
}

// do posts a WQE and returns its completion.
func (s *sender) do(build func(w *mlx5hw.WQE) mlx5hw.Opcode) completion {
	s.post(mlx5hw.Signaled, build)
	return s.rig.next(&s.rig.tx)
}

func (s *sender) succeed(build func(w *mlx5hw.WQE) mlx5hw.Opcode) completion {
	s.rig.t.Helper()
	c := s.do(build)
	require.Equal(s.rig.t, mlx5hw.KindSent, c.Kind(), "%v", c.CQE)
	return c
}

// write returns once the bytes are in the target's memory. A write's completion says only that the
// peer's card has them; the answer to a read behind it says that they have been placed.
func (s *sender) write(from *devx.MKey, addr uint64, key uint32) {
	s.rig.t.Helper()
	s.succeed(rdma(mlx5hw.OpWrite, from, addr, key))
	s.succeed(rdma(mlx5hw.OpRead, s.rig.random(1), addr, key))
}

func send(from *devx.MKey) func(w *mlx5hw.WQE) mlx5hw.Opcode {
	return func(w *mlx5hw.WQE) mlx5hw.Opcode {
		w.Data(whole(from))
		return mlx5hw.OpSend
	}
}

func rdma(op mlx5hw.Opcode, local *devx.MKey, addr uint64, key uint32) func(w *mlx5hw.WQE) mlx5hw.Opcode {
	return func(w *mlx5hw.WQE) mlx5hw.Opcode {
		w.Remote(addr, key)
		w.Data(whole(local))
		return op
	}
}

// completion is a copy of a CQE, and of the data that came inside it.
type completion struct {
	*mlx5hw.CQE
	payload []byte
}

func (r *Rig) next(q *mlx5hw.CompletionQueue) completion {
	r.t.Helper()
	for deadline := time.Now().Add(patience); q.Peek() == nil; runtime.Gosched() {
		require.True(r.t, time.Now().Before(deadline), "no completion")
	}
	cqe := q.Peek()
	payload, ok := q.Scattered(cqe)
	require.True(r.t, ok)
	c := completion{new(*cqe), append([]byte(nil), payload...)}
	q.Consume()
	q.Publish()
	return c
}
