package mlx5sim_test

import (
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/devx"
	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/mlx5sim"
)

// onDemandMemory maps fresh pages, under a key for them or for all addresses.
func (n *node) onDemandMemory(implicit bool) *devx.MKey {
	b := must(unix.Mmap(-1, 0, 1<<18, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS))
	n.t.Cleanup(func() { require.NoError(n.t, unix.Munmap(b)) })
	registered, addr := b, mem.Addr(b)
	if implicit {
		registered, addr = nil, 0
	}
	h, key, err := n.tap.RegisterMemory(n.tap.pd, registered, addr, allAccess|devx.OnDemand)
	if err != nil {
		require.ErrorIs(n.t, err, syscall.EOPNOTSUPP)
		testenv.Missing(n.t, "a kernel that populates pages on request, which is Linux 5.14 or later")
	}
	n.t.Cleanup(func() { require.NoError(n.t, n.tap.Destroy(h)) })
	return &devx.MKey{Key: key, Addr: mem.Addr(b), Bytes: b}
}

func TestEveryOperationWaitsForItsPages(t *testing.T) {
	const size, apart = 9000, 1 << 16
	for _, implicit := range []bool{false, true} {
		a, b := pair(t, mlx5sim.Config{})
		near, far, data := a.onDemandMemory(implicit), b.onDemandMemory(implicit), pattern(size)
		copy(near.Bytes[1:], data)

		a.do(opWrite, remote(far, 2), pointer(near, 1, size))
		assert.Equal(t, data, far.Bytes[2:][:size])
		a.do(opRead, remote(far, 2), pointer(near, apart, size))
		assert.Equal(t, data, near.Bytes[apart:][:size])

		b.srq.post(pointer(far, apart, size))
		a.do(opSend, pointer(near, 1, size))
		assert.Equal(t, size, b.rx.next(t).length())
		b.rx.requireEmpty(t)
		assert.Equal(t, data, far.Bytes[apart:][:size])

		far.Bytes[2*apart] = 40
		a.do(opFAdd, remote(far, 2*apart), operands(8, 2), pointer(near, 2*apart, 8))
		assert.Equal(t, []byte{40, 42}, []byte{near.Bytes[2*apart], far.Bytes[2*apart]})

		a.do(opWrite, remote(far, 2), pointer(near, 1, size))
		assert.Equal(t, []uint64{3, 3}, []uint64{a.Stats().PageFaults, b.Stats().PageFaults}, "one for each buffer, and only at first")
	}
}

func TestATaggedBufferMayBePagedOnDemand(t *testing.T) {
	m := newMatcher(t)
	m.memory, m.sender.memory = m.onDemandMemory(false), m.sender.onDemandMemory(false)
	data := pattern(30000)
	copy(m.sender.memory.Bytes, data)

	index := m.append(1, exact, 0, 100)
	m.sender.do(opSend, inline(header(eager, 1), data[:100]))
	m.expect(consumedWithData, index)
	assert.Equal(t, data[:100], m.memory.Bytes[:100])

	index = m.append(2, exact, 1<<16, len(data))
	m.sender.srq.post(pointer(m.sender.memory, 1<<17, 64))
	m.sender.do(opSend, inline(m.rendezvousHeader(2, len(data))))
	m.expect(consumed, index)
	m.expect(expected, index)
	assert.Equal(t, data, m.memory.Bytes[1<<16:][:len(data)])
}

func TestPrefetchSparesTheFault(t *testing.T) {
	a, b := pair(t, mlx5sim.Config{})
	far, driver := b.onDemandMemory(false), b.tap.Driver.(devx.PagingDriver)
	require.NoError(t, driver.Prefetch(b.tap.pd, far.Key, far.Addr, 100, false))
	a.do(opRead, remote(far, 0), pointer(a.memory, 0, 100))
	assert.Zero(t, b.Stats().PageFaults)
	a.do(opWrite, remote(far, 0), pointer(a.memory, 0, 100))
	assert.EqualValues(t, 1, b.Stats().PageFaults, "the page was fetched for reading only")

	assert.ErrorIs(t, driver.Prefetch(b.tap.pd, far.Key, far.Addr, len(far.Bytes)+1, true), syscall.EFAULT)
	assert.ErrorIs(t, driver.Prefetch(b.tap.pd, b.memory.Key, b.memory.Addr, 1, true), syscall.ENOENT)
}

func TestMemoryThatHasGoneFailsTheRequest(t *testing.T) {
	for _, implicit := range []bool{false, true} {
		a, b := pair(t, mlx5sim.Config{})
		b.SetFaults(mlx5sim.Faults{HoldWrites: true})
		far := b.onDemandMemory(implicit)
		require.Equal(t, kindRequest, a.do(opWrite, remote(far, 0), inline([]byte{1})).kind())
		require.NoError(t, unix.Mprotect(far.Bytes, unix.PROT_READ))
		assert.Equal(t, remoteAccess, a.do(opWrite, remote(far, 0), inline([]byte{2})).syndrome())
		assert.EqualValues(t, 1, far.Bytes[0])
	}
}

func TestAnImplicitKeyRefusesAddressesWithNoMemory(t *testing.T) {
	for _, addr := range []uint64{0, 8, 1 << 63, 1<<64 - 4} {
		a, b := pair(t, mlx5sim.Config{})
		nowhere := &devx.MKey{Key: b.onDemandMemory(true).Key, Addr: addr}
		assert.Equal(t, remoteAccess, a.do(opRead, remote(nowhere, 0), pointer(a.memory, 0, 8)).syndrome())
	}
}

func TestOnDemandPagingCanBeLeftOut(t *testing.T) {
	n := newNode(t, newFabric(), mlx5sim.Config{NoODP: true})
	_, _, err := n.tap.RegisterMemory(n.tap.pd, nil, 0, devx.OnDemand)
	assert.ErrorIs(t, err, syscall.EOPNOTSUPP)
}
