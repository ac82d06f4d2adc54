package tcp

import (
	"slices"
	"sync"
	"time"
)

const (
	// maxPooled bounds the memory that an interface keeps for later bursts.
	maxPooled = 4 << 20
	// trimTime is how long a spare beyond that may go unused.
	trimTime = 100 * time.Millisecond
)

// A bufferPool lends buffers to the streams that have bytes in transit, so that
// quiet ones hold none. Unlike a sync.Pool it keeps them through a collection,
// and so the data path does not allocate. Any goroutine may use it.
type bufferPool struct {
	mu    sync.Mutex
	free  [][]byte
	bytes int

	trimmer  *time.Timer
	trimming bool
	unused   int // the first so many of free have stayed there since trimmer was set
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
	p.unused = min(p.unused, last)
	return b
}

func (p *bufferPool) put(b []byte) {
	if cap(b) == 0 {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.free, p.bytes = append(p.free, b[:0]), p.bytes+cap(b)
	p.trimLater()
}

func (p *bufferPool) empty() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.free, p.bytes, p.unused = nil, 0, 0
}

// trimLater lets the pool exceed its bound for as long as that is put to use. With
// many busy streams, dropping buffers at once would allocate for every write.
func (p *bufferPool) trimLater() {
	if p.bytes <= maxPooled || p.trimming {
		return
	}
	p.trimming, p.unused = true, len(p.free)
	if p.trimmer == nil {
		p.trimmer = time.AfterFunc(trimTime, p.trim)
	} else {
		p.trimmer.Reset(trimTime)
	}
}

func (p *bufferPool) trim() {
	p.mu.Lock()
	defer p.mu.Unlock()
	n := 0
	for ; n < p.unused && p.bytes > maxPooled; n++ {
		p.bytes -= cap(p.free[n])
	}
	p.free, p.trimming = slices.Delete(p.free, 0, n), false
	p.trimLater()
}
