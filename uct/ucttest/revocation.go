package ucttest

import (
	"math/bits"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// outcome posts an operation and flushes it, and returns the first error.
func (p *Pair) outcome(ep *uct.Endpoint, post func(*ucs.Completion) error) error {
	var comp ucs.Completion
	err := p.try(func() error { return post(&comp) })
	if err == nil {
		err = ep.Flush(uct.FlushRemote, &comp)
	}
	p.Until("an outcome", func() bool { return comp.Pending() == 0 })
	if err == nil {
		err = comp.Err()
	}
	return err
}

// The initiator makes no progress between the close and its write, so it cannot have
// been told.
func testClosedEndpointEndsAccess(t *testing.T, s Subject) {
	forEachKind(t, s, func(p *Pair, kind Kind) {
		p.need(p.attr.CPUAtomics, "access that a CPU serves")
		size := 256 << 10
		if s.Slow {
			size = 4 << 10
		}
		w, local := p.window(kind, size), p.local(kind, size)
		writes := []func(*uct.Endpoint, *ucs.Completion) error{
			func(ep *uct.Endpoint, _ *ucs.Completion) error { return ep.PutShort(local.Bytes()[:8], w.Key, 0) },
			func(ep *uct.Endpoint, _ *ucs.Completion) error { return ep.AtomicPost64(uct.AtomicAdd, 1, w.Key, 0) },
			func(ep *uct.Endpoint, comp *ucs.Completion) error {
				return ep.PutZcopy(local.Bytes(), local.Region, w.Key, 0, comp)
			},
		}
		for i, write := range writes {
			ep := p.Connect(p.Peer)
			for range 2 { // which leaves the transport with the key at hand
				require.NoError(p.t, p.outcome(ep, func(*ucs.Completion) error { return ep.PutShort(w.Want[:8], w.Key, 0) }))
			}
			closeLastEndpoint(p.Peer, None{})
			_ = write(ep, nil) // which may be accepted, and fail later
			require.Error(p.t, p.outcome(ep, func(comp *ucs.Completion) error { return write(ep, comp) }), "write %d", i)
			w.Check()
			require.NoError(p.t, ep.Close())
		}
	})
}

// Each region takes the place of the last, at the same address and in the same slot
// of whatever table the transport has.
var reregister = Remote(func(n *Node, times int) (keys [][]byte) {
	m := n.memories[len(n.memories)-1]
	buf := m.Bytes()
	for range times {
		require.NoError(n.T, m.Close())
		var err error
		m.Region, err = n.Domain.Register(buf, m.spec.Access)
		require.NoError(n.T, err)
		key, err := m.PackKey()
		require.NoError(n.T, err)
		keys = append(keys, key)
	}
	return keys
})

func testKeysAreSecretAndStayDead(t *testing.T, s Subject) {
	p := NewPair(t, s)
	p.need(p.attr.CPUAtomics, "access that a CPU serves")
	w := p.window(GoSlice, 8)
	first := OpenEnvelope(w.Packed).Fields[2]
	changed, seen := make([]byte, len(first)), map[string]bool{string(first): true}
	for _, packed := range reregister(p.Peer, 512) {
		key := OpenEnvelope(packed).Fields[2]
		require.False(t, seen[string(key)], "a key was used again")
		seen[string(key)] = true
		for i := range key {
			changed[i] |= key[i] ^ first[i]
		}
	}
	varying := 0
	for _, b := range changed {
		varying += bits.OnesCount8(b)
	}
	require.GreaterOrEqual(t, varying, 40, "bits that differ between keys for the same bytes")
	err := p.outcome(p.Endpoint, func(*ucs.Completion) error { return p.Endpoint.PutShort(make([]byte, 8), w.Key, 0) })
	require.ErrorIs(t, err, ucs.ErrRemoteAccess)
	w.Check()
}
