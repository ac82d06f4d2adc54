package verbs

// A ledger finds the receives that Soft-RoCE loses. When a queue pair fails in
// the middle of a message, that driver never completes the buffer that it took
// from the shared queue, so each such death would cost a buffer for good.
//
// Buffers are taken in the order posted, and a queue pair fills one at a time.
// So a buffer is lost once a later one has completed, and every open queue pair
// has itself completed a later one or is younger than that.
type ledger struct {
	order     []uint64 // each buffer's place among the posts, from 1; 0 if not posted
	posted    uint64
	newest    uint64 // the latest place to have completed
	completed int    // since the last audit
}

func newLedger(buffers int) *ledger { return &ledger{order: make([]uint64, buffers)} }

func (l *ledger) post(buffer int) {
	l.posted++
	l.order[buffer] = l.posted
}

// complete returns the buffer's place.
func (l *ledger) complete(buffer int) uint64 {
	order := l.order[buffer]
	l.order[buffer], l.newest = 0, max(l.newest, order)
	l.completed++
	return order
}

// due spreads an audit's cost over as many completions as there are buffers.
func (l *ledger) due() bool { return l.completed >= len(l.order) }

// audit reports the lost buffers. mayBeHeld says whether an open queue pair
// could be filling the buffer with that place.
func (l *ledger) audit(mayBeHeld func(order uint64) bool, lost func(buffer int)) {
	l.completed = 0
	for buffer, order := range l.order {
		if order != 0 && order < l.newest && !mayBeHeld(order) {
			l.order[buffer] = 0
			lost(buffer)
		}
	}
}
