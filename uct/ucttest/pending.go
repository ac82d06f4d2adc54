package ucttest

import (
	"errors"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// A receiver that does nothing holds its sender back, a refusal has no effect,
// and all that was accepted arrives once it goes on.
func testBackPressure(t *testing.T, s Subject) {
	p := NewPair(t, s)
	out := &stream{ep: p.Endpoint}
	p.Works(p.Endpoint)
	for range 3 {
		p.Peer.Pause()
		p.fill(out)
		before, packed := p.Endpoint.Counters(), false
		_, err := p.Endpoint.AmBcopy(discardID, p.attr.Am.MaxBcopy, func([]byte) int {
			packed = true
			return 0
		})
		require.Equal(t, err == nil, packed, "a packer runs only if its operation is accepted")
		if errors.Is(err, ucs.ErrNoResource) {
			before.NoResource++
			require.Equal(t, before, p.Endpoint.Counters())
		}
		p.Peer.Resume()
		p.awaitDelivery(out)
	}
}

func testPendingOrder(t *testing.T, s Subject) {
	const requests = 20
	p := NewPair(t, s)
	ops, out := p.operations(p.window(Allocated, 64)), &stream{ep: p.Endpoint}
	p.Works(p.Endpoint)
	p.Peer.Pause()
	p.fill(out)
	var order []int
	total := out.sent
	for i := range requests {
		total += s.rounds(100)
		r := out.upTo(total)
		run := r.Run
		r.Run = func() uct.Outcome {
			order = append(order, i)
			return run()
		}
		require.NoError(t, p.Endpoint.Enqueue(r))
	}
	flushed := track()
	require.NoError(t, p.Endpoint.Flush(uct.FlushLocal, &flushed.Completion))
	p.Peer.Resume()
	p.Until("the queue to drain", func() bool {
		if out.sent < total {
			require.ErrorIs(t, p.Endpoint.AmShort(1, 0, nil), ucs.ErrNoResource, "a new send overtook the queue")
			require.Zero(t, flushed.ends, "the flush overtook the queue")
		}
		if len(order) < 3 {
			p.refuses(p.Endpoint, ops, ucs.ErrNoResource)
		}
		return flushed.ends > 0
	})
	require.NoError(t, errors.Join(out.err, flushed.Err()))
	require.True(t, slices.IsSorted(order), "requests ran out of order")
	require.Equal(t, total, out.sent)
	p.awaitDelivery(out)
	p.Works(p.Endpoint)
}

// No endpoint starves while the others always have more to send.
func testPendingFairness(t *testing.T, s Subject) {
	p, count := NewPair(t, s), s.rounds(2000)
	var streams []*stream
	behind := func() bool { return slices.ContainsFunc(streams, func(s *stream) bool { return s.sent < count }) }
	for id := range 4 {
		out := &stream{ep: p.Connect(p.Peer), id: id}
		p.Works(out.ep)
		streams = append(streams, out)
	}
	for _, out := range streams {
		require.NoError(t, out.ep.Enqueue(out.request(behind)))
	}
	p.Until("every endpoint to have its turns", func() bool { return !behind() })
	for _, out := range streams {
		p.awaitDelivery(out)
	}
}

func testPendingPurge(t *testing.T, s Subject) {
	p := NewPair(t, s)
	out := &stream{ep: p.Endpoint}
	p.Works(p.Endpoint)
	p.Peer.Pause()
	p.fill(out)
	var dropped []int
	for i := range 5 {
		require.NoError(t, p.Endpoint.Enqueue(&uct.Request{
			Run: func() uct.Outcome {
				t.Error("a purged request ran")
				return uct.Finished
			},
			Dropped: func(err error) {
				require.ErrorIs(t, err, ucs.ErrCanceled)
				dropped = append(dropped, i)
			},
		}))
	}
	var flushed ucs.Completion
	require.NoError(t, p.Endpoint.Flush(uct.FlushRemote, &flushed))
	p.Endpoint.Purge()
	require.Equal(t, []int{0, 1, 2, 3, 4}, dropped)
	p.Peer.Resume()
	p.await(&flushed)
	p.Post(out.send)
	p.awaitDelivery(out)
}
