package xdp

import (
	"sync"
	"sync/atomic"

	"github.com/gouct/gouct/uct/internal/udproto"
)

// An inbox takes the packets that reach a link through no socket: those for a
// sentry, and those from the same device, which the wire would not bring back.
type inbox struct {
	filled atomic.Bool
	mu     sync.Mutex
	owner  udproto.Waiter // nil while no link has the queue pair
	// The two lists swap, and keep their buffers beyond their lengths.
	waiting, taken [][]byte
}

const maxWaiting = 2 * receiveRing

func (b *inbox) claim(owner udproto.Waiter) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.owner != nil {
		return false
	}
	b.owner = owner
	return true
}

func (b *inbox) release() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.owner, b.waiting, b.taken = nil, nil, nil
	b.filled.Store(false)
}

func (b *inbox) put(packet []byte) {
	b.mu.Lock()
	defer b.mu.Unlock()
	n := len(b.waiting)
	if b.owner == nil || n == maxWaiting {
		return
	}
	if n == cap(b.waiting) {
		b.waiting = append(b.waiting, nil)
	}
	b.waiting = b.waiting[:n+1]
	b.waiting[n] = append(b.waiting[n][:0], packet...)
	if !b.filled.Swap(true) {
		b.owner.Wake()
	}
}

// take returns the waiting packets, which are valid until the next call.
func (b *inbox) take() [][]byte {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.filled.Store(false)
	b.waiting, b.taken = b.taken[:0], b.waiting
	return b.taken
}
