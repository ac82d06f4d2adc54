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

func TestAnUnexpectedMessageTakesAStrideForEachPacket(t *testing.T) {
	const strides, strideSize, first, last = 8, 256, 1 << 29, 1 << 30
	f, cfg := newFabric(), mlx5sim.Config{MTU: strideSize}
	n, sender := newNode(t, f, cfg), newNode(t, f, cfg).newRC()
	n.tap.edit = func(op uint32, in []byte) {
		if op == mlx5ifc.OpCreateXRQ {
			wq := mlx5ifc.CreateXRQIn(in).XRQContext().WQ()
			wq.WQType().Set(mlx5ifc.WQTypeLinkedListStridingRQ)
			wq.LogWQENumOfStrides().Set((3 - 9) & 0xf)
			wq.LogWQEStrideSize().Set(8 - 6)
		}
	}
	xrq := newReceives(must(n.pd.CreateXRQ(devx.SRQConfig{Entries: 16}, 15, n.rx.CQ)))
	qp := n.qpConfig()
	qp.SRQ, qp.ScatterRecv = xrq.SRQ, true
	connect(sender, n.endpoint(must(n.pd.CreateRC(qp))), nil)

	// The message needs ten strides, and waits for the second entry.
	message := slices.Concat(header(eager, 1), pattern(9*strideSize))
	copy(sender.memory.Bytes, message)
	sender.post(opSendImm, signaled, pointer(sender.memory, 0, len(message)))
	var got []byte
	for i := range 10 {
		entry := i / strides
		if i%strides == 0 {
			n.rx.requireEmpty(t)
			sender.tx.requireEmpty(t)
			xrq.post(pointer(n.memory, entry*10000, strides*strideSize))
			f.Settle()
		}
		c := n.rx.next(t)
		stride := int(be.Uint16(c[64+20:]))
		require.Equal(t, []int{unexpected, entry, i % strides}, []int{c.tagEvent(), int(c.counter()), stride})
		assert.Equal(t, []bool{i == 0, i == 9, i == 9}, []bool{c.length()&first != 0, c.length()&last != 0, c.kind() == kindSendImm})
		got = append(got, n.memory.Bytes[entry*10000+stride*strideSize:][:c.length()&0xffff]...)
	}
	assert.Equal(t, message, got)
	assert.Equal(t, kindRequest, sender.tx.next(t).kind())
	assert.EqualValues(t, 1, n.Stats().TagUnexpected)

	sender.do(opSend, inline([]byte{noTag, 9}))
	c := n.rx.next(t)
	assert.Equal(t, first|last|1<<16|2, c.length())
	assert.Equal(t, []byte{noTag, 9}, c[64:66], "only a whole message goes in its CQE")
	assert.NoError(t, f.Violations())
}
