package uct

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"runtime"
	"sync"

	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct/internal/seam"
)

// Access is what may be done to a region. The zero value allows local
// operations only, in both directions.
type Access uint8

// The kinds of access.
const (
	RemoteRead Access = 1 << iota
	RemoteWrite
	RemoteAtomic
	// ReadOnly promises that nothing writes to the region, so that memory
	// mapped read-only can be registered. It goes with RemoteRead only.
	ReadOnly
	// Unordered lets an RDMA card write to the region in any order, in spite of Fence,
	// which is faster on some CPUs. A remote flush still makes all earlier puts visible.
	Unordered
	// OnDemand has an RDMA card lock no pages, so that the region does not count against
	// the locked-memory limit. The card has them paged in when it needs them, which
	// delays the first access: see Prefetch. Where a transport or card has no on-demand
	// paging, the error matches errors.ErrUnsupported.
	OnDemand
	// Implicit is OnDemand for local operations only, and makes registering nearly free:
	// all such regions share one key to the address space, which no peer can use. Close
	// cannot stop an operation on such a region, so wait for those to end first.
	Implicit

	RemoteAll = RemoteRead | RemoteWrite | RemoteAtomic
)

// A Region is registered memory: exactly the bytes that were asked for.
type Region struct {
	state   seam.RegionState
	bytes   []byte
	domain  *Domain
	access  Access
	dmaBuf  *seam.DMABuf
	parent  *Region // that it is a window onto, and a user of
	pinner  runtime.Pinner
	closing sync.Mutex // taken before the domain's lock
}

// regionClosed is added to the count of users of a closed region.
const regionClosed = -1 << 62

// An IOV is one buffer of a zcopy operation, and the region that holds it.
type IOV struct {
	Buf    []byte
	Region *Region
}

// TotalLen returns the number of bytes in iov.
func TotalLen(iov []IOV) (n int) {
	for i := range iov {
		n += len(iov[i].Buf)
	}
	return n
}

// Register registers buf, which may be any Go slice or mapped memory, until the
// region is closed. Regions may overlap.
func (d *Domain) Register(buf []byte, access Access) (*Region, error) {
	if err := d.checkRegion(len(buf), access); err != nil {
		return nil, err
	}
	if err := mem.CheckAccess(buf, access&(RemoteWrite|RemoteAtomic) != 0); err != nil {
		return nil, fmt.Errorf("%w: register %d bytes: %w", ucs.ErrInvalid, len(buf), err)
	}
	return d.register(&Region{bytes: buf, access: access})
}

// RegisterDMABuf registers len(buf) bytes at offset in the dma-buf fd, which is how an
// RDMA card reaches a GPU's memory. fd may be closed afterwards.
//
// buf only names those bytes: zcopy operations take slices of it, and the card goes to the
// dma-buf instead. So it can be a mapping of the dma-buf, or addresses that are merely
// reserved. The region cannot hold a tag receive. Only RC and DC on cards take
// dma-bufs; on others the error matches errors.ErrUnsupported.
func (d *Domain) RegisterDMABuf(buf []byte, fd int, offset uint64, access Access) (*Region, error) {
	if err := d.checkRegion(len(buf), access); err != nil {
		return nil, err
	}
	_, card := d.driver.(seam.Card[Region])
	switch {
	case fd < 0 || access&paged != 0 || (mem.Addr(buf)-offset)%maxAtomicSize != 0:
		return nil, fmt.Errorf("%w: a dma-buf needs a descriptor, a buffer that is aligned to 8 bytes as its offset is, and neither OnDemand nor Implicit", ucs.ErrInvalid)
	case !card:
		return nil, fmt.Errorf("%w: %v takes no dma-bufs, since its CPU moves the data", errors.ErrUnsupported, d)
	}
	return d.register(&Region{bytes: buf, access: access, dmaBuf: &seam.DMABuf{FD: fd, Offset: offset}})
}

// Allocate returns a region of size zeroed, page-aligned bytes, in the kind of
// memory that the transport moves fastest. If the machine or the cgroup cannot
// spare them, the error matches syscall.ENOMEM. The memory is outside the Go heap:
// touching it after Close crashes the program.
func (d *Domain) Allocate(size int, access Access) (*Region, error) {
	if err := d.checkRegion(size, access); err != nil {
		return nil, err
	}
	if err := d.lock(); err != nil {
		return nil, err
	}
	d.mu.Unlock() // a large allocation must hold nobody up
	allocate := allocatePrivate
	if a, ok := d.driver.(seam.Allocator[Access]); ok {
		allocate = a.Allocate
	}
	buf, allocation, err := allocate(size, access)
	if err != nil {
		return nil, fmt.Errorf("allocate %d bytes on %v: %w", size, d, err)
	}
	r, err := d.register(&Region{bytes: buf[:size], access: access, state: seam.RegionState{Allocation: allocation}})
	if err != nil {
		return nil, errors.Join(err, allocation.Close())
	}
	return r, nil
}

func allocatePrivate(size int, _ Access) ([]byte, io.Closer, error) {
	block, err := mem.Allocate(size)
	if err != nil {
		return nil, nil, err
	}
	return block.Bytes(), block, nil
}

const paged = OnDemand | Implicit

func (d *Domain) checkRegion(size int, access Access) error {
	_, card := d.driver.(seam.Card[Region])
	switch {
	case size <= 0:
		return fmt.Errorf("%w: a region cannot have %d bytes", ucs.ErrInvalid, size)
	case access&^(RemoteAll|ReadOnly|Unordered|paged) != 0:
		return fmt.Errorf("%w: unknown access flags %#x", ucs.ErrInvalid, uint8(access))
	case access&ReadOnly != 0 && access&(RemoteWrite|RemoteAtomic) != 0:
		return fmt.Errorf("%w: a ReadOnly region cannot allow RemoteWrite or RemoteAtomic", ucs.ErrInvalid)
	case access&Implicit != 0 && access&RemoteAll != 0:
		return fmt.Errorf("%w: an Implicit region cannot allow remote access; use OnDemand", ucs.ErrInvalid)
	case access&paged != 0 && !card:
		return fmt.Errorf("%w: %v has no on-demand paging, since its CPU moves the data", errors.ErrUnsupported, d)
	}
	return nil
}

// register completes a region that has its bytes and access.
func (d *Domain) register(r *Region) (*Region, error) {
	if err := d.lock(); err != nil {
		return nil, err
	}
	defer d.mu.Unlock()
	buf := r.bytes
	r.domain, r.bytes = d, buf[:len(buf):len(buf)]
	r.state.Domain, r.state.ReadOnly = d.id, r.access&ReadOnly != 0
	r.pinner.Pin(&buf[0])
	r.state.Start, r.state.End = mem.Addr(buf), mem.Addr(buf)+uint64(len(buf))
	err := d.runCommand(func() (err error) {
		if card, ok := d.driver.(seam.Card[Region]); ok && r.dmaBuf != nil {
			r.state.Registration, err = card.RegisterDMABuf(r, *r.dmaBuf)
		} else if r.parent != nil {
			r.state.Registration, err = d.driver.(seam.Binder[Region]).Bind(r, r.parent)
		} else {
			r.state.Registration, err = d.driver.Register(r)
		}
		return err
	})
	if err != nil {
		r.pinner.Unpin()
		return nil, fmt.Errorf("register %d bytes on %v: %w", len(buf), d, err)
	}
	d.regions[r] = struct{}{}
	return r, nil
}

// Bytes returns the region's memory, or nil once Close has freed it.
func (r *Region) Bytes() []byte {
	if r.state.Users.Load() < 0 && r.state.Allocation != nil {
		return nil
	}
	return r.bytes
}

// Access returns what the region was registered for.
func (r *Region) Access() Access { return r.access }

// Prefetch pages in buf, a part of an OnDemand or Implicit region, so that the card's
// first access does not wait for that. It returns when that is done. The kernel may take
// the pages back later. On other regions it does nothing.
func (r *Region) Prefetch(buf []byte) error {
	if !r.state.Retain() {
		return errRegionClosed
	}
	defer r.state.Release()
	switch prefetch := r.state.Registration.Prefetch; {
	case len(buf) == 0:
	case !r.state.Contains(buf):
		return fmt.Errorf("%w: a buffer of %d bytes to prefetch lies outside its region", ucs.ErrInvalid, len(buf))
	case r.access&paged != 0:
		return prefetch(buf, r.access&ReadOnly == 0)
	}
	return nil
}

// PackKey returns the bytes with which a peer's Domain.UnpackKey gains the
// region's remote access.
func (r *Region) PackKey() ([]byte, error) {
	if r.state.Users.Load() < 0 {
		return nil, errRegionClosed
	}
	bounds := binary.LittleEndian.AppendUint64(nil, uint64(len(r.bytes)))
	bounds = append(bounds, byte(r.access&RemoteAll), byte(r.state.Start%maxAtomicSize))
	return r.domain.seal(kindKey, bounds, r.state.Registration.Packed), nil
}

var errRegionClosed = fmt.Errorf("region: %w", ucs.ErrClosed)

// Close revokes the region's keys and frees memory that came from Allocate.
// Once it has returned nil, nothing touches the memory. With operations on the
// region unfinished it either returns ucs.ErrBusy or makes them fail. Closing
// twice does nothing.
func (r *Region) Close() error {
	r.closing.Lock()
	defer r.closing.Unlock()
	r.domain.mu.Lock()
	if r.state.Domain == 0 {
		r.domain.mu.Unlock()
		return nil
	}
	err := r.deregister()
	r.domain.mu.Unlock() // freeing a large allocation must hold nobody up
	if err != nil {
		return err
	}
	return r.free()
}

// release is Close for a caller that holds the domain's lock.
func (r *Region) release() error {
	if err := r.deregister(); err != nil {
		return err
	}
	return r.free()
}

func (r *Region) deregister() error {
	if !r.state.Users.CompareAndSwap(0, regionClosed) {
		return fmt.Errorf("region is %w: wait for its operations to complete", ucs.ErrBusy)
	}
	if h := r.state.Registration.Handle; h != nil {
		if err := r.domain.runCommand(h.Close); err != nil {
			// The device may still reach the memory, so it must stay.
			r.state.Users.Add(-regionClosed)
			return fmt.Errorf("deregister %d bytes on %v: %w", len(r.bytes), r.domain, err)
		}
	}
	r.state.Domain = 0
	r.pinner.Unpin()
	delete(r.domain.regions, r)
	if r.parent != nil {
		r.parent.state.Release()
	}
	return nil
}

func (r *Region) free() error {
	if r.state.Allocation != nil {
		return r.state.Allocation.Close()
	}
	return nil
}
