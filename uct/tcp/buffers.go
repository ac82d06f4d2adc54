package tcp

import "sync"

// maxPooled bounds the memory that an interface keeps for later bursts.
const maxPooled = 4 << 20

// A bufferPool lends buffers to the streams that have bytes in transit, so that
// quiet ones hold none. Unlike a sync.Pool it keeps them through a collection,
// and so the data path does not allocate. Any goroutine may use it.
type bufferPool struct {
	mu    sync.Mutex
	free  [][]byte
	bytes int
}

// get returns an empty buffer of any capacity, for the caller to grow.
func (p *bufferPool) get() []byte {
	p.mu.Lock()
	defer p.mu.Unlock()
	last := len(p.free) - 1
	if last < 0 {
		return nil
	}
	b := p.free[last]
	p.free[last], p.free, p.bytes = nil, p.free[:last], p.bytes-cap(b)
	return b
}

func (p *bufferPool) put(b []byte) {
	if cap(b) == 0 {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.bytes+cap(b) <= maxPooled {
		p.free, p.bytes = append(p.free, b[:0]), p.bytes+cap(b)
	}
}
