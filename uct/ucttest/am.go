package ucttest

import (
	"bytes"
	"encoding/binary"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

func testAttributes(t *testing.T, s Subject) {
	a := NewPair(t, s).attr
	assert.GreaterOrEqual(t, a.Am.MaxShort, 32, "every transport has short messages")
	assert.GreaterOrEqual(t, a.Am.MaxBcopy, a.Am.MaxShort, "AmShortV goes as bcopy")
	assert.LessOrEqual(t, a.MaxAmHeader, a.Am.MaxZcopy)
	assert.Zero(t, a.Get.MaxShort, "there is no short get")
	assert.Zero(t, a.PeerTimeout, "keepalive is off")
	for _, limits := range []uct.Limits{a.Am, a.Put, a.Get} {
		assert.Equal(t, limits.MaxZcopy > 0, limits.MaxIOV > 0, "zcopy takes buffers: %+v", limits)
	}
}

// copying returns a packer of data.
func copying(data []byte) uct.Packer {
	return func(dst []byte) int { return copy(dst, data) }
}

// An amForm sends data, which lies in region. A form that copies is free to have
// data overwritten on return.
type amForm struct {
	name         string
	least, limit int
	copies       bool
	send         func(id uct.AmID, data []byte, region *uct.Region) error
}

func (p *Pair) amForms() []amForm {
	ep, am := p.Endpoint, p.attr.Am
	return []amForm{
		{"short", uct.AmHeaderSize, am.MaxShort, true, func(id uct.AmID, data []byte, _ *uct.Region) error {
			return ep.AmShort(id, binary.LittleEndian.Uint64(data), data[uct.AmHeaderSize:])
		}},
		{"short of two words", 2 * uct.AmHeaderSize, am.MaxShort, true, func(id uct.AmID, data []byte, _ *uct.Region) error {
			header := uct.Words{First: binary.LittleEndian.Uint64(data), Second: binary.LittleEndian.Uint64(data[uct.AmHeaderSize:])}
			return ep.AmShort2(id, header, data[2*uct.AmHeaderSize:])
		}},
		{"short iov", 0, am.MaxShort, true, func(id uct.AmID, data []byte, _ *uct.Region) error {
			return ep.AmShortV(id, [][]byte{data[:len(data)/3], nil, data[len(data)/3:]})
		}},
		{"bcopy", 0, am.MaxBcopy, true, func(id uct.AmID, data []byte, _ *uct.Region) error {
			// The packer often takes less than it asked for.
			n, err := ep.AmBcopy(id, min(len(data)+len(data)%3*100, am.MaxBcopy), copying(data))
			if err == nil {
				require.Equal(p.t, len(data), n)
			}
			return err
		}},
		{"zcopy", 0, am.MaxZcopy, false, func(id uct.AmID, data []byte, region *uct.Region) error {
			header := bytes.Clone(data[:min(len(data)*7%(p.attr.MaxAmHeader+1), len(data))])
			defer clear(header)
			return ep.AmZcopy(id, header, []uct.IOV{{Buf: data[len(header):], Region: region}}, nil)
		}},
	}
}

var logEveryID = Remote(func(n *Node, _ None) None {
	n.handle(streamID, n.logger(streamID))
	n.handle(discardID, n.logger(discardID))
	return None{}
})

func testActiveMessages(t *testing.T, s Subject) {
	forEachKind(t, s, func(p *Pair, kind Kind) {
		logEveryID(p.Peer, None{})
		for _, form := range p.amForms() {
			if form.limit == 0 || form.copies && kind == Allocated {
				continue
			}
			p.t.Log(form.name)
			spans, total := layOut(s.sizes(form.least, form.limit))
			source := p.local(kind, total)
			var want []message
			for i, span := range spans {
				id, data := uct.AmID(i%uct.NumAmIDs), span.of(source.Bytes())
				want = append(want, message{id, bytes.Clone(data)})
				p.Post(func() error { return form.send(id, data, source.Region) })
				if form.copies {
					clear(data)
				}
			}
			p.flush(p.Endpoint, uct.FlushLocal)
			clear(source.Bytes())
			p.expect(want...)
			require.NoError(p.t, source.Close())
		}
	})
}

// Both directions at once, far past any window: credits must flow back while
// both sides are blocked.
func testMessageStreams(t *testing.T, s Subject) {
	p, count := NewPair(t, s), s.rounds(10_000)
	out := &stream{ep: p.Endpoint}
	p.Peer.StartStream(1, count)
	require.NoError(t, p.Endpoint.Enqueue(out.upTo(count)))
	p.Until("a stream to leave", func() bool { return out.sent == count || out.err != nil })
	require.NoError(t, out.err)
	p.AwaitStream(1, count)
	p.awaitDelivery(out)
}

func testManyToOne(t *testing.T, s Subject) {
	const senders = 6
	p, count := NewPair(t, s), s.rounds(1000)
	p.Peer.StartStream(0, count)
	for id := 1; id < senders; id++ {
		if s.Process != nil {
			peer := StartPeer(t, s, noKeepalive)
			p.Connect(peer)
			peer.StartStream(id, count)
		} else {
			p.Connect(p.Peer)
			startStream(p.Peer, streamSpec{id, id, count})
		}
	}
	for id := range senders {
		p.AwaitStream(id, count)
	}
}

const keptID = 5

var keepMessages = Remote(func(n *Node, _ None) None {
	n.handle(keptID, func(m uct.Message) { n.kept = append(n.kept, m.Keep()) })
	return None{}
})

var releaseKept = Remote(func(n *Node, _ None) (all [][]byte) {
	for _, kept := range n.kept {
		all = append(all, bytes.Clone(kept.Data))
		kept.Release()
		kept.Release()
	}
	n.kept = nil
	return all
})

var closeInterface = Remote(func(n *Node, _ None) None {
	require.NoError(n.T, n.Interface.Close())
	return None{}
})

// More messages are kept than a transport has buffers, while others flow. The
// second lot outlives its interface.
func testKeptMessages(t *testing.T, s Subject) {
	p := NewPair(t, s)
	keepMessages(p.Peer, None{})
	for _, closing := range []bool{false, true} {
		var want [][]byte
		for i := range s.rounds(5000) {
			data := streamPayload(i, uct.AmHeaderSize+1+i*31%min(p.attr.Am.MaxBcopy, 700))
			want = append(want, data)
			p.Post(func() error { return errorOf(p.Endpoint.AmBcopy(keptID, len(data), copying(data))) })
		}
		p.Works(p.Endpoint)
		if closing {
			closeInterface(p.Peer, None{})
		}
		got := releaseKept(p.Peer, None{})
		require.Len(t, got, len(want))
		sameBytes(t, slices.Concat(want...), slices.Concat(got...), "kept messages")
	}
}

// A packer that lies or panics sends nothing and costs no resource, however often.
func testBadPackers(t *testing.T, s Subject) {
	forEachKind(t, s, func(p *Pair, kind Kind) {
		const size = 32
		w := p.window(kind, size)
		posts := []func(uct.Packer) (int, error){
			func(pack uct.Packer) (int, error) { return p.Endpoint.AmBcopy(1, size, pack) },
		}
		if p.attr.Put.MaxBcopy > 0 {
			posts = append(posts, func(pack uct.Packer) (int, error) { return p.Endpoint.PutBcopy(size, pack, w.Key, 0) })
		}
		for _, post := range posts {
			for range s.rounds(1000) {
				for _, lie := range []int{-1, size + 1} {
					err := p.try(func() error { return errorOf(post(func([]byte) int { return lie })) })
					require.ErrorIs(p.t, err, ucs.ErrInvalid)
				}
				require.PanicsWithValue(p.t, "packer", func() {
					p.Post(func() error { return errorOf(post(func([]byte) int { panic("packer") })) })
				})
			}
		}
		// What a failed packer wrote must not surface as a message later.
		err := p.try(func() error {
			return errorOf(p.Endpoint.AmBcopy(1, p.attr.Am.MaxBcopy, func(dst []byte) int { return -copy(dst, streamPattern) }))
		})
		require.ErrorIs(p.t, err, ucs.ErrInvalid)
		for range 10 {
			p.Works(p.Endpoint)
		}
		p.Flush()
		w.Check()
	})
}
