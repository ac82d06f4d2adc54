package ucp

// Guarding a copy to or from mapped memory takes several atomic instructions, each of which
// waits for the stores before it. So a batch's short runs share one guard, and the CPU can
// start on one while it finishes another.

// shortCopies are runs of one Remote that have yet to be copied.
type shortCopies struct {
	runs []run
	size int // with a messageCharge for each
}

// collectCopy is move for a short run of mapped memory.
func (b *batch) collectCopy(r *run) error {
	c := &b.copies
	if len(c.runs) > 0 && (c.runs[0].remote != r.remote || c.size >= maxPiece) {
		if err := b.flushCopies(nil); err != nil {
			return err
		}
	}
	c.runs, c.size = append(c.runs, *r), c.size+len(r.buf)+messageCharge
	return nil
}

// flushCopies copies the runs, unless the batch has been stopped. It returns an error if
// the batch must stop.
func (b *batch) flushCopies(stop error) error {
	c := &b.copies
	if stop == nil {
		stop = b.admit(c.size)
	}
	spans, bytes := 0, 0
	copied := stop == nil && c.runs[0].remote.mapping.touch(func(mapped []byte) {
		for i := range c.runs {
			copyMapped(b.direction, c.runs[i].buf, mapped[c.runs[i].offset:])
		}
	}) == nil
	for i := range c.runs {
		r := &c.runs[i]
		spans, bytes = spans+r.end-r.first, bytes+len(r.buf)
		if !copied && stop == nil {
			stop = b.copyRun(r) // so that a buffer which faults fails alone
		}
		if !copied && stop != nil {
			b.failLocked(r.first, r.end, stop)
		}
	}
	b.direction.tally(&b.session.counters).addMany(spans, bytes)
	clear(c.runs)
	c.runs, c.size = c.runs[:0], 0
	return stop
}
