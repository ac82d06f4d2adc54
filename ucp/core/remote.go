package core

import (
	"fmt"

	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// A Remote is memory of an endpoint's peer. Its operations are not ordered,
// among themselves or with messages, except by Endpoint.Flush.
type Remote struct {
	ep     *Endpoint
	key    *uct.RemoteKey
	access uct.Access // the key's, until Close
	size   uint64
	skew   uint64 // the memory's address modulo wordSize
}

func (ep *Endpoint) checkConnected() error {
	if ep.fate.err == nil && ep.phase != open {
		return ucs.ErrNotConnected
	}
	return ep.fate.err
}

// Share returns the key with which the peer's Open gains m's access. It stays
// valid until m is closed.
func (ep *Endpoint) Share(m *Memory) ([]byte, error) {
	if err := ep.checkConnected(); err != nil {
		return nil, err
	}
	switch {
	case m == nil || m.family != ep.w.family:
		return nil, fmt.Errorf("%w: only memory of the endpoint's own worker can be shared", ucs.ErrInvalid)
	case m.entry == nil:
		return nil, errMemoryClosed
	}
	region, err := m.region(ep.transport)
	if err != nil {
		return nil, err
	}
	key, err := region.PackKey()
	return append(key, byte(mem.Addr(m.bytes)%wordSize)), err
}

// Open parses what the peer's Share returned.
func (ep *Endpoint) Open(key []byte) (*Remote, error) {
	if err := ep.checkConnected(); err != nil {
		return nil, err
	}
	last := len(key) - 1
	if last < 0 || key[last] >= wordSize {
		return nil, fmt.Errorf("%w: these %d bytes are not a key", ucs.ErrInvalid, len(key))
	}
	unpacked, err := ep.transport.domain.UnpackKey(key[:last])
	if err != nil {
		return nil, err
	}
	m := &Remote{ep, unpacked, unpacked.Access(), uint64(unpacked.Len()), uint64(key[last])}
	if ep.remotes == nil {
		ep.remotes = map[*Remote]struct{}{}
	}
	ep.remotes[m] = struct{}{}
	return m, nil
}

// Len returns the size of the memory.
func (m *Remote) Len() int { return m.key.Len() }

// Close releases the key; closing the endpoint does too. Operations that have
// not finished may fail.
func (m *Remote) Close() {
	delete(m.ep.remotes, m)
	m.access = 0
	closeKey(m.key)
}

// admits reports whether an access can be posted, before any piece of it is.
func (m *Remote) admits(r *Request, access uct.Access, offset uint64, n int) bool {
	return !r.unusable() && m.ep.fate.err == nil && m.access&access != 0 && offset <= m.size && uint64(n) <= m.size-offset
}

var accessNames = map[uct.Access]string{uct.RemoteRead: "RemoteRead", uct.RemoteWrite: "RemoteWrite", uct.RemoteAtomic: "RemoteAtomic"}

// reject says why it cannot.
func (m *Remote) reject(r *Request, access uct.Access, offset uint64, n int) error {
	if err := m.ep.check(r); err != nil {
		return err
	}
	if _, open := m.ep.remotes[m]; !open {
		return fmt.Errorf("remote memory: %w", ucs.ErrClosed)
	}
	if m.access&access == 0 {
		return fmt.Errorf("%w: the peer did not give its memory %s access", ucs.ErrRemoteAccess, accessNames[access])
	}
	return fmt.Errorf("%w: %d bytes at offset %d do not fit memory of %d", ucs.ErrRemoteAccess, n, offset, m.size)
}

// Put writes buf at offset. r ends when buf may be reused; only Endpoint.Flush
// tells that the data is visible at the peer.
func (m *Remote) Put(buf []byte, offset uint64, r *Request) error {
	if !m.admits(r, uct.RemoteWrite, offset, len(buf)) {
		return m.reject(r, uct.RemoteWrite, offset, len(buf))
	}
	ep := m.ep
	ep.counters.Put.add(len(buf))
	if len(buf) <= min(ep.transport.Put.MaxShort, minZcopy) && !ep.w.family.guarded && ep.main.link.PutShort(buf, m.key, offset) == nil {
		ep.w.completeWhole(r, buf)
		return nil
	}
	r.start(ep, kindPut, buf)
	ep.startAccess(r, m.key, offset)
	return nil
}

// Get fills buf from offset.
func (m *Remote) Get(buf []byte, offset uint64, r *Request) error {
	if !m.admits(r, uct.RemoteRead, offset, len(buf)) {
		return m.reject(r, uct.RemoteRead, offset, len(buf))
	}
	m.ep.counters.Got.add(len(buf))
	r.start(m.ep, kindGet, buf)
	m.ep.startAccess(r, m.key, offset)
	return nil
}

// Flush ends r when all earlier puts and atomics are visible at the peer. It
// does not wait for messages.
func (ep *Endpoint) Flush(r *Request) error {
	if err := ep.check(r); err != nil {
		return err
	}
	ep.flush(r)
	return nil
}

func (ep *Endpoint) flush(r *Request) {
	r.start(ep, kindFlush, nil)
	if ep.bulk.ready {
		ep.bulk.enqueue(r)
	} else {
		ep.main.enqueue(r)
	}
}
