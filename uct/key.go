package uct

import (
	"encoding/binary"
	"fmt"
	"math"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct/internal/seam"
)

// A RemoteKey gives access to a peer's region. It works on every endpoint that
// is connected to the domain which packed it, and on no other.
type RemoteKey struct {
	state seam.KeyState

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
		state: seam.KeyState{Peer: e.domain, Skew: uint64(e.first[9])}, owner: e.domain, domain: d,
		size: binary.LittleEndian.Uint64(e.first), access: Access(e.first[8]),
	}
	if key.size == 0 || key.size > math.MaxInt || key.access&^RemoteAll != 0 || key.state.Skew >= maxAtomicSize {
		return nil, fmt.Errorf("%w: the key describes an impossible region", ucs.ErrInvalid)
	}
	key.state.Readable, key.state.Writable, key.state.Atomic = key.reach(RemoteRead), key.reach(RemoteWrite), key.reach(RemoteAtomic)

	if err := d.lock(); err != nil {
		return nil, err
	}
	defer d.mu.Unlock()
	key.state.Binding, err = d.driver.UnpackKey(key, e.second)
	if err != nil {
		return nil, fmt.Errorf("unpack a key on %v: %w", d, err)
	}
	if key.state.Binding.Handle != nil {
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

// Close releases the key. Operations that were accepted go on. Closing twice
// does nothing.
func (k *RemoteKey) Close() error {
	k.domain.mu.Lock()
	defer k.domain.mu.Unlock()
	return k.release()
}

func (k *RemoteKey) release() error {
	if k.state.Peer == 0 {
		return nil
	}
	k.state.Peer, k.state.Readable, k.state.Writable, k.state.Atomic = 0, 0, 0, 0
	if k.state.Binding.Handle == nil {
		return nil
	}
	delete(k.domain.keys, k)
	return k.state.Binding.Handle.Close()
}

// checkKey says why key does not allow an access, if it does not.
func (ep *Endpoint) checkKey(op Op, key *RemoteKey, access Access, offset uint64, n int) error {
	switch {
	case key == nil || key.domain == nil:
		return fmt.Errorf("%w: %v needs a key from UnpackKey", ucs.ErrInvalid, op)
	case key.state.Peer == 0:
		return fmt.Errorf("%v: key: %w", op, ucs.ErrClosed)
	case key.state.Peer != ep.state.Peer:
		return fmt.Errorf("%v: %w: the key is not from the domain that this endpoint is connected to", op, ucs.ErrStale)
	case key.access&access == 0:
		return fmt.Errorf("%v: %w: the region was not registered for it", op, ucs.ErrRemoteAccess)
	case offset > key.size || uint64(n) > key.size-offset:
		return fmt.Errorf("%v: %w: %d bytes at offset %d do not fit a region of %d", op, ucs.ErrRemoteAccess, n, offset, key.size)
	}
	return nil
}
