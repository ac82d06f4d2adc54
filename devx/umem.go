package devx

import (
	"errors"
	"os"
	"sync"

	"github.com/gouct/gouct/internal/mem"
)

const (
	// recordSize gives each doorbell record a cache line, so that one queue's
	// stores do not disturb the device's reads of another's.
	recordSize = 64
	// queueAlign is the device's page size, at which a queue may start.
	queueAlign = 4096
)

// queueMemory hands out registered memory for queues and doorbell records.
// Locked memory is charged by the page, so blocks smaller than one share it:
// records always, and queues too where pages are 64 KiB.
type queueMemory struct {
	driver Driver

	mu      sync.Mutex
	umems   map[*umem]struct{}
	partial map[int]map[*umem]struct{} // by block size, those with a free block
}

// umem is a registered mapping, cut into blocks of one size.
type umem struct {
	handle    Handle
	id        uint32
	pages     []byte
	blockSize int
	free      []int // offsets
}

type block struct {
	umem   *umem
	offset int
}

func (b block) bytes() []byte {
	end := b.offset + b.umem.blockSize
	return b.umem.pages[b.offset:end:end]
}

func (m *queueMemory) alloc(size int) (block, error) {
	page := os.Getpagesize()
	if size < page {
		size = ceilPow2(size)
	} else {
		size = (size + page - 1) / page * page
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	u, err := m.withRoom(size, max(size, page))
	if err != nil {
		return block{}, err
	}
	last := len(u.free) - 1
	b := block{u, u.free[last]}
	if u.free = u.free[:last]; last == 0 {
		delete(m.partial[size], u)
	}
	return b, nil
}

// withRoom finds or makes a umem with a free block.
func (m *queueMemory) withRoom(blockSize, umemSize int) (*umem, error) {
	for u := range m.partial[blockSize] {
		return u, nil
	}
	pages, err := mem.Map(umemSize)
	if err != nil {
		return nil, stepError("map queue memory", err)
	}
	u := &umem{pages: pages, blockSize: blockSize}
	if u.handle, u.id, err = m.driver.RegisterUMEM(pages); err != nil {
		_ = mem.Unmap(pages) // cannot fail on a fresh mapping
		return nil, stepError("register UMEM", err)
	}
	for offset := umemSize - blockSize; offset >= 0; offset -= blockSize {
		u.free = append(u.free, offset)
	}
	if m.umems == nil {
		m.umems, m.partial = map[*umem]struct{}{}, map[int]map[*umem]struct{}{}
	}
	if m.partial[blockSize] == nil {
		m.partial[blockSize] = map[*umem]struct{}{}
	}
	m.umems[u], m.partial[blockSize][u] = struct{}{}, struct{}{}
	return u, nil
}

// free takes back a block, and releases its umem if that was the last in use.
func (m *queueMemory) free(b block) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	u := b.umem
	u.free = append(u.free, b.offset)
	var err error
	if len(u.free)*u.blockSize == len(u.pages) {
		if err = m.driver.Destroy(u.handle); err == nil {
			delete(m.umems, u)
			delete(m.partial[u.blockSize], u)
			return mem.Unmap(u.pages)
		}
	}
	clear(b.bytes())
	m.partial[u.blockSize][u] = struct{}{}
	return stepError("deregister UMEM", err)
}

// unmapAll releases what remains once the driver is closed.
func (m *queueMemory) unmapAll() error {
	var err error
	for u := range m.umems {
		err = errors.Join(err, mem.Unmap(u.pages))
	}
	m.umems, m.partial = nil, nil
	return err
}
