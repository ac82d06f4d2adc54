// Package mlx5mem provides the memory of mlx5 queues and doorbell records,
// whether DEVX or the kernel makes the queues.
package mlx5mem

import (
	"errors"
	"math/bits"
	"os"
	"sync"

	"github.com/gouct/gouct/internal/mem"
)

const (
	// RecordSize gives each doorbell record a cache line, so that one queue's
	// stores do not disturb the device's reads of another's.
	RecordSize = 64
	// QueueAlign is the device's page size, at which a queue starts.
	QueueAlign = 4096
)

// Pool hands out zeroed memory outside the Go heap. Locked memory is charged by
// the page, so blocks smaller than one share it: records always, and queues too
// where pages are 64 KiB. It is safe for concurrent use.
type Pool struct {
	// Register, if set, is called for each new mapping, and the function that it
	// returns before the mapping goes.
	Register func(pages []byte) (id uint32, deregister func() error, err error)

	mu      sync.Mutex
	chunks  map[*chunk]struct{}
	partial map[int]map[*chunk]struct{} // by block size, those with a free block
}

// chunk is a mapping, cut into blocks of one size.
type chunk struct {
	pages      []byte
	id         uint32
	deregister func() error
	blockSize  int
	free       []int // offsets
}

// Block is a piece of a mapping.
type Block struct {
	Bytes  []byte
	ID     uint32 // from Pool.Register
	Offset uint64 // in the mapping

	chunk *chunk
}

// Queue is the memory of one object's rings, and their doorbell record.
type Queue struct{ Buf, Record Block }

// Alloc returns memory for rings of size bytes in all.
func (p *Pool) Alloc(size int) (q Queue, err error) {
	if q.Buf, err = p.alloc(max(size, QueueAlign)); err != nil {
		return Queue{}, err
	}
	if q.Record, err = p.alloc(RecordSize); err != nil {
		return Queue{}, errors.Join(err, p.free(q.Buf))
	}
	return q, nil
}

// Free takes back memory that the device has let go of. A zero Queue is ignored.
func (p *Pool) Free(q Queue) error {
	if q.Buf.chunk == nil {
		return nil
	}
	return errors.Join(p.free(q.Buf), p.free(q.Record))
}

// CeilPow2 rounds a positive number up to a power of two.
func CeilPow2(n int) int { return 1 << bits.Len(uint(n-1)) }

func (p *Pool) alloc(size int) (Block, error) {
	page := os.Getpagesize()
	if size < page {
		size = CeilPow2(size)
	} else {
		size = (size + page - 1) / page * page
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	c, err := p.withRoom(size, max(size, page))
	if err != nil {
		return Block{}, err
	}
	last := len(c.free) - 1
	offset := c.free[last]
	c.free = c.free[:last]
	if last == 0 {
		delete(p.partial[size], c)
	}
	return Block{c.pages[offset : offset+size : offset+size], c.id, uint64(offset), c}, nil
}

// withRoom finds or makes a chunk with a free block.
func (p *Pool) withRoom(blockSize, chunkSize int) (*chunk, error) {
	for c := range p.partial[blockSize] {
		return c, nil
	}
	pages, err := mem.Map(chunkSize)
	if err != nil {
		return nil, err
	}
	c := &chunk{pages: pages, blockSize: blockSize, deregister: func() error { return nil }}
	if p.Register != nil {
		if c.id, c.deregister, err = p.Register(pages); err != nil {
			return nil, errors.Join(err, mem.Unmap(pages))
		}
	}
	for offset := chunkSize - blockSize; offset >= 0; offset -= blockSize {
		c.free = append(c.free, offset)
	}
	if p.chunks == nil {
		p.chunks, p.partial = map[*chunk]struct{}{}, map[int]map[*chunk]struct{}{}
	}
	if p.partial[blockSize] == nil {
		p.partial[blockSize] = map[*chunk]struct{}{}
	}
	p.chunks[c], p.partial[blockSize][c] = struct{}{}, struct{}{}
	return c, nil
}

// free takes back a block, and releases its chunk if that was the last in use.
func (p *Pool) free(b Block) (err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	c := b.chunk
	c.free = append(c.free, int(b.Offset))
	if len(c.free)*c.blockSize == len(c.pages) {
		if err = c.deregister(); err == nil {
			delete(p.chunks, c)
			delete(p.partial[c.blockSize], c)
			return mem.Unmap(c.pages)
		}
	}
	clear(b.Bytes)
	p.partial[c.blockSize][c] = struct{}{}
	return err
}

// Abandon unmaps what remains, without deregistering it, once the device is
// closed.
func (p *Pool) Abandon() (err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for c := range p.chunks {
		err = errors.Join(err, mem.Unmap(c.pages))
	}
	p.chunks, p.partial = nil, nil
	return err
}
