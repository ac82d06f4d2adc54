package core

import (
	"bytes"
	"encoding/binary"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/self"
)

// victim returns an endpoint whose messages go nowhere, so that a test can play
// its peer.
func victim(t *testing.T) *Endpoint {
	w, err := NewWorker(Config{Transports: []uct.Transport{self.Transport{}}, Window: minWindow, MaxActive: minWindow})
	require.NoError(t, err)
	ep, peer := w.NewEndpoint(EndpointConfig{}), w.NewEndpoint(EndpointConfig{})
	own, err := ep.Offer("self")
	require.NoError(t, err)
	offer, err := peer.Offer("self")
	require.NoError(t, err)
	require.NoError(t, peer.Connect(own))
	require.NoError(t, ep.Connect(offer))
	ep.peerToken++
	return ep
}

func TestATruncatedOfferIsRefused(t *testing.T) {
	w := victim(t).w
	ep := w.NewEndpoint(EndpointConfig{})
	offer, err := ep.Offer("self")
	require.NoError(t, err)
	for n := range offer {
		require.ErrorIs(t, ep.Connect(offer[:n]), ucs.ErrInvalid)
	}
	require.NoError(t, w.Close())
}

// likely are the words that get past the first checks: small ones, the first
// tickets, and the edges.
var likely = [...]uint64{0, 0, 0, 1, 1, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 100, 3000,
	1<<32 | 1, 2<<32 | 2, 3<<32 | 3, 3<<32 | 1, 4<<32 | 3, maxEager, 1 << 63, 1<<64 - 1}

const scriptStep = 8

func randomScripts(count int) (scripts [][]byte) {
	rng := rand.NewChaCha8([32]byte{})
	for range count {
		script := make([]byte, 6*scriptStep)
		_, _ = rng.Read(script) // never fails
		scripts = append(scripts, script)
	}
	return scripts
}

func TestRandomMessagesFromAPeer(t *testing.T) {
	for _, script := range randomScripts(400) {
		playPeer(t, script)
	}
}

// The seeds are few, because the fuzzer spends 10 ms on each before it starts.
func FuzzMessagesFromAPeer(f *testing.F) {
	for _, script := range randomScripts(16) {
		f.Add(script)
	}
	f.Fuzz(playPeer)
}

var zeros = make([]byte, 9000)

func playPeer(t *testing.T, script []byte) {
	scratch := make([]byte, 0, 4096)
	ep, guarded := victim(t), bytes.Repeat([]byte{0xa5}, 300)
	ep.w.SetHandler(1, func(*Endpoint, []byte) bool { return true })
	var requests [6]Request
	for _, err := range []error{
		ep.SendSync(1, nil, &requests[0]), ep.Send(1, zeros[:3000], &requests[1]), ep.Write(zeros, &requests[2]),
		ep.w.Recv(1, 1, guarded[100:150], &requests[3]), ep.Read(guarded[150:200], &requests[4]),
	} {
		require.NoError(t, err)
	}
	for ; len(script) >= scriptStep; script = script[scriptStep:] {
		id := uct.AmID(min(script[0]%12, byte(idControl)))
		body := scratch
		for _, choice := range script[2:][:wordsOf[id]] {
			body = binary.LittleEndian.AppendUint64(body, likely[int(choice)%len(likely)])
		}
		body = append(body, zeros[:3000]...)[:max(0, len(body)+[]int{0, 0, 0, 0, 1, 100, 3000, -1}[script[1]%8])]
		ep.handle(id, body)
		if script[1] > 200 && !requests[5].Pending() {
			require.NoError(t, ep.w.Recv(0, 0, guarded[100:200], &requests[5]))
		}
		ep.w.Progress()
	}
	require.NoError(t, ep.w.Close())
	for i := range requests {
		require.False(t, requests[i].Pending())
	}
	require.Equal(t, 200, bytes.Count(guarded[:100], []byte{0xa5})+bytes.Count(guarded[200:], []byte{0xa5}))
}

func TestAPeerThatIgnoresItsCreditIsCutOff(t *testing.T) {
	for _, id := range []uct.AmID{idTagged, idStream} {
		ep := victim(t)
		for range minWindow/100 + 1 {
			ep.handle(id, make([]byte, 100))
		}
		require.ErrorIs(t, ep.Err(), ucs.ErrProtocol)
		require.NoError(t, ep.w.Close())
	}
}
