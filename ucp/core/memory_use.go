package core

import "github.com/gouct/gouct/uct"

// A memoryUse is what one worker knows about a Memory, so that its operations take
// no lock.
type memoryUse struct {
	*Memory
	requests  int               // that hold it
	known     []registration    // what the worker has seen of Memory.regions
	borrowers map[*Endpoint]int // the index of each one's loan
}

// addUses gives every worker of the family its use of m.
func (m *Memory) addUses() {
	for len(m.uses) < len(m.family.workers) {
		m.uses = append(m.uses, &memoryUse{Memory: m, known: make([]registration, len(m.regions)), borrowers: map[*Endpoint]int{}})
	}
}

// usableRegion returns nil if the memory cannot be registered, since a transfer can
// copy instead. It does not try again what has failed, as registering does at the limit
// on locked memory.
func (u *memoryUse) usableRegion(t *transport) *uct.Region {
	known := &u.known[t.index]
	if known.region == nil && !known.failed {
		region, err := u.region(t)
		known.region, known.failed = region, err != nil
	}
	return known.region
}

func (u *memoryUse) forget() {
	for ep, i := range u.borrowers {
		ep.recall(i)
	}
	clear(u.known)
}

// holdAllocation keeps the allocated Memory that r's buffer lies in, if any, from being
// freed until r ends.
func (w *Worker) holdAllocation(r *Request) {
	if r.memory != nil || len(r.buf) == 0 {
		return
	}
	if w.recent == nil || !w.recent.holds(r.buf) {
		m := w.family.allocated.Find(r.buf)
		if m == nil {
			return
		}
		w.recent = m.uses[w.number]
	}
	r.hold(w.recent)
}

// holdMemory is for a request that could move in place. It holds the allocation, or
// else any registered Memory that has all of r's buffer.
func (w *Worker) holdMemory(r *Request) {
	w.holdAllocation(r)
	if r.memory != nil || len(r.buf) < minZcopy && !w.family.guarded {
		return
	}
	if m := w.family.registered.Find(r.buf); m != nil {
		r.hold(m.uses[w.number])
	}
}

func (r *Request) hold(use *memoryUse) {
	r.memory = use
	use.requests++
}

// countReceives makes posted receives hold their allocations, now and from now on. They
// do not until one is first closed, which spares most programs the look-up.
func (f *family) countReceives() {
	if f.countsReceives {
		return
	}
	f.countsReceives = true
	for _, w := range f.workers {
		if w == nil {
			continue
		}
		w.holdAllocations()
		for ep := range w.endpoints {
			if ep.config.OwnInbox {
				ep.tags.inbox.holdAllocations()
			}
		}
	}
}

func (in *Inbox) holdAllocations() {
	in.careful = true
	for _, e := range in.matcher.Receives() {
		in.w.holdAllocation(e.Value)
	}
}
