package ucx

import (
	"sync/atomic"

	"github.com/gouct/gouct/ucx/internal/wire"
)

// UCX sends a long message in frames of 8 KiB, with a system call for each. Waking for every
// one, or polling the socket's lock away from it, slows that sender down. So while much of a
// message is sure to follow, the link's goroutine alone reads, and sleeps until a batch has come.

// batchSize is how many bytes such a batch has at most.
const batchSize = readSize / 2

// batching is a link's state for this. The inbox's lock guards changes to it.
type batching struct {
	due  atomic.Int64 // what remains of the last frame's message, if that comes on this link
	mark atomic.Int64 // as given to WakeAt, or zero

	request, next uint64 // where the last part ended
}

// forget precedes each frame.
func (b *batching) forget() {
	if b.due.Load() != 0 {
		b.due.Store(0)
	}
}

// notePart follows a part of a message of some size. A sender with several sockets uses them
// in turn, so two parts in a row show that it has only this one.
func (b *batching) notePart(f *wire.Frame, size uint64) {
	follows := f.Request == b.request && f.Offset == b.next
	b.request, b.next = f.Request, f.Offset+uint64(len(f.Data))
	if follows {
		b.due.Store(int64(size - b.next))
	}
}

// on reports whether the socket wakes only for a batch.
func (b *batching) on() bool { return b.mark.Load() > 0 }

// wanted reports whether a call that polls should leave the link to its goroutine.
func (b *batching) wanted() bool { return b.on() || b.due.Load() >= batchSize }

// adjustBatching is called by the link's goroutine after each read, and reports whether it must
// look again after a while. If that finds the sender stalled, every byte wakes it again.
func (l *link) adjustBatching(stalled bool) bool {
	b := &l.batching
	if stalled || l.in.stall() != flowing {
		b.forget()
	}
	mark := max(min(int(b.due.Load())-len(l.in.unread()), batchSize), 0)
	if int64(mark) != b.mark.Load() {
		b.mark.Store(int64(mark))
		l.socket.WakeAt(max(mark, 1))
	}
	return mark > 0
}
