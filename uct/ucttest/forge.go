package ucttest

import (
	"bytes"
	"encoding/binary"
	"hash/crc32"
	"math"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// An Envelope is an address or a packed key taken apart, so that a test can
// change it and still get past the checksum.
type Envelope struct {
	head [10]byte // version, kind and domain
	// Fields are the transport's name; then an interface's and an endpoint's
	// address, or a key's bounds and what its driver packed.
	Fields [3][]byte
}

// OpenEnvelope takes a valid address or key apart.
func OpenEnvelope(b []byte) (e Envelope) {
	b = b[copy(e.head[:], b):]
	for i := range e.Fields {
		end := 2 + int(binary.LittleEndian.Uint16(b))
		e.Fields[i], b = bytes.Clone(b[2:end]), b[end:]
	}
	return e
}

// Domain returns the ID of the domain that made the envelope.
func (e Envelope) Domain() uint64 { return binary.LittleEndian.Uint64(e.head[2:]) }

// Seal puts the envelope together again.
func (e Envelope) Seal() []byte {
	b := e.head[:]
	for _, field := range e.Fields {
		b = append(binary.LittleEndian.AppendUint16(b, uint16(len(field))), field...)
	}
	return binary.LittleEndian.AppendUint32(b, crc32.ChecksumIEEE(b))
}

// Damage is always an error. Forgeries with a right checksum reach the driver's
// parser, which may accept them but must not panic. No endpoint is connected.
func testDamagedEnvelopes(t *testing.T, s Subject) {
	p := NewPair(t, s)
	parseKey := func(b []byte) error {
		key, err := p.Domain.UnpackKey(b)
		if err == nil {
			require.NoError(t, key.Close())
		}
		return err
	}
	p.damage(p.Peer.Address(), p.Interface.Reachable)
	p.damage(accept(p.Peer, p.newEndpoint().Address()), p.Interface.Reachable)
	if p.remoteAccess() != 0 {
		for _, kind := range []Kind{GoSlice, Allocated} {
			packed := p.window(kind, 64).Packed
			p.damage(packed, parseKey)
			require.ErrorIs(t, p.Interface.Reachable(packed), ucs.ErrInvalid)
		}
	}
	require.ErrorIs(t, parseKey(p.Peer.Address()), ucs.ErrInvalid)
	other := OpenEnvelope(p.Peer.Address())
	other.Fields[0] = []byte("pigeon")
	require.ErrorIs(t, p.Interface.Reachable(other.Seal()), ucs.ErrUnreachable)
	p.Works(p.Endpoint)
}

func (p *Pair) damage(good []byte, parse func([]byte) error) {
	require.NoError(p.t, parse(OpenEnvelope(good).Seal()))
	random := rand.New(rand.NewPCG(1, 2))
	mutate := func(b []byte) { b[random.IntN(len(b))] ^= byte(1 + random.IntN(255)) }
	for n := range good {
		require.ErrorIs(p.t, parse(good[:n:n]), ucs.ErrInvalid, "the first %d bytes", n)
	}
	for range p.subject.rounds(200) {
		b := bytes.Clone(good)
		mutate(b)
		require.ErrorIs(p.t, parse(b), ucs.ErrInvalid, "%x", b)
	}
	for field := 1; field <= 2; field++ {
		for n := range OpenEnvelope(good).Fields[field] {
			e := OpenEnvelope(good)
			mutate(e.Fields[field])
			_ = parse(e.Seal())
			e.Fields[field] = e.Fields[field][:n]
			_ = parse(e.Seal())
		}
	}
}

// A forgery is a key that passes the initiator's checks for 8 bytes at offset.
type forgery struct {
	name   string
	access uct.Access // that the region really has
	offset uint64
	forge  func(w *Window, bounds, driverKey []byte)
}

const forgedRegionSize = 63

func (p *Pair) forgeries() []forgery {
	all := p.remoteAccess()
	enlarge := func(_ *Window, bounds, _ []byte) { binary.LittleEndian.PutUint64(bounds, math.MaxInt64) }
	return []forgery{
		{"one byte past the end", all, forgedRegionSize - 7, enlarge},
		{"an offset that wraps", all, math.MaxInt64 - 15, enlarge},
		{"no permission", 0, 0, func(_ *Window, bounds, _ []byte) { bounds[8] = byte(all) }},
		{"read-only", uct.RemoteRead & all, 0, func(_ *Window, bounds, _ []byte) { bounds[8] = byte(all) }},
		{"a released key", all, 0, func(w *Window, _, _ []byte) { w.Close() }},
		{"a wrong key", all, 0, func(_ *Window, _, driverKey []byte) {
			for i := range driverKey {
				driverKey[i] ^= 0x50
			}
		}},
	}
}

// Each attempt gets an error, changes no byte, and costs only its own endpoint.
func testForgedKeys(t *testing.T, s Subject) {
	forEachKind(t, s, func(p *Pair, kind Kind) {
		p.need(p.remoteAccess() != 0, "remote access")
		for _, f := range p.forgeries() {
			for _, access := range []uct.Access{uct.RemoteWrite, uct.RemoteRead, uct.RemoteAtomic} {
				if p.remoteAccess()&access == 0 || f.access == access || s.Slow && kind == Allocated && access != uct.RemoteWrite {
					continue
				}
				p.t.Logf("%s, access %d", f.name, access)
				p.attemptForgery(f, kind, access)
			}
		}
		p.Works(p.Endpoint)
	})
}

func (p *Pair) attemptForgery(f forgery, kind Kind, access uct.Access) {
	w := p.Expose(kind, forgedRegionSize, f.access)
	e := OpenEnvelope(w.Packed)
	f.forge(w, e.Fields[1], e.Fields[2])
	key, err := p.Domain.UnpackKey(e.Seal())
	if err != nil {
		require.True(p.t, isOneOf(err, ucs.ErrRemoteAccess, ucs.ErrInvalid, ucs.ErrStale), "%v", err)
		return
	}
	ep, local := p.Connect(p.Peer), p.local(GoSlice, 8)
	before := bytes.Clone(local.Bytes())
	err = p.outcome(ep, func(comp *ucs.Completion) error {
		switch access {
		case uct.RemoteWrite:
			return p.putForms()[0].post(ep, local.Bytes(), local.Region, key, f.offset, comp)
		case uct.RemoteRead:
			return p.getForms()[0].post(ep, local.Bytes(), local.Region, key, f.offset, comp)
		}
		return ep.AtomicFetch64(uct.AtomicAdd, 1, key, f.offset, new(uint64), comp)
	})
	require.ErrorIs(p.t, err, ucs.ErrRemoteAccess)
	sameBytes(p.t, before, local.contents(p.t), "the buffer of a refused operation")
	if f.name != "a released key" || kind == GoSlice {
		w.Check()
	}
	require.NoError(p.t, ep.Close())
	closeLastEndpoint(p.Peer, None{})
}
