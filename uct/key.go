package uct

import (
	"encoding/binary"
	"fmt"
	"math"

	"github.com/gouct/gouct/ucs"
)

// A RemoteKey gives access to a peer's region. It works on every endpoint that
// is connected to the domain which packed it, and on no other.
type RemoteKey struct {
	peer uint64 // the owner's Domain.ID; zero once closed
	// The region's size if the access is allowed, else zero, so that one
	// comparison checks both range and permission.
	readable, writable, atomic uint64
	skew                       uint64 // the region's address modulo maxAtomicSize
	binding                    Binding

	domain *Domain
	owner  uint64
	size   uint64
	access Access
}

const (
	maxAtomicSize = 8
	keyBoundsSize = 10
)

// UnpackKey parses what a peer's Region.PackKey returned.
func (d *Domain) UnpackKey(packed []byte) (*RemoteKey, error) {
	e, err := unseal("key", packed)
	switch {
	case err != nil:
		return nil, err
	case e.kind != kindKey || len(e.first) != keyBoundsSize:
		return nil, fmt.Errorf("%w: these bytes are not a packed key", ucs.ErrInvalid)
	case e.transport != d.protocol:
		return nil, fmt.Errorf("%w: the key is for transport %q, not %q", ucs.ErrInvalid, e.transport, d.protocol)
	}
	key := &RemoteKey{
		peer: e.domain, owner: e.domain, domain: d,
		size: binary.LittleEndian.Uint64(e.first), access: Access(e.first[8]), skew: uint64(e.first[9]),
	}
	if key.size == 0 || key.size > math.MaxInt || key.access&^RemoteAll != 0 || key.skew >= maxAtomicSize {
		return nil, fmt.Errorf("%w: the key describes an impossible region", ucs.ErrInvalid)
	}
	key.readable, key.writable, key.atomic = key.reach(RemoteRead), key.reach(RemoteWrite), key.reach(RemoteAtomic)

	if err := d.lock(); err != nil {
		return nil, err
	}
	defer d.mu.Unlock()
	if key.binding, err = d.driver.UnpackKey(key, e.second); err != nil {
		return nil, fmt.Errorf("unpack a key on %v: %w", d, err)
	}
	if key.binding.Handle != nil {
		d.keys[key] = struct{}{}
	}
	return key, nil
}

func (k *RemoteKey) reach(access Access) uint64 {
	if k.access&access == 0 {
		return 0
	}
	return k.size
}

// Len returns the size of the peer's region.
func (k *RemoteKey) Len() int { return int(k.size) }

// Access returns what the key allows.
func (k *RemoteKey) Access() Access { return k.access }

// Owner returns the ID of the Domain that packed the key.
func (k *RemoteKey) Owner() uint64 { return k.owner }

// Binding returns what the driver's UnpackKey returned. It is for drivers.
func (k *RemoteKey) Binding() *Binding { return &k.binding }

// CanPut, CanGet and CanAtomic are EndpointHost's, for a driver that has found the key
// to be its peer's before. They refuse all once it is closed.

// CanPut reports whether the key allows writing n bytes, at least one, at offset.
func (k *RemoteKey) CanPut(offset uint64, n int) bool {
	return int64(offset) >= 0 && offset+uint64(n) <= k.writable
}

// CanGet is CanPut for reading.
func (k *RemoteKey) CanGet(offset uint64, n int) bool {
	return int64(offset) >= 0 && offset+uint64(n) <= k.readable
}

// CanAtomic reports whether the key allows an atomic on the word of size 4 or 8 at offset.
func (k *RemoteKey) CanAtomic(offset uint64, size int) bool {
	return int64(offset) >= 0 && offset+uint64(size) <= k.atomic && (k.skew+offset)&uint64(size-1) == 0
}

// Close releases the key. Operations that were accepted go on. Closing twice
// does nothing.
func (k *RemoteKey) Close() error {
	k.domain.mu.Lock()
	defer k.domain.mu.Unlock()
	return k.release()
}

func (k *RemoteKey) release() error {
	if k.peer == 0 {
		return nil
	}
	k.peer, k.readable, k.writable, k.atomic = 0, 0, 0, 0
	if k.binding.Handle == nil {
		return nil
	}
	delete(k.domain.keys, k)
	return k.binding.Handle.Close()
}

// checkKey says why key does not allow an access, if it does not.
func (ep *Endpoint) checkKey(op Op, key *RemoteKey, access Access, offset uint64, n int) error {
	switch {
	case key == nil || key.domain == nil:
		return fmt.Errorf("%w: %v needs a key from UnpackKey", ucs.ErrInvalid, op)
	case key.peer == 0:
		return fmt.Errorf("%v: key: %w", op, ucs.ErrClosed)
	case key.peer != ep.peer:
		return fmt.Errorf("%v: %w: the key is not from the domain that this endpoint is connected to", op, ucs.ErrStale)
	case key.access&access == 0:
		return fmt.Errorf("%v: %w: the region was not registered for it", op, ucs.ErrRemoteAccess)
	case offset > key.size || uint64(n) > key.size-offset:
		return fmt.Errorf("%v: %w: %d bytes at offset %d do not fit a region of %d", op, ucs.ErrRemoteAccess, n, offset, key.size)
	}
	return nil
}
