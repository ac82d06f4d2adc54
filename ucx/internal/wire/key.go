package wire

import "math/bits"

// A MemoryType is host memory, or one of the kinds that only a GPU can touch.
type MemoryType uint8

// The first of UCX's memory types.
const (
	HostMemory MemoryType = iota
	CUDAMemory
)

// A Key is a packed remote key (ucp/core/ucp_rkey.c). On tcp it only tells the
// type of memory.
type Key struct {
	Type MemoryType
	RDMA []DomainKey // by ascending domain
}

// A DomainKey is the key for one RDMA device.
type DomainKey struct {
	Domain uint8
	RKey   uint32
}

// For returns the key for a memory domain.
func (k Key) For(domain uint8) (rkey uint32, ok bool) {
	for _, d := range k.RDMA {
		if d.Domain == domain {
			return d.RKey, true
		}
	}
	return 0, false
}

// An RDMA device's part of a key has the key for puts and gets, then one for atomics.
const rdmaPartLen, noAtomicKey, unknownSystemDevice = 8, 0xffffffff, 0xff

// Append encodes the key. tcp's domain is left out: UCX 1.22 refuses a key that
// has it, as earlier releases send.
func (k Key) Append(b []byte) []byte {
	var domains uint64
	for _, d := range k.RDMA {
		domains |= 1 << d.Domain
	}
	b = append(le.AppendUint64(b, domains), uint8(k.Type))
	if domains == 0 {
		return b
	}
	for _, d := range k.RDMA {
		b = le.AppendUint32(le.AppendUint32(append(b, rdmaPartLen), d.RKey), noAtomicKey)
	}
	return append(b, unknownSystemDevice)
}

// ParseKey decodes a key, and ignores the distances that may follow it. A part of
// another transport may have the length of an RDMA device's, but no lane asks for it.
func ParseKey(b []byte) (Key, error) {
	r := Reader{Rest: b}
	domains := r.Uint64()
	k := Key{Type: MemoryType(r.Uint8())}
	for ; domains != 0; domains &= domains - 1 {
		if part := r.Bytes(int(r.Uint8())); len(part) == rdmaPartLen {
			k.RDMA = append(k.RDMA, DomainKey{uint8(bits.TrailingZeros64(domains)), le.Uint32(part)})
		}
	}
	if r.Short {
		return Key{}, Malformed("a key of %d bytes ends too soon", len(b))
	}
	return k, nil
}
