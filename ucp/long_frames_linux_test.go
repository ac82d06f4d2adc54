package ucp

import (
	"bytes"
	"io"
	"math/rand/v2"
	"net"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/ucp/internal/link"
	"github.com/gouct/gouct/ucp/internal/wire"
)

// overRawTCP returns a Conn, and the socket on which a test plays its peer.
func overRawTCP(t *testing.T, window, peerWindow int) (*Conn, net.Conn) {
	peer, conn := testenv.TCPPair(t)
	n, err := newNode(Config{Window: window})
	require.NoError(t, err)
	settings := n.settings()
	settings.Window = uint64(peerWindow)
	c := newConn()
	c.start(link.Over(conn), sessionInfo{ledger: new(ledger), config: &n.config, peer: settings, window: window})
	deadline := time.Now().Add(30 * time.Second)
	require.NoError(t, c.SetDeadline(deadline))
	require.NoError(t, peer.SetDeadline(deadline))
	t.Cleanup(func() {
		_, _ = peer.Close(), c.Close() // which may report what the peer has not read
		require.NoError(t, n.close())
	})
	return c, peer
}

func randomText(source *rand.ChaCha8, size int) string {
	b := make([]byte, size)
	_, _ = source.Read(b) // never fails
	return string(b)
}

// A Read's buffer is given whatever follows a long frame: a shorter or a longer one, a short one,
// a message, or part of a header.
func TestWhateverFollowsALongFrameArrivesIntact(t *testing.T) {
	for seed := range byte(12) {
		source := rand.NewChaCha8([32]byte{seed})
		random := rand.New(source)
		var said, stream []byte
		var messages []string
		var cuts []int // at which the peer pauses
		for range 60 {
			if random.IntN(2) == 0 {
				cuts = append(cuts, len(said)+random.IntN(2)*random.IntN(2*wire.MaxHeader))
			}
			f, size := wire.Frame{Type: wire.Stream}, 1+random.IntN(100)
			if random.IntN(4) > 0 {
				f.Flags, size = wire.Padded, longPayload*(1+random.IntN(3))+random.IntN(2)*size
			}
			payload := randomText(source, size)
			if random.IntN(5) == 0 {
				f.Type, f.Code, f.Size = wire.Message, uint16(wire.TagChannel), uint64(size)
				messages = append(messages, payload)
			} else {
				stream = append(stream, payload...)
			}
			said = append(said, frame(f, payload)...)
		}
		said = append(said, frame(wire.Frame{Type: wire.StreamEnd}, "")...)
		slices.Sort(cuts)

		c, peer := overRawTCP(t, 8<<20, minWindow)
		written := make(chan error, 1)
		go func() {
			var err error
			for from, i := 0, 0; i <= len(cuts) && err == nil; i++ {
				to := min(append(cuts, len(said))[i], len(said))
				_, err = peer.Write(said[from:to])
				from = to
				time.Sleep(200 * time.Microsecond)
			}
			written <- err
		}()
		var got []byte
		for err := error(nil); err != io.EOF; { //nolint:errorlint // only the bare one ends a stream
			require.NoError(t, err)
			buf := make([]byte, longPayload*(1+random.IntN(6))-random.IntN(2))
			var n int
			n, err = c.Read(buf)
			got = append(got, buf[:n]...)
			clear(buf) // the link must not refer to it any longer
		}
		require.NoError(t, <-written)
		require.True(t, bytes.Equal(stream, got), "seed %d: the stream differs", seed)
		for i, want := range messages {
			_, got, err := c.RecvNew(t.Context(), 0, AnyTag, 1<<20)
			require.NoError(t, err)
			require.True(t, want == string(got), "seed %d: message %d differs", seed, i)
		}
		s := c.line.session.Load()
		s.in.Lock()
		received := s.in.received
		s.in.Unlock()
		require.EqualValues(t, len(said), received, "a Goodbye confirms this count to the peer")
	}
}

func TestAGuessThatFillsItsReadLeavesTheRestInTheLink(t *testing.T) {
	c, peer := overRawTCP(t, defaultWindow, minWindow)
	payload, got := randomText(rand.NewChaCha8([32]byte{}), 2*longPayload), make([]byte, longPayload)
	for range 3 {
		sent := time.AfterFunc(time.Millisecond, func() {
			_, _ = peer.Write(frame(wire.Frame{Type: wire.Stream, Flags: wire.Padded}, payload)) // the Reads check
		})
		defer sent.Stop()
		for want := range slices.Chunk([]byte(payload), len(got)) {
			n, err := c.Read(got)
			require.NoError(t, err)
			require.Equal(t, len(want), n)
			require.True(t, bytes.Equal(want, got), "the payload differs")
		}
	}
}

func TestLongFramesOfTheStreamAreAlignedAndCarryItsCredit(t *testing.T) {
	const size = 2 * longPayload
	c, peer := overRawTCP(t, size, size)
	source := rand.NewChaCha8([32]byte{})
	// Each round uses up both windows, so the next needs the credit of this one.
	for round := range uint64(3) {
		request, got := randomText(source, size), make([]byte, size)
		_, err := peer.Write(frame(wire.Frame{Type: wire.Stream, Flags: wire.Padded, Key: (round + 1) * size}, request))
		require.NoError(t, err)
		_, err = io.ReadFull(c, got)
		require.NoError(t, err)
		_, err = c.Write(got)
		require.NoError(t, err)

		echo := make([]byte, cacheLine+size)
		_, err = io.ReadFull(peer, echo)
		require.NoError(t, err)
		var f wire.Frame
		require.NoError(t, f.Decode((*[wire.MaxHeader]byte)(echo)))
		require.Equal(t, wire.Frame{Type: wire.Stream, Flags: wire.Padded, Length: size, Key: (round + 2) * size}, f)
		require.True(t, request == string(echo[cacheLine:]), "the payload differs")
	}
}
