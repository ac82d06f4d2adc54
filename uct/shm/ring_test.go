//go:build linux

package shm

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"math"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/driver"
	"github.com/gouct/gouct/uct/ucttest"
)

// A testRing is both ends of a ring on the heap.
type testRing struct {
	w writer
	r reader
}

func newTestRing(lap uint64) *testRing {
	read := lap
	c := cursor{data: new([ringBytes]byte), position: lap, readAt: &read}
	return &testRing{writer{cursor: c, limit: lap, padding: frameAlign - 1, tail: lap}, reader{c}}
}

func (ring *testRing) write(t *testing.T, data []byte) bool {
	w, body := &ring.w, ring.w.bodyFor(len(data))
	size := w.sizeOf(body, len(data))
	if !w.fits(size) {
		ok, err := w.reserve(size)
		require.NoError(t, err)
		if !ok {
			return false
		}
	}
	copy(w.span(body, len(data)), data)
	w.publish(newHeader(w.position, size, body, 0, len(data)), size)
	return true
}

func TestOldPayloadIsNeverTakenForAHeader(t *testing.T) {
	ring := newTestRing(0)
	// Each line of this payload starts with the header that belongs there a lap later.
	payload := make([]byte, 4096)
	for at := uint64(cacheLine); at < uint64(len(payload)); at += cacheLine {
		binary.NativeEndian.PutUint64(payload[at-longAlign:], uint64(newHeader(ringSize+at, frameAlign, wordSize, 0, 0)))
	}
	for data := payload; ring.w.position < 2*ringSize; data = nil {
		require.True(t, ring.write(t, data))
		h, _ := ring.r.peek()
		ring.r.take(h)
		ring.r.release()
		require.False(t, ring.r.hasFrame())
	}
}

// The writer keeps a stale position while the reader catches up, and both cross
// each power of two at which a narrower counter would wrap.
func TestRingNeverOverwritesOrStaysFull(t *testing.T) {
	random := rand.NewChaCha8([32]byte{})
	pool := make([]byte, 2*maxMessage)
	_, _ = random.Read(pool)
	rng := rand.New(random)
	for _, lap := range []uint64{0, 1<<31 - ringSize, 1<<32 - ringSize, 1<<63 - ringSize, math.MaxUint64 - ringSize + 1} {
		ring := newTestRing(lap)
		var unread [][]byte
		for range 40 {
			next := func() []byte { return pool[rng.IntN(maxMessage):][:rng.IntN(maxMessage+1)>>rng.IntN(12)] }
			data := next()
			ring.w.padding = []uint64{frameAlign - 1, cacheLine - 1}[rng.IntN(2)]
			for ; ring.write(t, data); data = next() {
				unread = append(unread, data)
			}
			require.Greater(t, ring.w.position-ring.r.position, uint64(roomStep), "a writer waits only where a reader will look for it")
			for range 1 + rng.IntN(len(unread)) {
				h, ok := ring.r.peek()
				require.True(t, ok && bytes.Equal(unread[0], ring.r.take(h)))
				unread = unread[1:]
			}
			ring.r.release()
			require.Equal(t, len(unread) > 0, ring.r.hasFrame())
		}
		require.Greater(t, ring.r.position-lap, uint64(4*ringSize))
	}
}

func TestWriterRefusesImpossibleReadPositions(t *testing.T) {
	for _, position := range []uint64{ringSize - 1, 3 * ringSize, math.MaxUint64} {
		ring := newTestRing(ringSize)
		for ring.write(t, make([]byte, 100)) {
			continue
		}
		*ring.w.readAt = position
		_, err := ring.w.reserve(ringSize)
		require.ErrorIs(t, err, ucs.ErrProtocol)
	}
}

func driverOf(ep *uct.Endpoint) *endpoint { return (*driver.EndpointHost)(ep).Driver().(*endpoint) }

// loopback returns two endpoints of one interface, connected to each other.
func loopback(t testing.TB, p *ucttest.Pair) (a, b *uct.Endpoint) {
	a, err := p.Interface.NewEndpoint(uct.EndpointConfig{})
	require.NoError(t, err)
	b, err = p.Interface.NewEndpoint(uct.EndpointConfig{})
	require.NoError(t, err)
	require.NoError(t, a.Connect(b.Address()))
	require.NoError(t, b.Connect(a.Address()))
	p.Until("the welcomes", func() bool { return driverOf(a).ready && driverOf(b).ready })
	return a, b
}

// FuzzSegment writes any bytes over the control words and the start of a live
// channel's rings. Whatever becomes of that channel, the rest must work.
func FuzzSegment(f *testing.F) {
	frame := func(h header, body ...byte) []byte {
		return append(binary.NativeEndian.AppendUint64(nil, uint64(h)), body...)
	}
	f.Add([]byte{}, frame(newHeader(0, cacheLine, wordSize, 1, 3), 1, 2, 3), []byte{}, uint32(0))
	f.Add([]byte{}, frame(newHeader(0, cacheLine, wordSize, kindLink, 1), 4), frame(newHeader(0, frameAlign, 0, kindLink, 9)), uint32(0))
	f.Add([]byte{}, frame(newHeader(ringSize-frameAlign, 1<<16, cacheLine-1, 2, maxMessage)), []byte{}, uint32(ringSize-frameAlign))
	f.Add(bytes.Repeat([]byte{0x70}, controlSize), frame(newHeader(0, cacheLine, longAlign, 0, maxMessage+1)), frame(newHeader(0, 0, 0, 0, 0)), uint32(0))
	message := make([]byte, maxMessage/2)
	current := &struct{ testing.TB }{f} // the pair outlives each input, and reports to its test
	p := ucttest.NewPair(current, inProcess(Transport{}))
	for id := range uct.AmID(uct.NumAmIDs) {
		require.NoError(f, p.Interface.SetHandler(id, func(m uct.Message) { copy(message, m.Data) }))
	}
	f.Fuzz(func(t *testing.T, control, forward, back []byte, offset uint32) {
		current.TB = t
		defer func() { current.TB = f }()
		a, b := loopback(t, p)
		defer func() { require.NoError(t, errors.Join(a.Close(), b.Close())) }()
		sender, receiver := driverOf(a), driverOf(b).inbound
		at := uint64(offset) % ringSize &^ (frameAlign - 1)
		sender.tx.position, receiver.rx.position, receiver.received.streak = at, at, 3
		copy(sender.connection.segment[:controlSize], control)
		copy(sender.tx.data[at:], forward)
		copy(sender.rx.data[:], back)
		sender.iface.activate(&sender.channel)
		for range 20 {
			p.Worker.Progress()
			_ = a.AmShort(1, 0, message)
			p.Worker.Arm()
		}
		p.Works(p.Endpoint)
	})
}

func FuzzNote(f *testing.F) {
	f.Add(note{Kind: noteHello, Slot: 7}.encode(), 3)
	f.Add(note{Kind: noteGoodbye, Reason: farewellProtocol}.encode(), 0)
	f.Add([]byte("GET / HTTP/1.1\r\n"), 0)
	f.Fuzz(func(t *testing.T, b []byte, fds int) {
		n, err := decodeNote(b, fds)
		if err != nil {
			require.ErrorIs(t, err, ucs.ErrProtocol)
			return
		}
		require.Equal(t, b, n.encode())
		require.Equal(t, noteFDs[n.Kind], fds)
		require.Error(t, farewellErrors[n.Reason])
	})
}

var receiveAll = ucttest.Remote(func(n *ucttest.Node, _ ucttest.None) (events int) {
	for more := 1; more > 0; events += more {
		more = n.Worker.Progress()
	}
	return events
})

// A retry that finds room by itself must not leave the channel waiting for more,
// which a reader with so little to read would never report.
func TestRoomFoundByARetryIsReported(t *testing.T) {
	p := ucttest.NewPair(t, inProcess(Transport{}))
	w := p.Expose(ucttest.GoSlice, 8, uct.RemoteAll)
	put := func() error { return p.Endpoint.PutShort(w.Want, w.Key, 0) }
	p.Post(put)
	p.Peer.Pause()
	for put() == nil {
		continue
	}
	require.Positive(t, receiveAll(p.Peer, ucttest.None{}))
	require.NoError(t, put())
	require.NoError(t, p.Endpoint.Fence())
	var flushed ucs.Completion
	require.NoError(t, p.Endpoint.Flush(uct.FlushRemote, &flushed))
	p.Until("the sender to be ready to sleep", p.Worker.Arm)

	p.Peer.Resume()
	p.Peer.Detach()
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
	defer cancel()
	require.NoError(t, p.Endpoint.Await(ctx, &flushed))
}
