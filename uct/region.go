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

	RemoteAll = RemoteRead | RemoteWrite | RemoteAtomic
)

// A Region is registered memory: exactly the bytes that were asked for.
type Region struct {
	state   seam.RegionState
	bytes   []byte
	domain  *Domain
	access  Access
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
	if err := checkRegion(len(buf), access); err != nil {
		return nil, err
	}
	if err := mem.CheckAccess(buf, access&(RemoteWrite|RemoteAtomic) != 0); err != nil {
		return nil, fmt.Errorf("%w: register %d bytes: %w", ucs.ErrInvalid, len(buf), err)
	}
	return d.register(buf, access, nil)
}

// Allocate returns a region of size zeroed, page-aligned bytes, in the kind of
// memory that the transport moves fastest. If the machine or the cgroup cannot
// spare them, the error matches syscall.ENOMEM. The memory is outside the Go heap:
// touching it after Close crashes the program.
func (d *Domain) Allocate(size int, access Access) (*Region, error) {
	if err := checkRegion(size, access); err != nil {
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
	r, err := d.register(buf[:size], access, allocation)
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

func checkRegion(size int, access Access) error {
	switch {
	case size <= 0:
		return fmt.Errorf("%w: a region cannot have %d bytes", ucs.ErrInvalid, size)
	case access&^(RemoteAll|ReadOnly|Unordered) != 0:
		return fmt.Errorf("%w: unknown access flags %#x", ucs.ErrInvalid, uint8(access))
	case access&ReadOnly != 0 && access&(RemoteWrite|RemoteAtomic) != 0:
		return fmt.Errorf("%w: a ReadOnly region cannot allow RemoteWrite or RemoteAtomic", ucs.ErrInvalid)
	}
	return nil
}

func (d *Domain) register(buf []byte, access Access, allocation io.Closer) (*Region, error) {
	if err := d.lock(); err != nil {
		return nil, err
	}
	defer d.mu.Unlock()
	r := &Region{domain: d, bytes: buf[:len(buf):len(buf)], access: access}
	r.state.Domain, r.state.ReadOnly, r.state.Allocation = d.id, access&ReadOnly != 0, allocation
	r.pinner.Pin(&buf[0])
	r.state.Start, r.state.End = mem.Addr(buf), mem.Addr(buf)+uint64(len(buf))
	err := d.runCommand(func() (err error) {
		r.state.Registration, err = d.driver.Register(r)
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
	return nil
}

func (r *Region) free() error {
	if r.state.Allocation != nil {
		return r.state.Allocation.Close()
	}
	return nil
}
