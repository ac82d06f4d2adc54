//go:build linux

package shm

import (
	"bytes"
	"encoding/binary"
	"errors"
	"os"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/netio/local"
	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/ucttest"
)

const halfID = 9

// falterInPacker makes the peer, at its next Progress, write half a message and
// then send itself a signal or, given none, panic. If it goes on, it finishes the
// message.
var falterInPacker = ucttest.Remote(func(n *ucttest.Node, signal syscall.Signal) ucttest.None {
	ep := n.Endpoints[0]
	n.Worker.NewTimer(func() {
		defer func() { _ = recover() }()
		require.NoError(n.T, ep.AmShort(halfID, 0, nil))
		_, _ = ep.AmBcopy(halfID, 1000, func(dst []byte) int {
			copy(dst, bytes.Repeat([]byte{1}, 500))
			if signal == 0 {
				panic("packer")
			}
			_ = unix.Tgkill(os.Getpid(), unix.Gettid(), signal)
			return 500 + copy(dst[500:], bytes.Repeat([]byte{2}, 500))
		})
	}).Reset(0)
	return ucttest.None{}
})

func TestSenderThatFaltersInItsPackerHoldsUpNobody(t *testing.T) {
	for name, signal := range map[string]syscall.Signal{"killed": syscall.SIGKILL, "stopped": syscall.SIGSTOP, "panicking": 0} {
		t.Run(name, func(t *testing.T) {
			testenv.CheckLeaks(t)
			s := acrossProcesses(t, Transport{})
			p := ucttest.NewPair(t, s)
			var got [][]byte
			require.NoError(t, p.Interface.SetHandler(halfID, func(m uct.Message) { got = append(got, bytes.Clone(m.Data)) }))
			falterInPacker(p.Peer, signal)
			p.Until("the message before", func() bool { return len(got) > 0 })

			for id := range 2 {
				other := ucttest.StartPeer(t, s, 0)
				p.Connect(other)
				other.StartStream(id, 3000)
			}
			p.AwaitStream(0, 3000)
			p.AwaitStream(1, 3000)
			require.Len(t, got, 1, "half a message arrived")

			switch signal {
			case syscall.SIGKILL:
				p.Until("the death", func() bool { return len(p.Failures) > 0 })
				require.ErrorIs(t, p.Endpoint.Err(), ucs.ErrPeerFailed)
				require.Len(t, p.Failures, 1)
				p.Peer.Kill()
				return
			case syscall.SIGSTOP:
				p.Until("the whole message", func() bool { p.Peer.Continue(); return len(got) > 1 })
				require.Equal(t, append(bytes.Repeat([]byte{1}, 500), bytes.Repeat([]byte{2}, 500)...), got[1])
			}
			p.Peer.StartStream(2, 100)
			p.AwaitStream(2, 100)
			require.Empty(t, p.Failures)
		})
	}
}

var sendNumbers = ucttest.Remote(func(n *ucttest.Node, count uint64) ucttest.None {
	for i := range count {
		require.NoError(n.T, n.Endpoints[0].AmShort(halfID, i, nil))
	}
	return ucttest.None{}
})

func TestLastMessagesComeBeforeTheFailure(t *testing.T) {
	const count = 10_000
	p := ucttest.NewPair(t, acrossProcesses(t, Transport{}))
	var got uint64
	require.NoError(t, p.Interface.SetHandler(halfID, func(m uct.Message) {
		if len(p.Failures) == 0 && binary.LittleEndian.Uint64(m.Data) == got {
			got++
		}
		m.Enough()
	}))
	sendNumbers(p.Peer, count)
	p.Peer.Kill()
	p.Until("the death", func() bool { return len(p.Failures) > 0 })
	require.EqualValues(t, count, got)
}

func TestClosingAnEndpointFailsItsPartner(t *testing.T) {
	p := ucttest.NewPair(t, inProcess(Transport{}))
	a, b := loopback(t, p)
	require.NoError(t, a.Close())
	p.Until("the failure", func() bool { return b.Err() != nil })
	require.ErrorIs(t, b.Err(), ucs.ErrPeerFailed)

	late, err := p.Interface.Connect(a.Address(), uct.EndpointConfig{})
	require.NoError(t, err)
	p.Until("the refusal", func() bool { return late.Err() != nil })
	require.ErrorIs(t, late.Err(), ucs.ErrStale)
}

func TestCorruptRingCostsOnlyItsEndpoint(t *testing.T) {
	forge := func(h header) func(*endpoint) {
		return func(ep *endpoint) {
			ep.tx.publish(h, cacheLine)
			ep.signal()
		}
	}
	for name, corrupt := range map[string]func(*endpoint){
		"too long":      forge(newHeader(0, cacheLine, longAlign, 1, maxMessage+1)),
		"unknown kind":  forge(newHeader(0, cacheLine, wordSize, kindLink+1, 0)),
		"empty request": forge(newHeader(0, cacheLine, wordSize, kindLink, 0)),
		"control word": func(ep *endpoint) {
			atomic.StoreUint64(ep.peerParked, 99)
			ep.signal()
		},
		"note": func(ep *endpoint) { _, _ = unix.Write(ep.connection.fd, []byte("nonsense")) },
	} {
		t.Run(name, func(t *testing.T) {
			testenv.CheckLeaks(t)
			p := ucttest.NewPair(t, inProcess(Transport{}))
			a, b := loopback(t, p)
			corrupt(driverOf(a))
			p.Until("both ends to fail", func() bool { return a.Err() != nil && b.Err() != nil })
			require.ErrorIs(t, a.Err(), ucs.ErrProtocol)
			require.ErrorIs(t, b.Err(), ucs.ErrProtocol)
			require.Zero(t, p.Interface.Counters().Received)
			p.Works(p.Endpoint)
		})
	}
}

func TestWipedBellIsMadeUpFor(t *testing.T) {
	p := ucttest.NewPairWith(t, inProcess(Transport{}), tidyOften)
	a, _ := loopback(t, p)
	p.Until("the channels to park", p.Worker.Arm)
	require.NoError(t, a.AmShort(1, 0, nil))
	clear(driverOf(a).iface.bell.page)
	p.Until("the message", func() bool { return p.Interface.Counters().Received.Calls == 1 })
}

func TestStrayConnectionsAreTurnedAway(t *testing.T) {
	testenv.CheckLeaks(t)
	p := ucttest.NewPair(t, inProcess(Transport{}))
	i := driverOf(p.Endpoint).iface
	hello := func(size, seals int) func(int) error {
		return func(socket int) error {
			fd, err := unix.MemfdCreate("stray", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
			require.NoError(t, err)
			defer closeFDs(fd)
			require.NoError(t, unix.Ftruncate(fd, int64(size)))
			_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, seals)
			return errors.Join(err, sendNote(socket, note{Kind: noteHello}, fd, fd, fd))
		}
	}
	write := func(b []byte) func(int) error {
		return func(socket int) error { return unix.Send(socket, b, 0) }
	}
	silent, err := local.Connect(i.address.name.abstract())
	require.NoError(t, err)
	defer closeFDs(silent)

	for name, greet := range map[string]func(int) error{
		"another protocol":          write([]byte("GET / HTTP/1.1\r\n")),
		"half a hello":              write(note{}.encode()[:9]),
		"a long one":                write(bytes.Repeat([]byte{protocolVersion}, 50_000)),
		"a hello without memory":    write(note{}.encode()),
		"a request first":           write(note{Kind: noteRequest}.encode()),
		"memory that could shrink":  hello(segmentSize, 0),
		"memory that is too little": hello(segmentSize-1, unix.F_SEAL_SHRINK),
	} {
		socket, err := local.Connect(i.address.name.abstract())
		require.NoError(t, err)
		require.NoError(t, greet(socket), name)
		p.Until("the hang-up", func() bool { return hungUp(socket) })
		goodbye, _, err := receiveNote(socket)
		require.NoError(t, err, name)
		require.Equal(t, farewellErrors[farewellProtocol], farewellErrors[goodbye.Reason], name)
		closeFDs(socket)
	}
	p.Peer.StartStream(0, 100)
	p.AwaitStream(0, 100)
	require.Empty(t, p.Failures)
}
