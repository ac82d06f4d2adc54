package fabric

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// A Memory is a range of memory, and its registration with each device that has needed
// it. It may be used with any nodes, by any number of goroutines.
type Memory struct {
	bytes    []byte
	access   uct.Access
	node     func() (int, bool) // of NUMA
	dmaBuf   DMABufSource       // of what the bytes name, or nil
	cardOnly bool               // the CPU cannot touch the bytes
	implicit bool               // a card may use it without a key of its own
	holder   *Memory            // that it is a part of, for a loan
	windowed bool               // it is a loan, for whose key a memory window may do
	lent     bool               // to one run of a job

	mu            sync.Mutex
	registrations []*registration
	closed        bool
}

type registration struct {
	device *device
	done   chan struct{} // closed once the rest is set

	region  *uct.Region
	under   *uct.Region // that was made only for region to be a window onto
	err     error
	expires time.Time // if it has failed
}

// refusalLife is how long a device that has refused a registration is not asked again.
const refusalLife = time.Second

var errMemoryClosed = fmt.Errorf("memory: %w", ucs.ErrClosed)

// NewMemory returns a Memory that is not registered with anything yet.
func NewMemory(bytes []byte, access uct.Access) *Memory {
	// Each round of puts ends with a flush, so their order is free. That of atomics is not.
	if access&(uct.RemoteAtomic|uct.ReadOnly) == 0 {
		access |= uct.Unordered
	}
	return &Memory{bytes: bytes, access: access, node: sync.OnceValues(func() (int, bool) { return mem.NodeOf(bytes) })}
}

// NewLoan is NewMemory for a buffer that a peer may read for the length of one call. The holder
// is a Memory that the buffer is a part of and that stays open meanwhile, or nil.
func NewLoan(bytes []byte, holder *Memory) *Memory {
	m := NewMemory(bytes, uct.RemoteRead|uct.ReadOnly)
	m.holder, m.windowed = holder, true
	return m
}

// A DMABufSource returns a dma-buf that stays open until the Memory's Close, and where the
// Memory starts in it.
type DMABufSource func() (fd int, offset uint64, err error)

// NewDMABuf is NewMemory for bytes that name a part of a dma-buf, as they do in
// uct.Domain.RegisterDMABuf. fd must stay open until Close.
func NewDMABuf(bytes []byte, fd int, offset uint64, access uct.Access) *Memory {
	m := NewMemory(bytes, access)
	m.dmaBuf = func() (int, uint64, error) { return fd, offset, nil }
	return m
}

// NewDeviceMemory is NewDMABuf for memory that the CPU cannot touch, such as a GPU's. Its
// dma-buf is asked for when a card first needs it. A job's spans in it are never copied: they
// are diverted if the card does not take it.
//
// Writes to it stay in order, since the read that ends a round goes to the host's memory, and
// would not push them to another device.
func NewDeviceMemory(names []byte, dmaBuf DMABufSource, access uct.Access) *Memory {
	return &Memory{bytes: names, access: access, dmaBuf: dmaBuf, cardOnly: true, node: func() (int, bool) { return 0, false }}
}

// fill completes a registration. A loan gets a memory window if it lies under a key that costs
// nothing more: that of its holder, or the one to the whole process.
func (m *Memory) fill(r *registration) {
	var parent *uct.Region
	switch domain := r.device.domain; {
	case !m.windowed || !domain.HasWindows():
	case m.holder != nil:
		parent, _ = m.holder.register(r.device) // or the buffer alone may fit
	case mem.IsGo(m.bytes): // as in Job.newLoan
		r.under, _ = domain.Register(m.bytes, uct.ReadOnly|uct.Implicit) // most cards cannot
		parent = r.under
	}
	if parent != nil {
		r.region, r.err = parent.Window(m.bytes, uct.RemoteRead)
	}
	if r.region == nil {
		r.region, r.err = m.newRegion(r.device.domain)
	}
	if r.region == nil && r.under != nil {
		r.err, r.under = errors.Join(r.err, r.under.Close()), nil
	}
}

// newRegion registers the memory in the best way that the device has.
func (m *Memory) newRegion(domain *uct.Domain) (*uct.Region, error) {
	if m.dmaBuf != nil {
		fd, offset, err := m.dmaBuf()
		if err != nil {
			return nil, err
		}
		return domain.RegisterDMABuf(m.bytes, fd, offset, m.access)
	}
	if m.implicit {
		if region, err := domain.Register(m.bytes, m.access|uct.Implicit); err == nil {
			return region, nil
		}
	}
	// Locked pages come first, since no access to them ever waits.
	region, err := domain.Register(m.bytes, m.access)
	if errors.Is(err, syscall.ENOMEM) {
		if region, err := domain.Register(m.bytes, m.access|uct.OnDemand); err == nil {
			return region, nil
		}
	}
	return region, err
}

// current returns the registration with d that is finished or under way. m.mu is held.
func (m *Memory) current(d *device) *registration {
	for _, r := range m.registrations {
		if r.device == d && !r.obsolete() {
			return r
		}
	}
	return nil
}

func (r *registration) finished() bool {
	select {
	case <-r.done:
		return true
	default:
		return false
	}
}

func (r *registration) obsolete() bool {
	return r.finished() && (r.device.closed.Load() || r.err != nil && time.Now().After(r.expires))
}

// regionOn returns the memory's region on d, which is nil if there can be none. It
// does not wait: if that is not known yet, the caller must have register find out.
func (m *Memory) regionOn(d *device) (region *uct.Region, known bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if r := m.current(d); r != nil && r.finished() {
		return r.region, true
	}
	return nil, m.closed
}

// register returns the memory's region on a device that the caller is a user of. It
// takes as long as pinning the pages does.
func (m *Memory) register(d *device) (*uct.Region, error) {
	m.mu.Lock()
	if m.closed {
		m.mu.Unlock()
		return nil, errMemoryClosed
	}
	r := m.current(d)
	first := r == nil
	if first {
		r = &registration{device: d, done: make(chan struct{})}
		m.registrations = append(slices.DeleteFunc(m.registrations, (*registration).obsolete), r)
	}
	m.mu.Unlock()
	if first {
		m.fill(r)
		r.expires = time.Now().Add(refusalLife)
		close(r.done)
	}
	<-r.done
	return r.region, r.err
}

// Close revokes the memory's keys for ever. Once it has returned nil, no device touches
// the memory. After an error it may be called again.
func (m *Memory) Close() (err error) {
	m.mu.Lock()
	m.closed = true
	all := m.registrations // which no longer changes
	m.mu.Unlock()
	for _, r := range all {
		<-r.done
		if r.region != nil {
			err = errors.Join(err, r.region.Close())
		}
		if r.under != nil {
			err = errors.Join(err, r.under.Close())
		}
	}
	return err
}
