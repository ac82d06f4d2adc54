package udproto

import (
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/ucttest"
)

// crowd connects a to count peers that exist only as answers to its packets, so
// that all the memory used is a's. Each endpoint sends a full packet.
func crowd(t testing.TB, n *network, a *node, count int) {
	const firstQPN = 1000
	locals := make([]token, count)
	n.filter = func(_ *simLink, qpn uint32, packet []byte) bool {
		peer, h := (qpn-firstQPN)/2, headerOf(packet)
		var answer [helloSize]byte
		if hi, ok := parseHello(packet); ok {
			locals[peer] = hi.sender
			reply := hello{header{token: hi.sender, kind: kindHello}, hi.from.incarnation, 1, address{qpn, qpn + 1, hi.target, hi.from.maxPacket, hi.from.port}}
			n.carry(a.options.qpn, reply.encode(&answer))
		} else if h.kind&kindMask == kindData {
			header{token: locals[peer], position: position{ack: h.seq + 1}, kind: kindAck}.put(answer[:])
			n.carry(a.options.qpn, answer[:ackSize])
		}
		return false
	}
	envelope := ucttest.OpenEnvelope(a.Address())
	for peer := range uint32(count) {
		to := address{firstQPN + 2*peer, firstQPN + 2*peer + 1, uint64(peer), a.link.port.MTU.Bytes(), a.link.port}
		envelope.Fields[1] = to.append(nil)
		ep, err := a.Connect(envelope.Seal(), uct.EndpointConfig{})
		require.NoError(t, err)
		say(t, ep, string(make([]byte, a.Attributes().Am.MaxShort)))
		if peer%200 == 0 {
			n.pass(time.Millisecond)
		}
	}
	var flushed ucs.Completion
	require.NoError(t, a.Flush(uct.FlushRemote, &flushed))
	n.until(func() bool { return flushed.Pending() == 0 })
	require.NoError(t, flushed.Err())
}

func heapInUse() int {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return int(stats.HeapInuse)
}

func TestTenThousandQuietPeers(t *testing.T) {
	const count = 10_000
	n := newNetwork(t, 1)
	a := n.add(nodeOptions{})
	before := heapInUse()
	crowd(t, n, a, count)
	n.pass(2 * a.Attributes().PeerTimeout)
	each := (heapInUse() - before) / count
	t.Logf("%d bytes for each peer and its endpoint", each)
	require.Less(t, each, 2<<10)
	require.Len(t, a.driver.directory.sessions, count, "keepalive must lose none")
}

func BenchmarkIdleProgress(b *testing.B) {
	for name, count := range map[string]int{"1 peer": 1, "10000 peers": 10_000} {
		b.Run(name, func(b *testing.B) {
			n := newNetwork(b, 1)
			a := n.add(nodeOptions{})
			crowd(b, n, a, count)
			for b.Loop() {
				a.worker.Progress()
			}
		})
	}
}
