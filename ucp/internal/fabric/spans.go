package fabric

import (
	"cmp"
	"slices"

	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/uct"
)

// A group is some spans in a row that have the same memories at both ends.
type group struct {
	end    int     // the index after its last span
	memory *Memory // that holds their local bytes, or nil
	remote *Remote
}

// A spanList is what a job is to move, and how that has gone.
type spanList struct {
	spans  []uct.Span
	groups []group
	size   int
	loose  int // the bytes that are in no Memory

	results []error // by span, or empty while none has failed
}

// Add adds a span, whose bounds and permissions the caller has checked. The memory holds
// the local bytes, or is nil.
func (l *spanList) Add(local []byte, memory *Memory, remote *Remote, offset uint64) {
	if n := len(l.groups); n == 0 || l.groups[n-1].memory != memory || l.groups[n-1].remote != remote {
		l.groups = append(l.groups, group{memory: memory, remote: remote})
	}
	l.Room(1)[0] = uct.Span{Data: local, Offset: offset}
	l.AddAlike(1)
}

// Room returns the place of the next n spans, for the caller to fill in before AddAlike.
func (l *spanList) Room(n int) []uct.Span {
	l.spans = slices.Grow(l.spans, n)
	return l.spans[len(l.spans):][:n]
}

// AddAlike adds the first n spans of Room, and returns their bytes. They are in the same
// memories as the span before them.
func (l *spanList) AddAlike(n int) (size int) {
	for _, s := range l.Room(n) {
		size += len(s.Data)
	}
	last := &l.groups[len(l.groups)-1]
	l.spans = l.spans[:len(l.spans)+n]
	last.end = len(l.spans)
	l.size += size
	if last.memory == nil {
		l.loose += size
	}
	return size
}

// Spans returns those that have been added.
func (l *spanList) Spans() []uct.Span { return l.spans }

// Size returns their bytes.
func (l *spanList) Size() int { return l.size }

// Result returns why the last Run has not done a span, or nil.
func (l *spanList) Result(span int) error {
	if !l.failed() {
		return nil
	}
	return l.results[span]
}

// Reset removes the spans.
func (l *spanList) Reset() {
	clear(l.spans)
	clear(l.groups)
	l.forgetResults()
	*l = spanList{spans: l.spans[:0], groups: l.groups[:0], results: l.results}
}

func (l *spanList) failed() bool { return len(l.results) > 0 }

func (l *spanList) forgetResults() {
	clear(l.results)
	l.results = l.results[:0]
}

func (l *spanList) failSpan(i int, result error) {
	if !l.failed() {
		l.results = slices.Grow(l.results, len(l.spans))[:len(l.spans)]
	}
	l.results[i] = cmp.Or(l.results[i], result)
}

// groupsFrom returns the group of a span, and those after it.
func (l *spanList) groupsFrom(span int) []group {
	i, _ := slices.BinarySearchFunc(l.groups, span+1, func(g group, end int) int { return g.end - end })
	return l.groups[i:]
}

// maxSparseness is how many times its own size a job's buffers may be spread over, and
// still be registered as one.
const maxSparseness = 4

// lend makes Memories for one run out of buffers that are in none, so that they need not
// be copied: one for all if they lie close together, and otherwise one for each long one.
func (j *Job) lend() {
	hull := j.looseHull()
	if len(hull) <= maxSparseness*j.loose {
		all := j.newLoan(hull)
		for i := range j.groups {
			j.groups[i].memory = cmp.Or(j.groups[i].memory, all)
		}
		return
	}
	var groups []group
	start := 0
	for _, g := range j.groups {
		for i := start; i < g.end && g.memory == nil; i++ {
			if local := j.spans[i].Data; len(local) >= bulk {
				if i > start {
					groups = append(groups, group{i, nil, g.remote})
				}
				groups, start = append(groups, group{i + 1, j.newLoan(local), g.remote}), i+1
			}
		}
		if g.end > start {
			groups, start = append(groups, g), g.end
		}
	}
	j.groups = groups
}

// looseHull returns the least range that holds all the buffers that are in no Memory.
func (l *spanList) looseHull() []byte {
	start, low, high := 0, ^uint64(0), uint64(0)
	for _, g := range l.groups {
		if g.memory == nil {
			for _, s := range l.spans[start:g.end] {
				if at := mem.Addr(s.Data); len(s.Data) > 0 {
					low, high = min(low, at), max(high, at+uint64(len(s.Data)))
				}
			}
		}
		start = g.end
	}
	return mem.Hull(low, high)
}

func (j *Job) newLoan(b []byte) *Memory {
	var access uct.Access
	if j.Write {
		access = uct.ReadOnly
	}
	m := NewMemory(b, access)
	// Go's own memory is always there to be paged in. A file might not be, and registering
	// it finds that out at less cost than a failed lane.
	m.lent, m.implicit = true, mem.IsGo(b)
	j.loans = append(j.loans, m)
	return m
}

func (j *Job) endLoans() {
	if len(j.loans) == 0 {
		return
	}
	for i := range j.groups {
		if g := &j.groups[i]; g.memory != nil && g.memory.lent {
			g.memory = nil
		}
	}
	for _, m := range j.loans {
		_ = m.Close() // no peer has a key, so one that stays registered does no harm
	}
	j.loans = nil
}
