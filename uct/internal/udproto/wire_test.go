package udproto

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/rdma/ibpath"
)

// FuzzPacket hands a packet to an interface and its sentry, both as it is and as
// a peer that knows the session's numbers would send it. That session may end;
// nothing may panic, and another peer must not notice.
func FuzzPacket(f *testing.F) {
	n, a, b, ep := pair(f, nodeOptions{})
	n.filter = func(_ *simLink, _ uint32, packet []byte) bool {
		f.Add(packet)
		return true
	}
	say(f, a.connect(n.add(nodeOptions{mtu: ibpath.MTU256})), string(make([]byte, 600)))
	say(f, ep, "message")
	n.pass(time.Second)
	require.NoError(f, b.Close())
	n.filter = nil
	for kind := recordPart; kind <= recordClosed+1; kind++ {
		for _, size := range []byte{0, 8, 16, 21} {
			f.Add(append(append(make([]byte, headerSize), byte(kind), size, 0), make([]byte, min(size, 16))...))
		}
	}

	f.Fuzz(func(t *testing.T, packet []byte) {
		n, a, b, ep := pair(t, nodeOptions{})
		b.connect(a)
		bystander := n.add(nodeOptions{}).connect(a)
		say(t, ep, "outstanding")
		n.carry(a.options.qpn, packet)
		n.carry(a.options.qpn+1, packet)
		if s := a.driver.slots[0]; len(packet) >= headerSize {
			h := headerOf(packet)
			h.token, h.seq, h.ack = s.local, s.expected.Load()+h.seq%300, s.acked+h.ack%3
			known := append([]byte(nil), packet...)
			h.put(known)
			n.carry(a.options.qpn, known)
		}
		n.pass(20 * time.Millisecond)
		say(t, bystander, "still there")
		require.NoError(t, n.flush(bystander))
	})
}

func FuzzAddress(f *testing.F) {
	a := address{qpn: 2, sentry: maxQPN, incarnation: 1<<63 + 5, maxPacket: 300, port: ibpath.Address{LID: 1, MTU: ibpath.MTU256}}
	whole := a.append(nil)
	for n := range len(whole) + 1 {
		f.Add(whole[:n])
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		if a, err := parseAddress(b); err == nil {
			require.Equal(t, b, a.append(nil))
		}
	})
}
