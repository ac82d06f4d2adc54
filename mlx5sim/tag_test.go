package mlx5sim_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/devx"
	"github.com/gouct/gouct/mlx5sim"
)

const (
	noTag, rendezvous, fin, eager = 0, 1, 2, 3

	consumed, expected, unexpected, untagged, appended, removed, synced = 1, 2, 3, 4, 5, 6, 7
	consumedWithData, leftToSoftware, canceled                          = 0xa, 0xb, 0xc

	kindNoPacket = 6

	exact = ^uint64(0)
)

// matcher is a sender connected to a queue pair that the receiving device runs.
type matcher struct {
	*node
	sender, offloaded, commands *endpoint
	xrq                         *receives
	nextIndex, seen             uint16
	mayViolate                  bool
}

func newMatcher(t *testing.T) *matcher {
	f := newFabric()
	m := &matcher{node: newNode(t, f, mlx5sim.Config{}), sender: newNode(t, f, mlx5sim.Config{}).newRC()}
	m.xrq = newReceives(must(m.pd.CreateXRQ(devx.SRQConfig{Entries: 16}, 15, m.rx.CQ)))
	m.commands = m.endpoint(must(m.pd.CreateCommandQP(m.xrq.SRQ, m.local, m.uar, 64, 0)))
	cfg := m.qpConfig()
	cfg.SendBlocks, cfg.SRQ, cfg.ScatterRecv = 0, m.xrq.SRQ, true
	m.offloaded = m.endpoint(must(m.pd.CreateRC(cfg)))
	connect(m.sender, m.offloaded, nil)
	for i := range 8 {
		m.xrq.post(pointer(m.memory, 60000+i*256, 256))
	}
	t.Cleanup(func() {
		if !m.mayViolate {
			assert.NoError(t, f.Violations())
		}
	})
	return m
}

func (m *matcher) listOp(op byte, index uint16, tag, mask uint64, buffer []byte) cqe {
	seg := make([]byte, 16)
	seg[0], seg[1] = op<<4, 0xc0
	be.PutUint16(seg[2:], index)
	be.PutUint16(seg[6:], m.seen)
	m.commands.post(opTagList, 0, seg, operands(8, tag, mask), buffer)
	m.fabric.Settle()
	return m.rx.next(m.t)
}

func (m *matcher) append(tag, mask uint64, off, n int) (index uint16) {
	index = m.nextIndex
	m.nextIndex++
	require.Equal(m.t, appended, m.listOp(1, m.nextIndex, tag, mask, pointer(m.memory, off, n)).tagEvent())
	return index
}

func header(kind byte, tag uint64) []byte {
	return be.AppendUint64([]byte{kind, 0, 0, 0, 0xc, 0xc, 0xc, 0xc}, tag)
}

func (m *matcher) rendezvousHeader(tag uint64, n int) []byte {
	return append(header(rendezvous, tag), be.AppendUint32(remote(m.sender.memory, 0)[:12], uint32(n))...)
}

func (c cqe) tagEvent() int    { return int(c[64+41]) }
func (c cqe) tagIndex() uint16 { return be.Uint16(c[64+42:]) }

func (m *matcher) expect(event int, index uint16) cqe {
	m.t.Helper()
	c := m.rx.next(m.t)
	require.Equal(m.t, []int{event, int(index)}, []int{c.tagEvent(), int(c.tagIndex())})
	if event == consumed {
		require.Equal(m.t, kindNoPacket, c.kind())
	}
	return c
}

func TestEagerMessagesMatchInPostedOrder(t *testing.T) {
	m := newMatcher(t)
	other, wild, late := m.append(0x21, exact, 0, 100), m.append(0x1f, 0xf0, 100, 100), m.append(0x12, exact, 10000, 9000)
	data := pattern(9000)
	copy(m.sender.memory.Bytes, data)

	m.sender.do(opSend, inline(header(eager, 0x12), data[:80]))
	c := m.expect(consumedWithData, wild)
	assert.Equal(t, header(eager, 0x12), c[64:80])
	assert.Equal(t, data[:80], m.memory.Bytes[100:][:c.length()])

	m.sender.do(opSendImm, inline(header(eager, 0x12)), pointer(m.sender.memory, 0, 9000))
	c = m.expect(consumed, late)
	assert.Equal(t, header(eager, 0x12), c[64:80])
	assert.EqualValues(t, testImm, m.expect(expected, late).imm())
	assert.Equal(t, data, m.memory.Bytes[10000:][:9000])

	m.sender.do(opSend, inline(header(eager, 0x21), data[:8]))
	assert.Equal(t, data[:8], m.expect(consumedWithData, other).scattered())
	assert.EqualValues(t, 3, m.Stats().TagMatches)
}

func TestNewTagsWaitUntilSoftwareHasSeenTheUnexpected(t *testing.T) {
	m := newMatcher(t)
	old := m.append(2, exact, 0, 100)
	send := func(kind byte, tag uint64) { m.sender.do(opSend, inline(header(kind, tag))) }
	send(eager, 1)
	assert.Equal(t, header(eager, 1), m.expect(unexpected, 0).scattered())
	send(noTag, 1)
	m.expect(untagged, 0)

	index := m.append(1, exact, 100, 100)
	send(eager, 1)
	m.expect(unexpected, 0)
	send(eager, 2)
	m.expect(consumedWithData, old)

	m.seen = 2
	c := m.listOp(0, 0, 0, 0, nil)
	assert.Equal(t, []int{synced, 2}, []int{c.tagEvent(), int(be.Uint16(c[64+4:]))})
	send(eager, 1)
	m.expect(consumedWithData, index)
}

func TestRemoveReportsWhetherItWasInTime(t *testing.T) {
	m := newMatcher(t)
	first, second := m.append(1, exact, 0, 8), m.append(1, exact, 8, 8)
	c := m.listOp(2, first, 0, 0, nil)
	assert.Equal(t, []int{removed, 0x80}, []int{c.tagEvent(), int(c[64])})
	m.sender.do(opSend, inline(header(eager, 1)))
	m.expect(consumedWithData, second)
	assert.Zero(t, m.listOp(2, second, 0, 0, nil)[64])
}

func TestTheDeviceFetchesARendezvousAndSendsFIN(t *testing.T) {
	m := newMatcher(t)
	index, data := m.append(5, exact, 0, 30000), pattern(20000)
	copy(m.sender.memory.Bytes, data)
	request := m.rendezvousHeader(5, len(data))
	m.SetFaults(mlx5sim.Faults{HoldResponses: true})
	m.sender.do(opSend, inline(request))
	m.expect(consumed, index)
	m.rx.requireEmpty(t)

	m.SetFaults(mlx5sim.Faults{})
	m.fabric.Settle()
	assert.Equal(t, data, m.memory.Bytes[:m.expect(expected, index).length()])
	m.sender.srq.post(pointer(m.sender.memory, 40000, 64)) // FIN has been waiting for it
	m.fabric.Settle()
	assert.Equal(t, append([]byte{fin}, request[1:]...), m.sender.memory.Bytes[40000:][:m.sender.rx.next(t).length()])
	assert.EqualValues(t, 1, m.Stats().TagRendezvous)
}

func TestRendezvousThatTheDeviceCannotFinish(t *testing.T) {
	t.Run("too long for the buffer", func(t *testing.T) {
		m := newMatcher(t)
		index, request := m.append(5, exact, 0, 100), m.rendezvousHeader(5, 101)
		m.sender.do(opSend, inline(request))
		assert.Equal(t, request, m.expect(leftToSoftware, index).scattered())
	})
	t.Run("the sender is gone", func(t *testing.T) {
		m := newMatcher(t)
		index := m.append(5, exact, 0, 100)
		m.SetFaults(mlx5sim.Faults{HoldResponses: true})
		m.sender.do(opSend, inline(m.rendezvousHeader(5, 100)))
		require.NoError(t, m.sender.qp.Close())
		m.SetFaults(mlx5sim.Faults{})
		m.fabric.Settle()
		m.expect(consumed, index)
		m.expect(canceled, index)
		assert.Equal(t, devx.StateError, must(m.offloaded.qp.Query()).State)
	})
}

func TestAnEagerMessageTooLongForItsBufferFailsTheConnection(t *testing.T) {
	m := newMatcher(t)
	index := m.append(5, exact, 0, 100)
	assert.Equal(t, invalidRequest, m.sender.do(opSend, inline(header(eager, 5), pattern(101))).syndrome())
	assert.Equal(t, localLength, m.expect(consumedWithData, index).syndrome())
	assert.Zero(t, m.memory.Bytes[0])
}
