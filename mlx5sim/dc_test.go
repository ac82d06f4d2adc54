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

const dcKey = 0x1122334455667788

func command(op uint32, size int, number uint32) []byte {
	in := make(mlx5ifc.MboxIn, size)
	in.Opcode().Set(op)
	in.Number().Set(number)
	return in
}

// target is a DCT.
type target struct {
	*node
	handle devx.Handle
	number uint32
}

// newTarget makes a DCT with the PD, CQ and shared queue of a QP configuration.
func (n *node) newTarget(cfg devx.QPConfig, edit func(mlx5ifc.Dctc)) (*target, error) {
	var qpc mlx5ifc.QPC
	n.tap.editQPC(mlx5ifc.OpCreateQP, func(c mlx5ifc.QPC) { qpc = c })
	require.NoError(n.t, must(n.pd.CreateRC(cfg)).Close())
	n.tap.edit = nil

	in, out := command(mlx5ifc.OpCreateDCT, mlx5ifc.CreateDCTInSize, 0), make(mlx5ifc.MboxOut, 16)
	c := mlx5ifc.CreateDCTIn(in).DCTContextEntry()
	c.PD().Set(qpc.PD().Get())
	c.CQN().Set(qpc.CQNRcv().Get())
	c.SRQNXRQN().Set(qpc.SRQNRMPNXRQN().Get())
	c.DCAccessKey().Set(dcKey)
	c.Port().Set(1)
	path := must(n.local.PathTo(n.local.Address))
	c.MTU().Set(uint32(path.MTU))
	c.MyAddrIndex().Set(uint32(path.SGIDIndex))
	c.AtomicMode().Set(mlx5ifc.AtomicMode8B)
	for _, flag := range []mlx5ifc.Flag{c.RRE(), c.RWE(), c.RAE()} {
		flag.Set(true)
	}
	if edit != nil {
		edit(c)
	}
	h, err := n.tap.Create(in, out)
	if err != nil {
		return nil, err
	}
	n.t.Cleanup(func() { _ = n.tap.Destroy(h) }) // which the test may have done
	return &target{n, h, out.Number().Get()}, nil
}

// newInitiator makes a DCI of what package devx takes for an RC queue pair.
func (n *node) newInitiator() *endpoint {
	n.tap.editQPC(mlx5ifc.OpCreateQP, func(c mlx5ifc.QPC) { c.ST().Set(mlx5ifc.QPTypeDCI) })
	e := n.newRC()
	n.tap.edit = nil
	e.connectTo(e, 0, nil)
	return e
}

func (e *endpoint) addressOfTarget(to *target, key uint64) []byte {
	av := e.addressVector(to.node, to.number)
	be.PutUint64(av, key)
	return av
}

func dcNodes(t *testing.T, cfg mlx5sim.Config) (from *endpoint, first, second *target) {
	f := newFabric()
	t.Cleanup(func() { assert.NoError(t, f.Violations()) })
	open := func() *target {
		n := newNode(t, f, cfg)
		return must(n.newTarget(n.qpConfig(), nil))
	}
	return newNode(t, f, cfg).newInitiator(), open(), open()
}

func TestOneInitiatorServesManyTargets(t *testing.T) {
	for _, cfg := range []mlx5sim.Config{{}, {RoCE: true}} {
		from, first, second := dcNodes(t, cfg)
		for i, to := range []*target{first, second, first} {
			av, data := from.addressOfTarget(to, dcKey), pattern(100 + i)[i:]
			to.srq.post(pointer(to.memory, 1000, 200))
			require.Equal(t, kindRequest, from.do(opSendImm, av, inline(data)).kind())
			c := to.rx.next(t)
			assert.Equal(t, []uint32{kindSendImm, testImm, from.qp.Number()}, []uint32{uint32(c.kind()), c.imm(), be.Uint32(c[64+24:]) & 0xffffff})
			assert.Equal(t, data, to.memory.Bytes[1000:][:c.length()])

			from.do(opWrite, av, remote(to.memory, 0), inline(data))
			from.do(opFAdd, av, remote(to.memory, 0), operands(8, 1), pointer(from.memory, 200, 8))
			from.do(opRead, av, remote(to.memory, 0), pointer(from.memory, 0, len(data)))
			assert.Equal(t, data[:8], from.memory.Bytes[200:208])
			assert.Equal(t, slices.Concat([]byte{data[0] + 1}, data[1:]), from.memory.Bytes[:len(data)])
		}
	}
}

func TestAFailedRequestStopsTheInitiatorAndNotTheTarget(t *testing.T) {
	for name, c := range map[string]struct {
		post     func(from *endpoint, to *target) cqe
		syndrome int
	}{
		"wrong DC key": {func(from *endpoint, to *target) cqe {
			return from.do(opWrite, from.addressOfTarget(to, dcKey+1), remote(to.memory, 0), inline([]byte{1}))
		}, retryExceeded},
		"out of range": {func(from *endpoint, to *target) cqe {
			return from.do(opWrite, from.addressOfTarget(to, dcKey), remote(to.memory, 1<<16), inline([]byte{1}))
		}, remoteAccess},
		"message too long": {func(from *endpoint, to *target) cqe {
			to.srq.post(pointer(to.memory, 0, 1))
			return from.do(opSend, from.addressOfTarget(to, dcKey), inline([]byte{1, 2}))
		}, invalidRequest},
	} {
		t.Run(name, func(t *testing.T) {
			from, to, other := dcNodes(t, mlx5sim.Config{})
			assert.Equal(t, c.syndrome, c.post(from, to).syndrome())
			assert.Zero(t, to.memory.Bytes[0])
			assert.Equal(t, flushed, from.do(opWrite, from.addressOfTarget(other, dcKey), remote(other.memory, 0), inline([]byte{1})).syndrome())

			next := from.newInitiator()
			next.do(opWrite, next.addressOfTarget(to, dcKey), remote(to.memory, 0), inline([]byte{7}))
			assert.EqualValues(t, 7, to.memory.Bytes[0])
		})
	}
}

func TestADestroyedTargetAnswersNobody(t *testing.T) {
	from, to, _ := dcNodes(t, mlx5sim.Config{})
	require.NoError(t, to.tap.Destroy(to.handle))
	assert.Equal(t, retryExceeded, from.do(opWrite, from.addressOfTarget(to, dcKey), remote(to.memory, 0), inline([]byte{1})).syndrome())
	assert.Zero(t, to.memory.Bytes[0])
}

func TestAnInitiatorLeavesATargetOnlyWithItsResponses(t *testing.T) {
	from, first, second := dcNodes(t, mlx5sim.Config{})
	first.memory.Bytes[0] = 5
	from.SetFaults(mlx5sim.Faults{HoldResponses: true})
	from.post(opRead, 0, from.addressOfTarget(first, dcKey), remote(first.memory, 0), pointer(from.memory, 0, 1))
	from.post(opWrite, signaled, from.addressOfTarget(second, dcKey), remote(second.memory, 0), inline([]byte{6}))
	from.fabric.Settle()
	assert.Zero(t, second.memory.Bytes[0])
	from.SetFaults(mlx5sim.Faults{})
	from.fabric.Settle()
	assert.Equal(t, kindRequest, from.tx.next(t).kind())
	assert.Equal(t, []byte{5, 6}, []byte{from.memory.Bytes[0], second.memory.Bytes[0]})
}

func TestATargetFetchesARendezvousFromTheSendersTarget(t *testing.T) {
	m := newMatcher(t)
	cfg := m.qpConfig()
	cfg.SRQ = m.xrq.SRQ
	to := must(m.newTarget(cfg, func(c mlx5ifc.Dctc) { c.OffloadType().Set(mlx5ifc.QPCOffloadTypeRndv) }))
	params := command(mlx5ifc.OpSetXRQDCParamsEntry, mlx5ifc.SetXRQDCParamsEntryInSize, m.tap.xrqNumber)
	mlx5ifc.SetXRQDCParamsEntryIn(params).MTU().Set(5)
	mlx5ifc.SetXRQDCParamsEntryIn(params).AckTimeout().Set(14)
	require.NoError(t, m.tap.Modify(m.tap.xrq, params, make([]byte, 16)))
	from, home := m.sender.newInitiator(), must(m.sender.newTarget(m.sender.qpConfig(), nil))
	data := pattern(9000)
	copy(from.memory.Bytes, data)
	home.srq.post(pointer(home.memory, 20000, 64))

	// The first names a target that does not exist, and must not hold up the second.
	for _, c := range []struct{ dct, outcome int }{{0x9999, canceled}, {int(home.number), expected}} {
		index := m.append(1, exact, 0, len(data))
		from.do(opSend, from.addressOfTarget(to, dcKey), inline(m.rendezvousHeader(1, len(data)), operands(8, uint64(c.dct)<<32, dcKey)))
		m.expect(consumed, index)
		m.expect(c.outcome, index)
	}
	assert.Equal(t, data, m.memory.Bytes[:len(data)])
	require.Equal(t, kindSend, home.rx.next(t).kind())
	assert.Equal(t, header(fin, 1), home.memory.Bytes[20000:20016])
}

func TestFirmwareRefusesBadTargets(t *testing.T) {
	n := newNode(t, newFabric(), mlx5sim.Config{})
	for reason, edit := range map[string]func(mlx5ifc.Dctc){
		"no PD":           func(c mlx5ifc.Dctc) { c.PD().Set(0x777) },
		"no shared queue": func(c mlx5ifc.Dctc) { c.SRQNXRQN().Set(0) },
		"no port":         func(c mlx5ifc.Dctc) { c.Port().Set(9) },
		"MTU code":        func(c mlx5ifc.Dctc) { c.MTU().Set(0) },
		"would overwrite": func(c mlx5ifc.Dctc) { c.CSRes().Set(mlx5ifc.ScatterResScatData32CQE) },
	} {
		_, err := n.newTarget(n.qpConfig(), edit)
		assert.ErrorContains(t, err, reason)
	}
	n = newNode(t, newFabric(), mlx5sim.Config{NoDC: true})
	_, err := n.newTarget(n.qpConfig(), nil)
	assert.ErrorContains(t, err, "no DC")
}
