package ucttest

import (
	"errors"
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// An operation is one small call of the API, made with buffers and closures on
// the caller's stack.
type operation struct {
	name      string
	op        uct.Op
	bytes     int
	offered   bool
	completes bool // it takes a completion
	post      func(ep *uct.Endpoint, comp *ucs.Completion) error
}

// operationSize is the length of each operation that has a choice.
const operationSize = 24

// everyOperation returns each call that sends, offered or not. Messages go to
// discardID, and the rest to the start of w.
func (p *Pair) everyOperation(w *Window) []operation {
	const n = operationSize
	type (
		endpoint   = *uct.Endpoint
		completion = *ucs.Completion
	)
	local, a, key := p.local(GoSlice, 2*n), p.attr, w.Key
	src, dst, region := local.Bytes()[:n], local.Bytes()[n:], local.Region
	ops := []operation{
		{"AmShort", uct.OpAmShort, n, true, false, func(ep endpoint, _ completion) error {
			var payload [n - uct.AmHeaderSize]byte
			return ep.AmShort(discardID, 1, payload[:])
		}},
		{"AmShort2", uct.OpAmShort, n, true, false, func(ep endpoint, _ completion) error {
			var payload [n - 2*uct.AmHeaderSize]byte
			return ep.AmShort2(discardID, uct.Words{}, payload[:])
		}},
		{"AmShortV", uct.OpAmShort, n, true, false, func(ep endpoint, _ completion) error {
			var part [n / 2]byte
			return ep.AmShortV(discardID, [][]byte{part[:], part[:]})
		}},
		{"AmBcopy", uct.OpAmBcopy, n, true, false, func(ep endpoint, _ completion) error {
			var data [n]byte
			return errorOf(ep.AmBcopy(discardID, n, func(dst []byte) int { return copy(dst, data[:]) }))
		}},
		{"AmZcopy", uct.OpAmZcopy, n, a.Am.MaxZcopy > 0, true, func(ep endpoint, comp completion) error {
			var header [8]byte
			cut := min(len(header), a.MaxAmHeader)
			return ep.AmZcopy(discardID, header[:cut], []uct.IOV{{Buf: src[cut:], Region: region}}, comp)
		}},
		{"PostBatch", uct.OpAmShort, n, true, false, func(ep endpoint, _ completion) error {
			var payload [n - uct.AmHeaderSize]byte
			return errorOf(ep.PostBatch([]uct.BatchOp{{Op: uct.OpAmShort, ID: discardID, Data: payload[:]}}))
		}},
		{"PutShort", uct.OpPutShort, n, a.Put.MaxShort > 0, false, func(ep endpoint, _ completion) error {
			var data [n]byte
			return ep.PutShort(data[:], key, 0)
		}},
		{"PutBcopy", uct.OpPutBcopy, n, a.Put.MaxBcopy > 0, false, func(ep endpoint, _ completion) error {
			var data [n]byte
			return errorOf(ep.PutBcopy(n, func(dst []byte) int { return copy(dst, data[:]) }, key, 0))
		}},
		{"PutZcopy", uct.OpPutZcopy, n, a.Put.MaxZcopy > 0, true, func(ep endpoint, comp completion) error {
			return ep.PutZcopy(src, region, key, 0, comp)
		}},
		{"PutZcopyV", uct.OpPutZcopy, n, a.Put.MaxZcopy > 0, true, func(ep endpoint, comp completion) error {
			return ep.PutZcopyV([]uct.IOV{{Buf: src, Region: region}}, key, 0, comp)
		}},
		{"GetBcopy", uct.OpGetBcopy, n, a.Get.MaxBcopy > 0, true, func(ep endpoint, comp completion) error {
			return ep.GetBcopy(dst, key, 0, comp)
		}},
		{"GetZcopy", uct.OpGetZcopy, n, a.Get.MaxZcopy > 0, true, func(ep endpoint, comp completion) error {
			return ep.GetZcopy(dst, region, key, 0, comp)
		}},
		{"Fence", uct.OpFence, 0, true, false, func(ep endpoint, _ completion) error { return ep.Fence() }},
	}
	return append(ops, p.atomicOperations(key)...)
}

func (p *Pair) atomicOperations(key *uct.RemoteKey) (ops []operation) {
	for _, a := range everyAtomic() {
		name, result := fmt.Sprintf("%v%d", a.Op, 8*a.Size), new(fetched)
		ops = append(ops, operation{"fetching " + name, uct.OpAtomicFetch, int(a.Size), p.hasAtomic(a), true,
			func(ep *uct.Endpoint, comp *ucs.Completion) error { return postAtomic(ep, a, key, 0, result, comp) }})
		if a.Op < uct.AtomicSwap {
			ops = append(ops, operation{name, uct.OpAtomicPost, int(a.Size), p.hasAtomic(a), false,
				func(ep *uct.Endpoint, _ *ucs.Completion) error { return postAtomic(ep, a, key, 0, nil, nil) }})
		}
	}
	return ops
}

// operations returns those of everyOperation that the interface offers.
func (p *Pair) operations(w *Window) []operation {
	return slices.DeleteFunc(p.everyOperation(w), func(o operation) bool { return !o.offered })
}

// refuses checks that every operation on ep fails with want, and starts nothing.
func (p *Pair) refuses(ep *uct.Endpoint, ops []operation, want error) {
	p.t.Helper()
	for _, o := range ops {
		comp := track()
		require.ErrorIs(p.t, o.post(ep, &comp.Completion), want, o.name)
		require.Zero(p.t, comp.Pending()+comp.ends, o.name)
	}
}

var peerCounters = Remote(func(n *Node, _ None) uct.InterfaceCounters { return n.Interface.Counters() })

var removeHandler = Remote(func(n *Node, id uct.AmID) None {
	n.handle(id, nil)
	return None{}
})

func testCountersAndTracer(t *testing.T, s Subject) {
	for _, tracing := range []bool{false, true} {
		t.Run(fmt.Sprint("tracing=", tracing), func(t *testing.T) {
			var traces []uct.Trace
			config := uct.InterfaceConfig{Keepalive: noKeepalive}
			if tracing {
				config.Tracer = func(trace uct.Trace) { traces = append(traces, trace) }
			}
			p := NewPairWith(t, s, config)
			removeHandler(p.Peer, discardID)
			want, sent := p.postEveryOperation()
			p.Peer.StartStream(0, 1)
			p.AwaitStream(0, 1)
			require.Equal(t, want, p.Endpoint.Counters().Ops)
			require.Equal(t, uct.InterfaceCounters{Received: uct.Tally{Calls: 1, Bytes: uct.AmHeaderSize}}, p.Interface.Counters())

			messages := want[uct.OpAmShort].Calls + want[uct.OpAmBcopy].Calls + want[uct.OpAmZcopy].Calls
			p.Until("messages to be counted", func() bool { return peerCounters(p.Peer, None{}).Dropped >= messages })
			require.Equal(t, uct.InterfaceCounters{Received: uct.Tally{Calls: messages, Bytes: messages * operationSize}, Dropped: messages},
				peerCounters(p.Peer, None{}))
			if !tracing {
				return
			}
			require.Len(t, traces, len(sent)+1)
			for i, o := range sent {
				require.True(t, traces[i].Endpoint == p.Endpoint && traces[i].Op == o.op && traces[i].Length == o.bytes, "%s was traced as %v", o.name, traces[i])
			}
			arrival := traces[len(sent)]
			require.True(t, arrival.Endpoint == nil && arrival.ID == streamID, "an arrival was traced as %v", arrival)
		})
	}
}

// postEveryOperation posts what is offered and flushes, and sees the rest refused.
func (p *Pair) postEveryOperation() (tallies [uct.NumOps]uct.Tally, sent []operation) {
	for _, o := range p.everyOperation(p.window(Allocated, 64)) {
		if !o.offered {
			p.refuses(p.Endpoint, []operation{o}, errors.ErrUnsupported)
			continue
		}
		p.Post(func() error { return o.post(p.Endpoint, nil) })
		sent = append(sent, o)
	}
	p.Flush()
	sent = append(sent, operation{name: "Flush", op: uct.OpFlush})
	for _, o := range sent {
		tallies[o.op].Calls++
		tallies[o.op].Bytes += uint64(o.bytes)
	}
	return tallies, sent
}

// The count covers the whole process: posting, progress, the flush, the target
// and any software device.
func testNoAllocations(t *testing.T, s Subject) {
	forEachKind(t, s, func(p *Pair, kind Kind) {
		comp := &ucs.Completion{Done: func(error) {}}
		for _, o := range p.operations(p.window(kind, 64)) {
			once := func() {
				p.Post(func() error { return o.post(p.Endpoint, comp) })
				p.Post(func() error { return p.Endpoint.Flush(uct.FlushRemote, comp) })
				p.await(comp)
			}
			// A chance event, such as a resend, may allocate during one try.
			allocations := 1.0
			for try := 0; try < 3 && allocations > 0; try++ {
				allocations = testing.AllocsPerRun(max(s.rounds(20), 10), once)
			}
			assert.Zero(p.t, allocations, o.name)
		}
	})
}
