package ucx

import (
	"context"
	"encoding/binary"
	"fmt"
	"math"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/ucx/internal/wire"
)

// Remote is memory of a connection's peer. It holds no resource.
type Remote struct {
	conn    *Conn
	address uint64
	size    int
	key     wire.Key
}

// Open gives access to size bytes at an address in the peer. key is what the peer got
// from ucp_rkey_pack for that memory. Accesses through the result stay within that range,
// and over TCP that is the only check: UCX itself checks nothing, so a wrong address or
// size corrupts or crashes the peer.
func (c *Conn) Open(address uint64, size int, key []byte) (*Remote, error) {
	k, err := wire.ParseKey(key)
	if err != nil {
		return nil, fmt.Errorf("%w: not a packed UCX key: %s", ucs.ErrInvalid, err.Error())
	}
	if address == 0 || size < 0 || uint64(size) > math.MaxUint64-address {
		return nil, fmt.Errorf("%w: %d bytes at %#x", ucs.ErrInvalid, size, address)
	}
	return &Remote{c, address, size, k}, nil
}

// Len returns the memory's size.
func (m *Remote) Len() int { return m.size }

// at returns the address of n bytes at an offset.
func (m *Remote) at(offset int64, n int) (uint64, error) {
	if offset < 0 || n > m.size || offset > int64(m.size-n) {
		return 0, fmt.Errorf("%w: %d bytes at offset %d of remote memory that has %d", ucs.ErrInvalid, n, offset, m.size)
	}
	return m.address + uint64(offset), nil
}

// Get reads into buf from an offset.
func (m *Remote) Get(ctx context.Context, buf []byte, offset int64) error {
	return m.conn.move(ctx, Get, []Span{{Buf: buf, Offset: offset, Remote: m}}, nil)
}

// Put writes buf at an offset, and returns when buf may be reused. The peer sees the
// data before any message that is sent afterwards, and at the latest by Conn.Flush.
func (m *Remote) Put(ctx context.Context, buf []byte, offset int64) error {
	return m.conn.move(ctx, Put, []Span{{Buf: buf, Offset: offset, Remote: m}}, nil)
}

// Atomic applies an operation to the aligned 32- or 64-bit word at an offset, and
// returns what the word held before. The peer's CPU carries it out.
func (m *Remote) Atomic(ctx context.Context, a uct.Atomic, offset int64) (old uint64, err error) {
	address, err := m.at(offset, int(a.Size))
	switch {
	case err != nil:
		return 0, err
	case a.Op >= uct.NumAtomicOps || a.Size != 4 && a.Size != 8 || address%uint64(a.Size) != 0 || m.key.Type != wire.HostMemory:
		return 0, fmt.Errorf("%w: an atomic operation needs an aligned word of 4 or 8 bytes in host memory", ucs.ErrInvalid)
	}
	le, c := binary.LittleEndian, m.conn
	operands, result := make([]byte, 0, 16), make([]byte, 8)
	if a.Op == uct.AtomicCompareSwap {
		operands = le.AppendUint64(operands, a.Compare)[:a.Size]
	}
	operands = le.AppendUint64(operands, a.Value)[:len(operands)+int(a.Size)]
	r := c.newRequest(wire.Atomic, result, int(a.Size))
	defer r.free()
	f := wire.Frame{ID: wire.Atomic, Address: address, Endpoint: c.peerID, Request: r.id, Width: a.Size, Op: uint8(a.Op), Data: operands}
	if err := c.send(ctx, &f); err != nil {
		return 0, err
	}
	if err := r.wait(ctx); err != nil {
		return 0, err
	}
	return le.Uint64(result), nil
}

// FetchAdd adds delta to the 64-bit word at an offset.
func (m *Remote) FetchAdd(ctx context.Context, offset int64, delta uint64) (old uint64, err error) {
	return m.Atomic(ctx, uct.Atomic{Op: uct.AtomicAdd, Size: 8, Value: delta}, offset)
}

// CompareSwap stores swap in the 64-bit word at an offset if that holds compare.
func (m *Remote) CompareSwap(ctx context.Context, offset int64, compare, swap uint64) (old uint64, err error) {
	return m.Atomic(ctx, uct.Atomic{Op: uct.AtomicCompareSwap, Size: 8, Value: swap, Compare: compare}, offset)
}
