//go:build linux

package ring

import (
	"bytes"
	"encoding/binary"
	"math/rand/v2"
	"runtime"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/ucp/internal/link"
	"github.com/gouct/gouct/ucs"
)

// newEnds returns both ends of a segment, with no socket between them.
func newEnds(tb testing.TB) (from, to *Link) {
	segment, err := mem.NewSegment("test", segmentSize, true)
	require.NoError(tb, err)
	tb.Cleanup(func() { require.NoError(tb, segment.Close()) })
	end := func(s side) *Link {
		l := newLink(&channel{side: s, segment: segment, bell: new(bell)}, nil, "")
		l.in.wake, l.out.wake = func() {}, func() {}
		return l
	}
	return end(dialerSide), end(listenerSide)
}

func TestARingActsAsABytesBufferDoes(t *testing.T) {
	random := make([]byte, 2*ringSize)
	_, _ = rand.NewChaCha8([32]byte{}).Read(random) // never fails
	rapid.Check(t, func(r *rapid.T) {
		from, to := newEnds(t)
		var control bytes.Buffer
		size := rapid.OneOf(rapid.IntRange(1, 200), rapid.IntRange(1, 6000), rapid.IntRange(1, ringSize))
		read := func(r *rapid.T, want int) {
			got := make([]byte, want)
			for filled := 0; filled < want && control.Len() > 0; {
				n, err := to.Read(got[filled:])
				require.NoError(r, err)
				require.Positive(r, n)
				require.True(r, bytes.Equal(control.Next(n), got[filled:][:n]))
				filled += n
			}
		}
		r.Repeat(map[string]func(*rapid.T){
			"write": func(r *rapid.T) {
				want := size.Draw(r, "size")
				room, err := from.Room(want)
				require.NoError(r, err)
				if control.Len() == 0 {
					require.GreaterOrEqual(r, room, min(want, ringSize-2*slack), "an empty ring has room")
				}
				b := random[rapid.IntRange(0, ringSize).Draw(r, "from"):][:min(want, room)]
				head := rapid.IntRange(0, min(len(b), 100)).Draw(r, "head")
				require.NoError(r, from.Write(b[:head], b[head:]))
				control.Write(b)
			},
			"read": func(r *rapid.T) { read(r, size.Draw(r, "size")) },
			"peek": func(r *rapid.T) {
				head, body := to.Peek()
				require.Equal(r, control.Len() > 0, len(head) > 0)
				if len(head) > 0 {
					require.True(r, bytes.Equal(control.Next(len(head)), head) && bytes.Equal(control.Next(len(body)), body))
					require.Equal(r, len(head)+len(body), to.Skip())
				}
			},
			"drain": func(r *rapid.T) { read(r, control.Len()) },
			"check": func(*rapid.T) { _, _ = from.Check() },
		})
		read(r, control.Len())
		n, err := to.Read(make([]byte, 1))
		require.NoError(r, err)
		require.Zero(r, n, "old bytes pass for a record")
	})
}

func TestLightTrafficStaysInTheFirstPages(t *testing.T) {
	from, to := newEnds(t)
	message := bytes.Repeat([]byte{0xff}, 100)
	for range 10_000 {
		_, err := from.Room(len(message))
		require.NoError(t, err)
		require.NoError(t, from.Write(message, nil))
		n, err := to.Read(message)
		require.NoError(t, err)
		require.Equal(t, len(message), n)
	}
	require.NotContains(t, from.out.data[2*pageSize:], byte(0xff))
}

// A record that is cut in two misses ucp's direct path.
func TestAConversationKeepsItsRecordsWhole(t *testing.T) {
	from, to := newEnds(t)
	random := rand.New(rand.NewPCG(1, 2))
	for i := range 10_000 {
		message := bytes.Repeat([]byte{byte(i)}, 1+random.IntN(1<<random.IntN(15)))
		_, err := from.Room(len(message))
		require.NoError(t, err)
		require.NoError(t, from.Write(nil, message))
		head, body := to.Peek()
		require.True(t, bytes.Equal(message, slices.Concat(head, body)), "message %d, of %d bytes", i, len(message))
		to.Skip()
	}
}

// The writer publishes and then looks for a sleeper, while the reader says that it sleeps
// and then looks for a record. Without a barrier on either side, both can find nothing.
// This takes two processors to show.
func TestAReaderThatMissesARecordIsWoken(t *testing.T) {
	from, to := newEnds(t)
	var rung bool
	from.out.wake = func() { rung = true }
	var begun, written atomic.Int64
	await := func(word *atomic.Int64, round int64) {
		for polls := 1; word.Load() < round; polls++ {
			if polls%10_000 == 0 {
				runtime.Gosched()
			}
		}
	}
	var stop atomic.Bool
	go func() {
		for round := int64(1); ; round++ {
			await(&begun, round)
			if stop.Load() {
				written.Store(round)
				return
			}
			from.out.room(1)
			from.out.write([]byte{1}, nil)
			written.Store(round)
		}
	}()
	round, lost := int64(1), 0
	for end := time.Now().Add(300 * time.Millisecond); time.Now().Before(end); round++ {
		begun.Store(round)
		for range rand.N(400) { // about as long as the writer takes to start
			to.Readable()
		}
		to.arm(link.In)
		found := to.Readable()
		await(&written, round)
		if !found && !rung {
			lost++
		}
		rung = false
		to.disarm(link.In)
		n, err := to.Read(make([]byte, 1))
		require.NoError(t, err)
		require.Equal(t, 1, n)
	}
	stop.Store(true)
	begun.Store(round)
	await(&written, round)
	require.Zero(t, lost, "of %d wake-ups", round)
}

func TestAWriterThatWaitsForRoomIsWokenAndFindsIt(t *testing.T) {
	for _, size := range []int{1, 100, 5000, 40_000} {
		from, to := newEnds(t)
		rung, message := false, make([]byte, size)
		to.in.wake = func() { rung = true }
		for range 3 {
			for from.out.room(size) >= size {
				from.out.write(nil, message)
			}
			from.arm(link.Out)
			for rung = false; !rung; {
				n, err := to.Read(message)
				require.NoError(t, err)
				require.Positive(t, n, "the ring is empty, and its writer sleeps on")
			}
			require.Greater(t, from.out.room(ringSize), ringSize/4)
		}
	}
}

// A peer can write anything to the segment, at any time.
func FuzzSegment(f *testing.F) {
	le := binary.LittleEndian
	f.Add(le.AppendUint64(nil, 5), uint64(0))
	f.Add(le.AppendUint64(nil, skipFlag|ringSize), uint64(1<<63))
	f.Add(le.AppendUint64(nil, skipFlag), uint64(64))
	f.Add(le.AppendUint64(nil, alignedFlag|maxRecord), uint64(7))
	f.Add(le.AppendUint64(nil, 63<<leadShift|alignedFlag|1), uint64(ringSize-lineSize))
	f.Add(le.AppendUint64(nil, 63<<leadShift|1), uint64(ringSize-lineSize))
	from, to := newEnds(f)
	buf := make([]byte, 40_000)
	f.Fuzz(func(t *testing.T, junk []byte, head uint64) {
		to.in.position, to.in.rest, to.in.then = head%ringSize&^(lineSize-1), nil, nil
		copy(to.in.data[to.in.position:], junk)
		for range 4 {
			if _, err := to.Read(buf); err != nil {
				require.ErrorIs(t, err, ucs.ErrProtocol)
			}
		}
		*from.out.head, *from.out.milestone = from.out.free+head, from.out.free+head/2
		room, err := from.Room(len(junk))
		require.NoError(t, err)
		require.LessOrEqual(t, room, ringSize)
		require.NoError(t, from.Write(nil, buf[:min(room, len(buf))]))
	})
}
