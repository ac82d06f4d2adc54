package ucttest

import (
	"bytes"
	"context"
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

const snapshotID = 6

// snapshotOnMessage makes a message log what a region holds at its arrival.
var snapshotOnMessage = Remote(func(n *Node, id int) None {
	n.handle(snapshotID, func(uct.Message) {
		n.inbox = append(n.inbox, message{snapshotID, bytes.Clone(n.memories[id].Bytes())})
	})
	return None{}
})

// Each round fences a slow operation before a quick one that would overtake it.
func testFence(t *testing.T, s Subject) {
	forEachKind(t, s, func(p *Pair, kind Kind) {
		p.need(p.attr.Put.MaxZcopy > 0 && p.attr.Put.MaxShort > 0 && p.attr.Get.MaxZcopy > 0, "put and get")
		size := min(32<<10, p.attr.Put.MaxZcopy, p.attr.Get.MaxZcopy) &^ 7
		ep, w, source, sink := p.Endpoint, p.window(kind, size), p.local(kind, size), p.local(kind, size)
		last := uint64(size - 8)
		snapshotOnMessage(p.Peer, w.id)
		for round := range s.rounds(20) {
			fence := []flusher{ep, p.Interface}[round%2].Fence
			inOrder := func(posts ...func() error) {
				for _, post := range posts {
					p.Post(post)
					p.Post(fence)
				}
			}
			copy(source.Bytes(), pattern(round, size))
			copy(w.Want, source.Bytes())
			copy(w.Want[last:], "overtake")
			inOrder(func() error { return ep.PutZcopy(source.Bytes(), source.Region, w.Key, 0, nil) },
				func() error { return ep.PutShort([]byte("overtake"), w.Key, last) })
			if add := (uct.Atomic{Op: uct.AtomicAdd, Size: 8, Value: 0x0102}); p.hasAtomic(add) {
				simulate(add, w.Want[last:])
				inOrder(func() error { return postAtomic(ep, add, w.Key, last, nil, nil) })
			}
			read := bytes.Clone(w.Want)
			copy(w.Want[last:], "too late")
			inOrder(func() error { return ep.GetZcopy(sink.Bytes(), sink.Region, w.Key, 0, nil) },
				func() error { return ep.PutShort([]byte("too late"), w.Key, last) },
				func() error { return ep.AmShort(snapshotID, 0, nil) })
			p.expect(message{snapshotID, w.Want})
			p.Flush()
			sameBytes(p.t, read, sink.Bytes(), "a get between fences")
		}
	})
}

func testFlush(t *testing.T, s Subject) {
	forEachKind(t, s, func(p *Pair, kind Kind) {
		endpoints := []*uct.Endpoint{p.Endpoint, p.Connect(p.Peer), p.Connect(p.Peer)}
		p.newEndpoint() // never connected, and no obstacle
		ops := p.operations(p.window(kind, 64))
		for _, scope := range []uct.FlushScope{uct.FlushLocal, uct.FlushRemote} {
			p.flushEndsLast(p.Endpoint, scope, endpoints[:1], ops)
			p.flushEndsLast(p.Interface, scope, endpoints, ops)
			p.flushEndsLast(p.Endpoint, scope, nil, nil)
			p.flushEndsLast(p.Interface, scope, nil, nil)
			require.NoError(p.t, p.Endpoint.Flush(scope, nil))
		}
		if len(p.putForms()) > 0 {
			p.flushMakesVisible(p.Endpoint, kind, endpoints[:1])
			p.flushMakesVisible(p.Interface, kind, endpoints)
		}
	})
}

// flushEndsLast checks that each operation ends once, before the flush.
func (p *Pair) flushEndsLast(f flusher, scope uct.FlushScope, endpoints []*uct.Endpoint, ops []operation) {
	var comps []*tracked
	for _, ep := range endpoints {
		for _, o := range ops {
			comp := track()
			p.Post(func() error { return o.post(ep, &comp.Completion) })
			require.Zero(p.t, comp.ends, "%s ended inside its own call", o.name)
			if o.completes {
				comps = append(comps, comp)
			}
		}
	}
	flushes, early := 0, 0
	require.NoError(p.t, f.Flush(scope, &ucs.Completion{Done: func(err error) {
		require.NoError(p.t, err)
		flushes++
		for _, comp := range comps {
			early += comp.Pending()
		}
	}}))
	require.Zero(p.t, flushes, "the flush ended inside its own call")
	p.Until("the flush", func() bool { return flushes > 0 })
	require.Zero(p.t, early, "operations that the flush did not wait for")
	p.flush(f, scope)
	require.Equal(p.t, 1, flushes)
	for _, comp := range comps {
		require.Equal(p.t, 1, comp.ends)
		require.NoError(p.t, comp.Err())
	}
}

// flushMakesVisible looks at the target as soon as the flush ends, by a channel
// that the transport knows nothing of.
func (p *Pair) flushMakesVisible(f flusher, kind Kind, endpoints []*uct.Endpoint) {
	const each = 16 << 10
	w, source := p.window(kind, each*len(endpoints)), p.local(kind, each*len(endpoints))
	forms := p.putForms()
	for round := range p.subject.rounds(30) {
		form := forms[round%len(forms)]
		for i, ep := range endpoints {
			s := span{i * each, min(each, form.limit)}
			data := s.of(source.Bytes())
			copy(data, pattern(round*8+i, s.n))
			copy(s.of(w.Want), data)
			p.Post(func() error { return form.post(ep, data, source.Region, w.Key, s.offset(), nil) })
		}
		if round%2 == 1 { // a local flush must not satisfy the remote one
			p.flush(f, uct.FlushLocal)
			clear(source.Bytes())
		}
		p.flush(f, uct.FlushRemote)
		w.Check()
	}
}

func testCloseAfterFlush(t *testing.T, s Subject) {
	p := NewPair(t, s)
	send := func(id int) *stream {
		out := &stream{ep: p.Connect(p.Peer), id: id}
		for range 100 {
			p.Post(out.send)
		}
		return out
	}
	flushed := send(0)
	p.flush(flushed.ep, uct.FlushLocal)
	require.NoError(t, flushed.ep.Close())
	p.awaitDelivery(flushed)

	p.Peer.Detach()
	shut := send(1)
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	require.NoError(t, shut.ep.Shutdown(ctx))
	require.NoError(t, p.close())
	p.awaitDelivery(shut)
}

// A backlog is unfinished work of every kind on one endpoint.
type backlog struct {
	comps   []*tracked
	flush   *tracked // behind a request that never finishes
	dropped []error
}

// stall pauses the peer and gives ep a backlog.
func (p *Pair) stall(ep *uct.Endpoint, ops []operation) *backlog {
	p.Works(ep)
	p.Peer.Pause()
	b := &backlog{flush: track()}
	for _, o := range ops {
		comp := track()
		if err := o.post(ep, &comp.Completion); !errors.Is(err, ucs.ErrNoResource) {
			require.NoError(p.t, err, o.name)
			if o.completes {
				b.comps = append(b.comps, comp)
			}
		}
	}
	sent := track()
	require.NoError(p.t, ep.Flush(uct.FlushRemote, &sent.Completion))
	b.comps = append(b.comps, sent)
	endless := (&stream{ep: ep, id: len(p.Endpoints)}).request(func() bool { return true })
	endless.Dropped = func(err error) { b.dropped = append(b.dropped, err) }
	require.NoError(p.t, ep.Enqueue(endless))
	require.NoError(p.t, ep.Flush(uct.FlushLocal, &b.flush.Completion))
	return b
}

// endedBy checks that all has ended once, with reason if it failed.
func (b *backlog) endedBy(t *testing.T, reason error) {
	t.Helper()
	for _, comp := range append(b.comps, b.flush) {
		require.Equal(t, 1, comp.ends, "the ends of an operation")
		require.Zero(t, comp.Pending())
		if comp.Err() != nil || comp == b.flush {
			require.ErrorIs(t, comp.Err(), reason)
		}
	}
	require.Len(t, b.dropped, 1)
	require.ErrorIs(t, b.dropped[0], reason)
}

func testCancel(t *testing.T, s Subject) {
	p := NewPair(t, s)
	ops := p.operations(p.window(GoSlice, 64))
	for _, c := range []struct {
		name  string
		stop  func(*uct.Endpoint)
		after error
	}{
		{"Endpoint.Flush", func(ep *uct.Endpoint) { p.flush(ep, uct.FlushCancel) }, ucs.ErrCanceled},
		{"Endpoint.Close", func(ep *uct.Endpoint) { require.NoError(t, ep.Close()) }, ucs.ErrClosed},
		{"Interface.Flush", func(*uct.Endpoint) { p.flush(p.Interface, uct.FlushCancel) }, ucs.ErrCanceled},
		{"Interface.Close", func(*uct.Endpoint) { require.NoError(t, p.Interface.Close()) }, ucs.ErrClosed},
	} {
		t.Log(c.name)
		ep := p.Connect(p.Peer)
		b := p.stall(ep, ops)
		c.stop(ep)
		b.endedBy(t, ucs.ErrCanceled)
		p.refuses(ep, ops, c.after)
		p.Peer.Resume()
		p.linger()
		b.endedBy(t, ucs.ErrCanceled)
	}
	require.Empty(t, p.Failures, "canceling is not a failure")
}

// Once Await has given up on a get, the late data never reaches its buffer.
func testAwait(t *testing.T, s Subject) {
	forEachKind(t, s, func(p *Pair, kind Kind) {
		p.need(len(p.getForms()) > 0, "get")
		const size = 64 << 10
		w, sink := p.window(kind, size), p.local(GoSlice, size)
		expired, cancel := context.WithCancel(p.t.Context())
		cancel()
		for i, form := range p.getForms() {
			ep := p.Connect(p.Peer)
			p.Works(ep)
			p.Peer.Pause()
			var comp ucs.Completion
			buf := sink.Bytes()[:min(size, form.limit)]
			p.Post(func() error { return form.post(ep, buf, sink.Region, w.Key, 0, &comp) })
			if finished := comp.Pending() == 0; !finished {
				require.ErrorIs(p.t, ep.Await(expired, &comp), context.Canceled)
				require.ErrorIs(p.t, ep.Err(), ucs.ErrCanceled)
			}
			require.Zero(p.t, comp.Pending())
			reused := pattern(i, size)
			copy(sink.Bytes(), reused)
			p.Peer.Resume()
			p.linger()
			sameBytes(p.t, reused, sink.contents(p.t), "a buffer that was handed back")
		}
		require.NoError(p.t, sink.Close())
		p.Works(p.Endpoint)
	})
}
