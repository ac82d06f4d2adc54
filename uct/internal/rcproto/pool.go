package rcproto

import "github.com/gouct/gouct/internal/mem"

// A pool hands out equal slots of registered memory, by number.
type pool struct {
	memory []byte
	size   int
	key    uint32
	free   []int
}

// newPool takes count slots of size bytes from the front of *memory.
func newPool(memory *[]byte, count, size int, key uint32) pool {
	p := pool{memory: (*memory)[:count*size], size: size, key: key, free: make([]int, count)}
	*memory = (*memory)[count*size:]
	for i := range p.free {
		p.free[i] = i
	}
	return p
}

// next returns the slot that take will, which must exist.
func (p *pool) next() int { return p.free[len(p.free)-1] }

func (p *pool) take() int {
	slot := p.next()
	p.free = p.free[:len(p.free)-1]
	return slot
}

func (p *pool) put(slot int) { p.free = append(p.free, slot) }

func (p *pool) bytes(slot int) []byte { return p.memory[slot*p.size:][:p.size:p.size] }

func (p *pool) segment(slot, length int) Segment {
	return Segment{mem.Addr(p.memory) + uint64(slot*p.size), uint32(length), p.key}
}
