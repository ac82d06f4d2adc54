package ucp

import (
	"slices"

	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/ucp/internal/fabric"
	"github.com/gouct/gouct/uct"
)

// railWork is the part of a batch that goes by the rails. Each span of its job is one run.
type railWork struct {
	job       fabric.Job
	stretches []stretch
	spans     int     // of the batch's, in all runs
	local     *Memory // that holds the last run's buffer, if any does
	plan      *plan   // to keep the work in afterwards, or nil
}

// A stretch says which of the batch's spans some runs in a row stand for. It is either one
// run, or has a run for each span.
type stretch struct {
	remote     *Remote
	runs       int
	first, end int
}

// maxRailRuns bounds the memory that a batch needs, and keeps, for its rails.
const maxRailRuns = 16 << 10

// collect keeps a run for moveByRails. It returns an error if the batch must stop.
func (b *batch) collect(r *run) error {
	w := &b.rails
	if len(w.job.Spans()) == maxRailRuns {
		if stop := b.moveByRails(nil); stop != nil {
			return stop
		}
	}
	if !w.local.holds(r.buf) {
		w.local = pinAny(r.buf)
		if w.local != nil {
			b.pinned = append(b.pinned, w.local)
		}
	}
	w.job.Add(r.buf, w.local.onRails(), r.remote.railed, uint64(r.offset))
	w.note(stretch{r.remote, 1, r.first, r.end})
	return nil
}

func (w *railWork) note(s stretch) {
	w.stretches, w.spans = append(w.stretches, s), w.spans+s.end-s.first
}

// collectAlike is resolve and collect for the spans from first on that name the same
// memories as the one before them, which ended the last run. It returns how many it has
// taken. Nearly all spans of a large transfer go this way.
func (b *batch) collectAlike(spans []Span, first int) int {
	w := &b.rails
	if len(w.stretches) == 0 || w.stretches[len(w.stretches)-1].end != first {
		return 0
	}
	like, remote, runs := &spans[first-1], w.stretches[len(w.stretches)-1].remote, w.job.Spans()
	if next := &spans[first]; next.Remote != like.Remote || next.Memory != like.Memory {
		return 0
	}
	spans = spans[first:min(len(spans), first+maxRailRuns-len(runs))]
	var n int
	switch room := w.job.Room(len(spans)); {
	case like.Memory == nil && w.local == nil:
		low, high := gapAround(runs[len(runs)-1].Data)
		n = takeBuffers(room, spans, like.Remote, uint64(remote.size), low, high)
	case like.Memory == nil:
		low := mem.Addr(w.local.bytes)
		n = takeBuffers(room, spans, like.Remote, uint64(remote.size), low, low+uint64(len(w.local.bytes)))
	case w.local.holds(like.Memory.bytes):
		n = takeOffsets(room, spans, like.Remote, uint64(remote.size), like.Memory)
	}
	if n > 0 {
		size := w.job.AddAlike(n)
		w.note(stretch{remote, n, first, first + n})
		b.direction.tally(&b.session.counters).addMany(n, size)
	}
	return n
}

// takeBuffers fills in room from the leading spans that have a Buf between two addresses, and
// fit a remote memory. It returns how many it has taken.
//
// It stops before two that may be one run. If they are, the second's address and offset add up
// to what the first's ends do, and that one comparison rules nearly all others out.
func takeBuffers(room []uct.Span, spans []Span, remote *Remote, remoteSize, low, high uint64) (n int) {
	room = room[:len(spans)]
	for ends := ^uint64(0); n < len(spans); n++ {
		s := &spans[n]
		if s.Remote != remote || s.Memory != nil || s.MemoryOffset|int64(s.Len) != 0 {
			break
		}
		at, offset := mem.Addr(s.Buf), uint64(s.Offset)
		if at+offset == ends {
			return max(n-1, 0)
		}
		end, remoteEnd := at+uint64(len(s.Buf)), offset+uint64(len(s.Buf))
		if at < low || end > high || s.Offset < 0 || remoteEnd > remoteSize {
			break
		}
		ends = end + remoteEnd
		room[n].Offset, room[n].Data = offset, s.Buf
	}
	return n
}

// takeOffsets is takeBuffers for spans that name a Memory.
func takeOffsets(room []uct.Span, spans []Span, remote *Remote, remoteSize uint64, m *Memory) (n int) {
	room = room[:len(spans)]
	for ends := ^uint64(0); n < len(spans); n++ {
		s := &spans[n]
		if s.Remote != remote || s.Memory != m || s.Buf != nil {
			break
		}
		at, length, offset := uint64(s.MemoryOffset), uint64(s.Len), uint64(s.Offset)
		if at+offset == ends {
			return max(n-1, 0)
		}
		end, remoteEnd := at+length, offset+length
		if end > uint64(len(m.bytes)) || at > end || s.Offset < 0 || remoteEnd > remoteSize {
			break
		}
		ends = end + remoteEnd
		room[n].Offset, room[n].Data = offset, m.bytes[at:end]
	}
	return n
}

// moveByRails moves the runs that have been collected, unless the batch has been stopped.
// It returns an error if the batch must stop.
func (b *batch) moveByRails(stop error) error {
	w := &b.rails
	stop = b.runWork(w, stop)
	if p := w.plan; p != nil && w.spans == p.spans {
		p.keep(w, b.pinned)
	}
	w.job.Reset()
	clear(w.stretches)
	w.stretches, w.spans, w.local = w.stretches[:0], 0, nil
	return stop
}

func (b *batch) runWork(w *railWork, stop error) error {
	railed := stop == nil && b.session.rails.Wants(w.job.Size())
	w.job.Write, w.job.Patience = b.direction == Put, b.patience
	if railed && b.session.rails.Run(&w.job, b.lim) {
		return nil
	}
	i := 0
	for _, s := range w.stretches {
		each := (s.end - s.first) / s.runs
		for first := s.first; first < s.end; first, i = first+each, i+1 {
			span, err := w.job.Spans()[i], w.job.Result(i)
			if !railed || isDiversion(err) {
				if stop == nil {
					stop = b.requestRun(&run{s.remote, span.Data, int64(span.Offset), first, first + each})
				}
				err = stop
			}
			if err != nil {
				b.failLocked(first, first+each, err)
			}
		}
	}
	return stop
}

// A plan is the rails' work for all the spans of a Transfer, kept from one run for the next.
// That then only has to check that their memories are still open.
type plan struct {
	wanted   bool
	spans    int
	work     railWork
	memories []*Memory
	remotes  []*Remote
}

func (p *plan) keep(w *railWork, memories []*Memory) {
	p.work.job.Swap(&w.job)
	p.work.stretches, w.stretches, p.memories = w.stretches, nil, slices.Clone(memories)
	for i, s := range p.work.stretches {
		if i == 0 || s.remote != p.remotes[len(p.remotes)-1] {
			p.remotes = append(p.remotes, s.remote)
		}
	}
}

// runPlanned is run for spans that are the same each time.
func (b *batch) runPlanned(p *plan, spans []Span, fallback *Remote) error {
	if len(p.remotes) > 0 && b.pinPlanned(p) {
		b.direction.tally(&b.session.counters).addMany(p.spans, p.work.job.Size())
		b.drain(b.runWork(&p.work, b.lim.Err()))
		b.unpinAll()
		return b.err
	}
	if p.wanted {
		*p = plan{spans: len(spans)}
		b.rails.plan = p
	}
	p.wanted = true
	defer func() { b.rails.plan = nil }()
	return b.run(spans, fallback)
}

func (b *batch) pinPlanned(p *plan) bool {
	if slices.ContainsFunc(p.remotes, func(r *Remote) bool { return r.closed.Load() }) {
		return false
	}
	for _, m := range p.memories {
		if !m.pin() {
			b.unpinAll()
			return false
		}
		b.pinned = append(b.pinned, m)
	}
	return true
}
