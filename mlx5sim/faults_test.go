package mlx5sim_test

import (
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/devx"
	"github.com/gouct/gouct/mlx5sim"
)

func TestHeldWritesLandOnlyWhenForced(t *testing.T) {
	forces := map[string]func(a, b *endpoint){
		"read":   func(a, b *endpoint) { a.do(opRead, remote(b.memory, 64), pointer(a.memory, 64, 1)) },
		"atomic": func(a, b *endpoint) { a.do(opFAdd, remote(b.memory, 64), operands(8, 1), pointer(a.memory, 64, 8)) },
		"send": func(a, b *endpoint) {
			b.srq.post(pointer(b.memory, 64, 8))
			a.do(opSend)
		},
		"release": func(a, b *endpoint) {
			b.SetFaults(mlx5sim.Faults{})
			a.fabric.Settle()
		},
	}
	for name, force := range forces {
		t.Run(name, func(t *testing.T) {
			a, b := pair(t, mlx5sim.Config{})
			b.SetFaults(mlx5sim.Faults{HoldWrites: true})
			a.memory.Bytes[0] = 1
			require.Equal(t, kindRequest, a.do(opWrite, remote(b.memory, 0), pointer(a.memory, 0, 1)).kind())
			a.memory.Bytes[0] = 2
			a.do(opRead, make([]byte, 16))
			assert.Zero(t, b.memory.Bytes[0], "a completion or an empty read placed it")
			force(a, b)
			assert.EqualValues(t, 1, b.memory.Bytes[0])
		})
	}
}

func TestOnlyAFenceKeepsAWriteBehindARead(t *testing.T) {
	for flags, want := range map[byte]byte{0: 2, fenced: 1} {
		a, b := pair(t, mlx5sim.Config{})
		b.memory.Bytes[0] = 1
		a.SetFaults(mlx5sim.Faults{HoldResponses: true})
		read := a.post(opRead, signaled, remote(b.memory, 0), pointer(a.memory, 0, 1))
		write := a.post(opWrite, signaled|flags, remote(b.memory, 0), inline([]byte{2}))
		a.fabric.Settle()
		a.tx.requireEmpty(t)
		assert.Zero(t, a.memory.Bytes[0])
		a.SetFaults(mlx5sim.Faults{})
		a.fabric.Settle()
		assert.Equal(t, []uint16{read, write}, []uint16{a.tx.next(t).counter(), a.tx.next(t).counter()})
		assert.Equal(t, want, a.memory.Bytes[0])
	}
}

func TestAFlushedReadNeverLands(t *testing.T) {
	a, b := pair(t, mlx5sim.Config{})
	b.memory.Bytes[0] = 1
	a.SetFaults(mlx5sim.Faults{HoldResponses: true})
	a.post(opRead, signaled, remote(b.memory, 0), pointer(a.memory, 0, 1))
	a.fabric.Settle()
	require.NoError(t, a.qp.Fail())
	a.SetFaults(mlx5sim.Faults{})
	a.fabric.Settle()
	assert.Equal(t, flushed, a.tx.next(t).syndrome())
	assert.Zero(t, a.memory.Bytes[0])
}

func TestDelaysKeepOrderAndRepeatWithTheSeed(t *testing.T) {
	run := func() (arrivals []int) {
		a, b := pair(t, mlx5sim.Config{})
		a.SetFaults(mlx5sim.Faults{Delay: 50})
		b.SetFaults(mlx5sim.Faults{Delay: 50})
		for i := range 20 {
			a.post(opWrite, signaled, remote(b.memory, 0), inline([]byte{byte(i)}))
		}
		for step := 0; a.fabric.Step(); step++ {
			for c, ok := a.tx.poll(); ok; c, ok = a.tx.poll() {
				require.EqualValues(t, len(arrivals), c.counter())
				arrivals = append(arrivals, step)
			}
		}
		assert.EqualValues(t, 19, b.memory.Bytes[0])
		return arrivals
	}
	first := run()
	require.Len(t, first, 20)
	assert.Greater(t, first[19], 10)
	assert.Equal(t, first, run())
}

func TestReceiverNotReady(t *testing.T) {
	f := newFabric()
	n := newNode(t, f, mlx5sim.Config{})
	a, b := n.newRC(), n.newRC()
	connect(a, b, func(p *devx.Path) { p.RNRRetries = 2 })
	a.post(opSend, signaled, inline([]byte{5}))
	f.Settle()
	n.tx.requireEmpty(t)
	n.srq.post(pointer(n.memory, 0, 1))
	f.Settle()
	assert.Equal(t, kindRequest, n.tx.next(t).kind())
	assert.EqualValues(t, 5, n.memory.Bytes[0])

	n.srq.post(pointer(n.memory, 0, 1))
	n.SetFaults(mlx5sim.Faults{RNR: true})
	a.post(opSend, signaled)
	f.Settle()
	f.Advance(time.Second)
	f.Settle()
	assert.Equal(t, rnrExceeded, n.tx.next(t).syndrome())
}

func TestRetries(t *testing.T) {
	for name, later := range map[string]func(a *endpoint){
		"after the timeout": func(a *endpoint) { a.fabric.Advance(1100 * time.Millisecond) },
		"once another packet follows": func(a *endpoint) {
			a.post(opWrite, 0, remote(a.memory, 0))
		},
	} {
		t.Run("a peer that connects late gets the request "+name, func(t *testing.T) {
			f := newFabric()
			a, b := newNode(t, f, mlx5sim.Config{}).newRC(), newNode(t, f, mlx5sim.Config{}).newRC()
			a.connectTo(b, 5, nil)
			a.post(opWrite, signaled, remote(b.memory, 0), inline([]byte{7}))
			f.Settle()
			b.connectTo(a, 5, nil)
			a.post(opNOP, 0)
			f.Settle()
			a.tx.requireEmpty(t)
			require.Zero(t, b.memory.Bytes[0])

			later(a)
			f.Settle()
			require.Equal(t, kindRequest, a.tx.next(t).kind())
			require.EqualValues(t, 7, b.memory.Bytes[0])
		})
	}
	t.Run("one that never does times out", func(t *testing.T) {
		n := newNode(t, newFabric(), mlx5sim.Config{})
		a := n.newRC()
		a.connectTo(n.newRC(), 1, nil)
		a.post(opSend, 0)
		n.fabric.Settle()
		n.fabric.Advance(time.Minute)
		n.fabric.Settle()
		assert.Equal(t, retryExceeded, n.tx.next(t).syndrome())
	})
	t.Run("a cut link", func(t *testing.T) {
		a, b := pair(t, mlx5sim.Config{})
		b.SetFaults(mlx5sim.Faults{Unreachable: true})
		assert.Equal(t, retryExceeded, a.do(opSend).syndrome())
	})
	t.Run("a reused number", func(t *testing.T) {
		a, b := pair(t, mlx5sim.Config{})
		number := b.qp.Number()
		require.NoError(t, b.qp.Close())
		successor := b.newRC()
		require.Equal(t, number, successor.qp.Number())
		connect(successor, a.newRC(), nil)
		assert.Equal(t, retryExceeded, a.do(opWrite, remote(b.memory, 0), inline([]byte{1})).syndrome())
		assert.Zero(t, b.memory.Bytes[0])
	})
}

func TestInjectedFailures(t *testing.T) {
	n := newNode(t, newFabric(), mlx5sim.Config{})
	before := n.Objects()
	happened := n.Fail(mlx5sim.Failure{Call: "RST2INIT_QP", Syndrome: 0x1234})
	_, err := n.pd.CreateRC(n.qpConfig())
	var refused *devx.Error
	require.ErrorAs(t, err, &refused)
	assert.EqualValues(t, 0x1234, refused.Syndrome)
	assert.True(t, happened())
	assert.Equal(t, before.QPs, n.Objects().QPs)

	n.Fail(mlx5sim.Failure{After: 1, Errno: syscall.EPERM})
	must(n.dev.AllocPD())
	_, err = n.dev.OpenEvents()
	assert.ErrorIs(t, err, syscall.EPERM)

	assert.False(t, n.Fail(mlx5sim.Failure{})())
	must(n.dev.AllocPD())
}

func TestRetireOnlyCompletesWithoutExecuting(t *testing.T) {
	a, b := pair(t, mlx5sim.Config{})
	a.SetFaults(mlx5sim.Faults{RetireOnly: true})
	for range 50 {
		a.post(opWrite, 0, remote(b.memory, 0), inline(pattern(100)))
		assert.Equal(t, kindRequest, a.do(opSend).kind())
	}
	assert.Zero(t, b.memory.Bytes[0])
	assert.EqualValues(t, 100, a.Stats().Retired)
	assert.NoError(t, a.fabric.Violations())
}

func TestViolations(t *testing.T) {
	cases := map[string]func(a, b *endpoint){
		"CQ 0x401 of 256 entries overran": func(a, _ *endpoint) {
			for range 257 {
				a.post(opNOP, signaled)
				a.fabric.Step()
			}
		},
		"send queue of 64 blocks overran": func(a, _ *endpoint) {
			for range 65 { // carried out, but software cannot know
				a.post(opNOP, 0)
				a.fabric.Step()
			}
		},
		"changed between its doorbell and its completion": func(a, _ *endpoint) {
			index := a.post(opNOP, 0)
			a.fabric.Step()
			a.block(index)[12]++
			a.post(opNOP, signaled)
		},
		"points inside send entry": func(a, _ *endpoint) {
			a.post(opSend, 0, inline(pattern(100)))
			storeRecord(a.qp.Send.Record, 1)
		},
		"is number 0x0 of the queue": func(a, _ *endpoint) { a.block(a.post(opNOP, 0))[2]++ },
		"names another QP":           func(a, _ *endpoint) { a.block(a.post(opNOP, 0))[6]++ },
		"opcode 0x7f is not valid":   func(a, _ *endpoint) { a.post(0x7f, 0) },
		"do not suit opcode 0x12":    func(a, b *endpoint) { a.post(opFAdd, 0, remote(b.memory, 0)) },
		"inline bytes do not fit":    func(a, _ *endpoint) { a.post(opSend, 0, inline(pattern(40))[:16]) },
		"17 entries are posted to a ring of 16": func(a, b *endpoint) {
			storeRecord(b.srq.Record, 17)
			a.post(opSend, 0)
		},
		"was ever rung": func(a, _ *endpoint) {
			a.do(opNOP)
			clear(a.uar.Page)
			require.NoError(t, a.qp.Close())
		},
		"expects the same PSN": func(a, b *endpoint) {
			stale, successor := a.newRC(), b.newRC()
			stale.connectTo(successor, 0, nil)
			successor.connectTo(a, 0, nil)
			stale.post(opSend, 0)
		},
	}
	for want, misuse := range cases {
		t.Run(want, func(t *testing.T) {
			a, b := pair(t, mlx5sim.Config{})
			misuse(a, b)
			a.fabric.Settle()
			assert.ErrorContains(t, a.fabric.Violations(), want)
		})
	}
}

func TestFailingAMisspeltCallIsAViolation(t *testing.T) {
	fabric := mlx5sim.NewFabric(mlx5sim.FabricConfig{Stepped: true})
	adapter, err := fabric.NewAdapter(mlx5sim.Config{})
	require.NoError(t, err)
	adapter.Fail(mlx5sim.Failure{Call: "CREATE_QP"})
	adapter.Fail(mlx5sim.Failure{Call: "ResolveMAC"})
	require.NoError(t, fabric.Violations())
	adapter.Fail(mlx5sim.Failure{Call: "create_qp"})
	require.ErrorContains(t, fabric.Violations(), `"create_qp"`)
}
