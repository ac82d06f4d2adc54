package ucttest

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

var interfaceAddress = Remote(func(n *Node, _ None) []byte { return n.Interface.Address() })

// Address returns the address of the peer's interface.
func (p *Peer) Address() []byte { return interfaceAddress(p, None{}) }

func testConnecting(t *testing.T, s Subject) {
	p := NewPair(t, s)
	address := p.Peer.Address()
	require.NoError(t, p.Interface.Reachable(address))
	require.ErrorIs(t, p.Endpoint.Connect(address), ucs.ErrInvalid, "connecting twice")

	ep := p.newEndpoint()
	p.refuses(ep, p.operations(p.window(GoSlice, 64)), ucs.ErrNotConnected)
	if err := ep.Connect(address); p.attr.ConnectToInterface {
		require.NoError(t, err)
		p.Works(ep)
	} else {
		require.ErrorIs(t, err, ucs.ErrInvalid)
	}

	// Endpoints come and go, each leaving its resources to the next.
	for range s.rounds(50) {
		ep := p.Connect(p.Peer)
		p.Works(ep)
		require.NoError(t, ep.Close())
		closeLastEndpoint(p.Peer, None{})
	}
	p.Works(p.Endpoint)

	if p.Interface.Reachable(p.Interface.Address()) == nil {
		a, b := p.newEndpoint(), p.newEndpoint()
		require.NoError(t, errors.Join(a.Connect(b.Address()), b.Connect(a.Address())))
		require.NoError(t, a.Enqueue((&stream{ep: a}).upTo(100)))
		p.AwaitStream(0, 100)
	}
}

var closeLastEndpoint = Remote(func(n *Node, _ None) None {
	require.NoError(n.T, n.Endpoints[len(n.Endpoints)-1].Close())
	return None{}
})

func testCloseFromCallbacks(t *testing.T, s Subject) {
	p := NewPair(t, s)
	ops := p.operations(p.window(GoSlice, 64))

	t.Log("a completion closes its endpoint, with more outstanding")
	ep, accepted, ended := p.Connect(p.Peer), 0, 0
	closing := func(error) {
		ended++
		require.NoError(t, ep.Close())
	}
	p.Works(ep)
	for _, o := range ops {
		if o.post(ep, &ucs.Completion{Done: closing}) == nil && o.completes {
			accepted++
		}
	}
	require.NoError(t, ep.Flush(uct.FlushRemote, &ucs.Completion{Done: closing}))
	p.Until("the endpoint to close", func() bool { return ep.Err() != nil })
	require.Equal(t, accepted+1, ended, "all end before Progress returns")

	t.Log("a request closes its endpoint")
	ep = p.Connect(p.Peer)
	require.NoError(t, ep.Enqueue(&uct.Request{Run: func() uct.Outcome {
		require.NoError(t, ep.Close())
		return uct.Finished
	}}))
	behind := &stream{ep: ep}
	require.NoError(t, ep.Enqueue(behind.upTo(1)))
	p.Until("the endpoint to close", func() bool { return ep.Err() != nil })
	require.ErrorIs(t, behind.err, ucs.ErrCanceled)
	p.Works(p.Endpoint)

	t.Log("a handler closes the interface, with more arriving")
	calls := 0
	p.handle(streamID, func(m uct.Message) {
		calls++
		require.NoError(t, p.Interface.Close())
		p.streams.receive(m) // the message is still readable
	})
	p.Peer.StartStream(0, 50)
	p.AwaitStream(0, 1)
	p.linger()
	require.Equal(t, 1, calls)
	require.NoError(t, p.Domain.Close())
}

func testUseAfterClose(t *testing.T, s Subject) {
	p := NewPair(t, s)
	w := p.window(Allocated, 64)
	ops, source := p.operations(w), p.memories[len(p.memories)-1]
	p.Works(p.Endpoint)

	require.NoError(t, errors.Join(source.Close(), source.Close()))
	_, err := source.PackKey()
	require.ErrorIs(t, err, ucs.ErrClosed)
	for _, o := range ops {
		if o.op == uct.OpAmZcopy || o.op == uct.OpPutZcopy || o.op == uct.OpGetZcopy {
			p.refuses(p.Endpoint, []operation{o}, ucs.ErrClosed)
		}
	}
	if w.Key != nil {
		require.NoError(t, errors.Join(w.Key.Close(), w.Key.Close()))
		for _, o := range p.operations(w) {
			if o.op >= uct.OpPutShort && o.op <= uct.OpAtomicFetch {
				p.refuses(p.Endpoint, []operation{o}, ucs.ErrClosed)
			}
		}
	}
	p.postedNothing(w)

	address := p.Peer.Address()
	require.ErrorIs(t, p.Domain.Close(), ucs.ErrBusy)
	require.NoError(t, errors.Join(p.Interface.Close(), p.Interface.Close(), p.Endpoint.Close(), p.Domain.Close(), p.Domain.Close()))
	p.refuses(p.Endpoint, ops, ucs.ErrClosed)
	for i, err := range []error{
		p.Endpoint.Flush(uct.FlushLocal, nil), p.Endpoint.Flush(uct.FlushCancel, nil), p.Endpoint.Probe(),
		p.Endpoint.Connect(address), p.Endpoint.Enqueue((&stream{}).upTo(1)),
		p.Interface.Flush(uct.FlushLocal, nil), p.Interface.Fence(), p.Interface.Reachable(address), p.Interface.SetHandler(0, nil),
		errorOf(p.Interface.NewEndpoint(uct.EndpointConfig{})),
		errorOf(p.Domain.Allocate(1, 0)), errorOf(p.Domain.Register(make([]byte, 1), 0)),
		errorOf(p.Domain.OpenInterface(p.Worker, uct.InterfaceConfig{})),
	} {
		require.ErrorIs(t, err, ucs.ErrClosed, "call %d", i)
	}
}

func errorOf[T any](_ T, err error) error { return err }

// postedNothing checks that, since one call to Works, nothing has reached the peer.
func (p *Pair) postedNothing(w *Window) {
	p.t.Helper()
	p.Works(p.Endpoint)
	p.Flush()
	w.Check()
	require.EqualValues(p.t, 2, peerCounters(p.Peer, None{}).Received.Calls)
	var calls uint64
	for _, tally := range p.Endpoint.Counters().Ops {
		calls += tally.Calls
	}
	require.EqualValues(p.t, 3, calls, "two messages and a flush were accepted")
}
