package mlx5sim_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/devx"
	"github.com/gouct/gouct/mlx5sim"
)

const qkey, grhSize = 0x1234, 40

func datagramPair(t *testing.T, from, to mlx5sim.Config) (a, b *endpoint) {
	f := newFabric()
	open := func(cfg mlx5sim.Config) *endpoint {
		n := newNode(t, f, cfg)
		return n.endpoint(must(n.pd.CreateUD(n.qpConfig(), qkey)))
	}
	return open(from), open(to)
}

func (e *endpoint) addressOf(peer *endpoint, key uint32) []byte {
	av := e.addressVector(peer.node, peer.qp.Number())
	be.PutUint32(av, key)
	return av
}

// addressVector encodes one with no key: a compact one, unless the route is global.
func (e *endpoint) addressVector(peer *node, qpn uint32) []byte {
	route := must(e.local.PathTo(peer.local.Address)).Route
	av := make([]byte, 48)
	be.PutUint32(av[8:], qpn)
	be.PutUint16(av[14:], route.DLID)
	if !route.Global {
		return av[:16]
	}
	av[8] |= 0x80
	mac := must(e.pd.ResolveMAC(route))
	copy(av[20:], mac[:])
	be.PutUint32(av[28:], 1<<30|uint32(route.SGIDIndex)<<20)
	copy(av[32:], route.DGID[:])
	return av
}

func TestDatagramOnInfiniBand(t *testing.T) {
	a, b := datagramPair(t, mlx5sim.Config{}, mlx5sim.Config{})
	b.srq.post(pointer(b.memory, 0, 100))
	a.do(opSend, a.addressOf(b, qkey), inline([]byte("hello")))
	c := b.rx.next(t)
	assert.Equal(t, append(make([]byte, grhSize), "hello"...), b.memory.Bytes[:c.length()])
	assert.Equal(t, a.local.Address.LID, be.Uint16(c[64+22:]))
	assert.Equal(t, a.qp.Number(), be.Uint32(c[64+24:]), "the sender, and no GRH")
}

func TestDatagramOnRoCECarriesItsIPHeader(t *testing.T) {
	a, b := datagramPair(t, mlx5sim.Config{RoCE: true}, mlx5sim.Config{RoCE: true})
	b.srq.post(pointer(b.memory, 0, 100))
	a.do(opSend, a.addressOf(b, qkey), inline([]byte("hello")))
	c := b.rx.next(t)
	assert.Equal(t, "hello", string(b.memory.Bytes[grhSize:c.length()]))
	assert.Equal(t, 1<<28|2<<24|a.qp.Number(), be.Uint32(c[64+24:]), "a header, of IPv4, and the sender")

	ip, sum := b.memory.Bytes[20:grhSize], 0
	assert.Equal(t, append(a.local.Address.GID.IP().AsSlice(), b.local.Address.GID.IP().AsSlice()...), ip[12:])
	for i := 0; i < len(ip); i += 2 {
		sum += int(be.Uint16(ip[i:]))
	}
	assert.Zero(t, sum%0xffff, "checksum")
}

func TestUndeliverableDatagramsAreDroppedSilently(t *testing.T) {
	a, b := datagramPair(t, mlx5sim.Config{}, mlx5sim.Config{MTU: 256})
	send := func(key uint32, size int) {
		require.Equal(t, kindRequest, a.do(opSend, a.addressOf(b, key), pointer(a.memory, 0, size)).kind())
	}
	send(qkey, 1) // nothing is posted
	b.srq.post(pointer(b.memory, 0, 1000))
	send(qkey+1, 1)
	send(qkey, 257)
	a.SetFaults(mlx5sim.Faults{DatagramLoss: 1})
	send(qkey, 1)
	b.rx.requireEmpty(t)
	assert.EqualValues(t, 4, a.Stats().DroppedDatagrams)

	a.SetFaults(mlx5sim.Faults{})
	send(qkey, 256)
	assert.Equal(t, grhSize+256, b.rx.next(t).length())
}

func TestAnOversizedDatagramStopsOnlyTheSendQueue(t *testing.T) {
	a, b := datagramPair(t, mlx5sim.Config{MTU: 1024}, mlx5sim.Config{})
	assert.Equal(t, localLength, a.do(opSend, a.addressOf(b, qkey), pointer(a.memory, 0, 1025)).syndrome())
	assert.Equal(t, devx.StateSendError, must(a.qp.Query()).State)
	a.srq.post(pointer(a.memory, 0, 100))
	b.do(opSend, b.addressOf(a, qkey))
	assert.Equal(t, kindSend, a.rx.next(t).kind())
}
