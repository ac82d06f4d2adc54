//go:build linux

package shm

import (
	"crypto/rand"
	"fmt"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gouct/gouct/internal/cpu/atomics"
	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/driver"
	"github.com/gouct/gouct/uct/internal/softrma"
)

type domain struct {
	config Transport
	table  softrma.Table
	ledger *mem.Block

	mu     sync.Mutex
	shared map[packedKey]int // the descriptors of regions that peers may map
	// visitors are the accepted connections, whose peers may write to regions
	// from their own process. One that is false has been closed under such a write.
	visitors map[*connection]bool
}

func newDomain(config Transport) (driver.Domain, error) {
	file, err := mem.NewSegment("ledger", ledgerSize, false)
	if err != nil {
		return nil, err
	}
	_, _ = rand.Read(ledger(file.Bytes()).token()) // documented never to fail
	return &domain{config: config, ledger: file, shared: map[packedKey]int{}, visitors: map[*connection]bool{}}, nil
}

// Allocate gives each region a memfd of its own.
func (d *domain) Allocate(size int, access uct.Access) ([]byte, io.Closer, error) {
	block, err := mem.AllocateShared(size, writable(access))
	if err != nil {
		return nil, nil, err
	}
	return block.Bytes(), block, nil
}

func writable(access uct.Access) bool { return access&(uct.RemoteWrite|uct.RemoteAtomic) != 0 }

// A registration is a region that peers may access.
type registration struct {
	domain *domain
	inner  io.Closer // the table's
	key    packedKey
	access uct.Access
	digest uint64
}

func (d *domain) Register(region *uct.Region) (driver.Registration, error) {
	inner, err := d.table.Register(region)
	if err != nil || inner.Handle == nil {
		return driver.Registration{Packed: make([]byte, len(packedKey{}))}, err
	}
	r := &registration{domain: d, inner: inner.Handle, access: region.Access()}
	if a, ok := driver.RegionOf(region).Allocation.(*mem.Block); ok {
		r.key = packKey(inner.Packed, 0)
		d.mu.Lock()
		d.shared[r.key] = a.FD()
		d.mu.Unlock()
	} else {
		r.key = packKey(inner.Packed, mem.Addr(region.Bytes()))
	}
	r.digest = r.key.digest(len(region.Bytes()), r.access)
	ledger(d.ledger.Bytes()).record(r.key.slot(), r.digest)
	return driver.Registration{Packed: r.key[:], Handle: r}, nil
}

// writerPatience is how long closing a region waits for a peer that is inside
// process_vm_writev. Only one that is stopped or starved takes so long.
const writerPatience = time.Second

func (r *registration) Close() error {
	d := r.domain
	ledger(d.ledger.Bytes()).record(r.key.slot(), 0)
	if r.key.mappable() {
		d.mu.Lock()
		delete(d.shared, r.key)
		d.mu.Unlock()
	} else if r.access&uct.RemoteWrite != 0 {
		for start := time.Now(); d.isBeingWritten(r.digest); time.Sleep(50 * time.Microsecond) {
			if time.Since(start) > writerPatience {
				return fmt.Errorf("the region is %w: a peer has stopped in the middle of writing to it", ucs.ErrBusy)
			}
		}
	}
	return r.inner.Close()
}

func (d *domain) isBeingWritten(digest uint64) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	for c, open := range d.visitors {
		switch target := c.writingTo(); {
		case target == digest:
			return true
		case target == 0 && !open:
			d.forget(c)
		}
	}
	return false
}

// writingTo returns the digest of the region that the peer may be writing, or zero.
func (c *connection) writingTo() uint64 {
	if digest := atomic.LoadUint64(c.segment.word(dialer, writing)); digest != 0 && !hungUp(c.fd) {
		return digest
	}
	return 0
}

func (d *domain) admit(c *connection) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.visitors[c] = true
}

// dismiss releases a visitor, unless a write of its peer is still under way.
func (d *domain) dismiss(c *connection) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.visitors[c] = false
	atomics.StoreFenced(c.segment.word(acceptor, gone), 1)
	if c.writingTo() == 0 {
		d.forget(c)
	}
}

func (d *domain) forget(c *connection) {
	delete(d.visitors, c)
	c.release()
}

// grant answers a peer's request for the memory behind key.
func (d *domain) grant(socket int, key packedKey) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if fd, ok := d.shared[key]; ok && sendNote(socket, note{Kind: noteGrant}, fd) == nil {
		return nil
	}
	return sendNote(socket, note{Kind: noteDenial})
}

func (d *domain) UnpackKey(key *uct.RemoteKey, packed []byte) (driver.Binding, error) {
	if len(packed) != len(packedKey{}) {
		return driver.Binding{}, fmt.Errorf("%w: a shm key has %d bytes, not %d", ucs.ErrInvalid, len(packedKey{}), len(packed))
	}
	binding, err := d.table.UnpackKey(key, packed[:softrma.KeySize])
	k := packedKey(packed)
	binding.Digest, binding.Handle = k.digest(key.Len(), key.Access()), &k
	return binding, err
}

func (d *domain) Close() error {
	for c := range d.visitors {
		d.forget(c)
	}
	return d.ledger.Close()
}
