//go:build linux

package shm

import (
	"crypto/sha256"
	"encoding/binary"
	"sync/atomic"

	"github.com/gouct/gouct/internal/cpu/atomics"
	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/driver"
	"github.com/gouct/gouct/uct/internal/softrma"
)

// A packedKey is a softrma key, and then the region's address in its owner, or
// zero if peers can map it.
type packedKey [softrma.KeySize + 8]byte

func packKey(inner []byte, address uint64) (k packedKey) {
	binary.LittleEndian.PutUint64(k[copy(k[:], inner):], address)
	return k
}

func (k *packedKey) address() uint64 { return binary.LittleEndian.Uint64(k[softrma.KeySize:]) }
func (k *packedKey) mappable() bool  { return k.address() == 0 }

func (k *packedKey) slot() uint32 {
	binding, _ := new(softrma.Table).UnpackKey(nil, k[:softrma.KeySize]) // it checks only the length
	return binding.Key
}

// digest sums up all that a key claims, and gives its secret away to nobody. It
// is never zero.
func (k *packedKey) digest(size int, access uct.Access) uint64 {
	claims := binary.LittleEndian.AppendUint64(append(make([]byte, 0, 32), k[:]...), uint64(size))
	sum := sha256.Sum256(append(claims, byte(access&uct.RemoteAll)))
	return binary.LittleEndian.Uint64(sum[:]) | 1
}

// Close makes a packedKey the Handle of a driver.Binding.
func (*packedKey) Close() error { return nil }

func packedOf(key *uct.RemoteKey) *packedKey { return driver.KeyOf(key).Binding.Handle.(*packedKey) }

// A ledger is where a domain shows its peers, read-only, the digest of each open
// region. A peer touches a region directly only while it finds its key's digest
// there. With any other key it goes through the ring, where the target's own
// checks refuse it.
type ledger []byte

const (
	ledgerSlots = 1 << 20 // untouched pages cost nothing
	tokenSize   = 16
	ledgerSize  = tokenSize + ledgerSlots*wordSize
)

// token returns the random bytes by which crossMemory knows the domain's process.
func (l ledger) token() []byte { return l[:tokenSize] }

// entry returns the word of a slot, or nil if the ledger has no room for it.
func (l ledger) entry(slot uint32) *uint64 {
	if slot >= ledgerSlots {
		return nil
	}
	return mem.Uint64(l[tokenSize+int(slot)*wordSize:])
}

func (l ledger) record(slot uint32, digest uint64) {
	if entry := l.entry(slot); entry != nil {
		atomics.StoreFenced(entry, digest)
	}
}

func (l ledger) vouchesFor(key *uct.RemoteKey) bool {
	entry := l.entry(driver.KeyOf(key).Binding.Key)
	return entry != nil && atomic.LoadUint64(entry) == driver.KeyOf(key).Binding.Digest
}
