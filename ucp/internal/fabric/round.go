package fabric

import (
	"errors"
	"fmt"
	"slices"

	"github.com/gouct/gouct/internal/buffers"
	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// A round is the part of a job that a lane posts under one doorbell, and that ends as a
// whole. The lock of the Rails guards its job, and that of its lane's worker the rest.
type round struct {
	lane   *lane
	job    *Job // nil once that has stopped waiting
	extent extent
	size   int
	large  bool
	writes bool

	ops     []uct.BatchOp
	alike   []uct.Span // if there are any, the one operation stands for each of them
	posted  int
	copies  []copied
	bounce  *buffers.Buffer
	atomic  uct.Atomic
	old     uint64
	old32   uint32
	comp    ucs.Completion
	request uct.Request
}

// A copied is an operation whose buffer is not registered. It goes through one of ours,
// since the caller's may be a mapped file, which uct would touch without a guard.
type copied struct {
	op, span int
	local    []byte
	fault    error
}

const (
	// maxSetbacks is more than can fail at once on the lanes of four rails.
	maxSetbacks    = 32
	maxSpareRounds = 8
)

// cut takes a round for the lane from what is left of a job. It returns nil if the next
// span needs a key or a registration first, which it then sends for. It needs the lock of
// the Rails.
func (l *lane) cut(j *Job) *round {
	rs := l.rails
	r := rs.newRound()
	for len(r.ops) == 0 && len(j.remaining) > 0 {
		next := &j.remaining[len(j.remaining)-1]
		r.extent.from = next.from
		next.from = l.fill(r, j, *next)
		r.extent.to = next.from
		if next.from != next.to {
			break
		}
		j.remaining = j.remaining[:len(j.remaining)-1]
	}
	if len(r.ops) == 0 {
		rs.recycle(r)
		return nil
	}
	r.lane, r.job, r.large, r.writes = l, j, !j.small(), j.Write
	if j.atomic != nil {
		r.atomic = *j.atomic
	}
	j.rounds++
	j.worker.Store(l.worker)
	l.add(r)
	return r
}

// fill adds operations for the front of an extent, and returns where they end.
func (l *lane) fill(r *round, j *Job, e extent) place {
	limit, at, groups := l.rail.pace.roundSize(l.rails.OneSided()), e.from, j.groupsFrom(e.from.span)
	var op uct.BatchOp // for the spans of groups[0], once it has a key
	for at != e.to && len(r.ops) < l.worker.maxOps && r.size < limit {
		if at.span == groups[0].end {
			groups, op.Key = groups[1:], nil
		}
		s, end := &j.spans[at.span], place{span: at.span + 1}
		if at.span == e.to.span {
			end = e.to
		}
		if j.Result(at.span) != nil {
			at = end
			continue
		}
		if op.Key == nil {
			like, ready, diversion := l.template(j, &groups[0])
			if diversion != nil {
				j.failSpan(at.span, diversion)
				continue
			}
			if !ready {
				break
			}
			op = like
		}
		if len(r.ops) == 0 && at.offset == 0 && op.Region != nil && !j.failed() &&
			r.takeAlike(&op, j.spans[at.span:min(e.to.span, groups[0].end, at.span+l.worker.maxOps)], limit) {
			return place{span: at.span + len(r.alike)}
		}
		rest := s.Data[at.offset:]
		if end.offset > 0 {
			rest = s.Data[at.offset:end.offset]
		}
		if len(rest) > limit-r.size && len(rest) <= limit {
			break // it goes whole in the next round
		}
		op.Data, op.Offset = rest[:min(len(rest), limit-r.size)], s.Offset+uint64(at.offset)
		if len(rest) > 0 {
			r.add(op, at.span, l.worker.maxCopy)
			at.offset += len(r.ops[len(r.ops)-1].Data)
		}
		if len(rest) == 0 || len(r.ops[len(r.ops)-1].Data) == len(rest) {
			at = end
		}
	}
	return at
}

var divertUnregistered = &Diversion{errors.New("the card cannot reach the local memory, and the CPU cannot copy it")}

// template returns an operation for a span of a group but for its data and offset, if that is ready.
func (l *lane) template(j *Job, g *group) (op uct.BatchOp, ready bool, diversion error) {
	op.Key, diversion = l.keyTo(g.remote, j)
	if op.Key == nil {
		return op, false, diversion
	}
	if g.memory == nil || !j.Write && g.memory.access&uct.ReadOnly != 0 {
		ready = true
	} else {
		op.Region, ready = l.regionOf(g.memory)
	}
	switch {
	case ready && op.Region == nil && g.memory != nil && g.memory.cardOnly:
		return op, false, divertUnregistered
	case j.atomic != nil:
		op.Op = uct.OpAtomicFetch
	case j.Write && op.Region != nil:
		op.Op = uct.OpPutZcopy
	case j.Write:
		op.Op = uct.OpPutBcopy
	case op.Region != nil:
		op.Op = uct.OpGetZcopy
	default:
		op.Op = uct.OpGetBcopy
	}
	return op, ready, nil
}

// minAlike is the fewest spans that make a round of their own.
const minAlike = 16

// takeAlike makes the round out of the leading spans of one group that fit the limit, if they
// are enough, and reports whether they were. Nearly all spans of a large job go this way.
func (r *round) takeAlike(like *uct.BatchOp, spans []uct.Span, limit int) bool {
	n, room := leadingFit(spans, limit)
	if n >= minAlike {
		r.ops, r.alike, r.size = append(r.ops, *like), spans[:n], limit-room
	}
	return n >= minAlike
}

// leadingFit returns how many spans, none of them empty, fit some room, and what they leave of
// it. Inlined, it would run out of registers.
//
//go:noinline
func leadingFit(spans []uct.Span, room int) (n, left int) {
	for i, s := range spans {
		if uint(len(s.Data)-1) >= uint(room) {
			return i, room
		}
		room -= len(s.Data)
	}
	return len(spans), room
}

// add adds an operation of a span. One that is copied may be shortened.
func (r *round) add(op uct.BatchOp, span, maxCopy int) {
	if op.Op == uct.OpPutBcopy || op.Op == uct.OpGetBcopy {
		op.Data = op.Data[:min(len(op.Data), maxCopy)]
		r.copies = append(r.copies, copied{op: len(r.ops), span: span, local: op.Data})
	}
	r.ops, r.size = append(r.ops, op), r.size+len(op.Data)
}

// regionOf returns the region of a job's memory on the lane's device, or nil to copy.
func (l *lane) regionOf(m *Memory) (region *uct.Region, known bool) {
	rs, d, rail := l.rails, l.worker.device, l.rail
	region, known = m.regionOn(d)
	if known || slices.Contains(rail.registering, m) {
		return region, known
	}
	rail.registering = append(rail.registering, m)
	d.retain()
	go func() {
		if _, err := m.register(d); err != nil && m.cardOnly { // regionOn tells the job
			rs.noteRefusal(err)
		}
		d.release()
		rs.mu.Lock()
		rail.registering = slices.DeleteFunc(rail.registering, func(other *Memory) bool { return other == m })
		rs.mu.Unlock()
		rs.kick()
	}()
	return nil, false
}

func (rs *Rails) newRound() *round {
	if last := len(rs.spareRounds) - 1; last >= 0 {
		r := rs.spareRounds[last]
		rs.spareRounds = rs.spareRounds[:last]
		return r
	}
	r := new(round)
	r.comp.Done, r.request = r.ended, uct.Request{Run: r.post, Dropped: r.comp.End}
	return r
}

// recycle keeps a round for the next. What it refers to stays alive until the rails are idle.
func (rs *Rails) recycle(r *round) {
	clear(r.copies)
	r.bounce.Release()
	r.ops, r.alike, r.copies, r.bounce = r.ops[:0], nil, r.copies[:0], nil
	r.lane, r.job, r.posted, r.size, r.old, r.old32 = nil, nil, 0, 0, 0, 0
	r.comp.Reset()
	if len(rs.spareRounds) < maxSpareRounds {
		rs.spareRounds = append(rs.spareRounds, r)
	}
}

// start posts the round, or queues it in its endpoint. It needs the worker's lock alone,
// as do the functions up to ended.
func (r *round) start() {
	if len(r.copies) > 0 {
		r.useBounce()
	}
	if r.writes && r.lane.rails.OneSided() && r.alike == nil {
		r.ops = append(r.ops, uct.BatchOp{Op: uct.OpFlush})
	}
	r.comp.Begin()
	if r.post() == uct.Blocked {
		if err := r.lane.ep.Enqueue(&r.request); err != nil {
			r.abort(err)
		}
	}
}

func (r *round) useBounce() {
	size := 0
	for i := range r.copies {
		size += len(r.copies[i].local)
	}
	r.bounce = buffers.Get(size)
	rest := r.bounce.Bytes
	for i := range r.copies {
		c := &r.copies[i]
		op := &r.ops[c.op]
		op.Data, rest = rest[:len(c.local)], rest[len(c.local):]
		if op.Op != uct.OpPutBcopy {
			continue
		}
		_, c.fault = mem.GuardedCopy(op.Data, c.local)
		if c.fault != nil {
			op.Data = nil
		}
	}
}

func (r *round) post() uct.Outcome {
	var err error
	if ep := r.lane.ep; r.lane.role == atomicRole {
		err = r.postAtomic(ep, &r.ops[0])
	} else {
		err = r.postTransfers(ep)
	}
	switch {
	case errors.Is(err, ucs.ErrNoResource):
		return uct.Blocked
	case err != nil:
		r.abort(err)
	default:
		r.comp.End(nil) // its operations hold the completion until a later Progress
	}
	return uct.Finished
}

func (r *round) postTransfers(ep *uct.Endpoint) error {
	var n int
	var err error
	if like := &r.ops[0]; r.alike != nil {
		n, err = ep.PostSpans(like.Op, r.alike[r.posted:], like.Region, like.Key)
	} else {
		n, err = ep.PostBatch(r.ops[r.posted:])
	}
	r.posted += n
	switch {
	case err != nil:
		return err
	case r.writes:
		return ep.Flush(uct.FlushRemote, &r.comp)
	}
	return ep.Flush(uct.FlushLocal, &r.comp)
}

func (r *round) postAtomic(ep *uct.Endpoint, op *uct.BatchOp) (err error) {
	switch a := r.atomic; {
	case a.Op == uct.AtomicCompareSwap && a.Size == 8:
		err = ep.CompareSwap64(a.Compare, a.Value, op.Key, op.Offset, &r.old, &r.comp)
	case a.Op == uct.AtomicCompareSwap:
		err = ep.CompareSwap32(uint32(a.Compare), uint32(a.Value), op.Key, op.Offset, &r.old32, &r.comp)
	case a.Size == 8:
		err = ep.AtomicFetch64(a.Op, a.Value, op.Key, op.Offset, &r.old, &r.comp)
	default:
		err = ep.AtomicFetch32(a.Op, uint32(a.Value), op.Key, op.Offset, &r.old32, &r.comp)
	}
	if err == nil {
		r.posted = 1
	}
	return err
}

// abort ends the round with err, once what it has posted can touch no buffer.
func (r *round) abort(err error) {
	r.lane.onFailure(err)
	r.comp.Begin()
	r.comp.End(err)
	_ = r.lane.ep.Flush(uct.FlushCancel, &r.comp) // fails only if that is so already
	r.comp.End(nil)
}

// ended is the callback of the round's completion.
func (r *round) ended(err error) {
	l := r.lane
	for i := range r.copies {
		if c := &r.copies[i]; err == nil && r.ops[c.op].Op == uct.OpGetBcopy {
			_, c.fault = mem.GuardedCopy(c.local, r.ops[c.op].Data)
		}
	}
	l.rails.mu.Lock()
	if err == nil {
		r.succeed()
	} else {
		r.fail(err)
	}
	left := l.rails.queue.Len() > 0
	l.rails.mu.Unlock()
	for posted := true; posted && left; {
		posted, left = l.postNext()
	}
}

// The rest of this file needs the lock of the Rails.

func (r *round) succeed() {
	r.lane.remove(r, r.size)
	if j := r.job; j != nil {
		for _, c := range r.copies {
			if c.fault != nil {
				j.failSpan(c.span, fmt.Errorf("%w: the local buffer: %w", ucs.ErrInvalid, c.fault))
			}
		}
		j.old, j.setbacks = r.old|uint64(r.old32), 0
		j.rounds--
		j.endIfIdle()
	}
	r.lane.rails.recycle(r)
}

func (r *round) fail(err error) {
	l, j := r.lane, r.job
	l.remove(r, 0)
	refused := errors.Is(err, ucs.ErrRemoteAccess)
	if refused && j != nil {
		// The device does not say which key was refused, so the peer is asked for each again.
		for _, g := range j.groupsFrom(r.extent.from.span) {
			g.remote.forgetKeys()
			if g.end > r.extent.to.span {
				break
			}
		}
	}
	if l.role == atomicRole && j != nil && r.posted > 0 && !refused {
		j.fail(r.extent, fmt.Errorf("the atomic operation may or may not have been done: %w", err))
	}
	l.fail(err)
	if r.writes && r.posted > 0 && !l.fenced {
		l.unfenced = append(l.unfenced, r)
		return
	}
	r.redo()
	go l.rails.kick()
}

// redo gives a failed round's work back to its job.
func (r *round) redo() {
	rs := r.lane.rails
	if j := r.job; j != nil {
		j.rounds--
		j.setbacks++
		if j.setbacks > maxSetbacks {
			j.fail(r.extent, rs.noRail())
		}
		j.remaining = append(j.remaining, r.extent)
		rs.enqueue(j)
	}
	rs.recycle(r)
}

// disown makes the round go on without its job, if that is j, and reports whether it was.
func (r *round) disown(j *Job, result error) bool {
	if r.job != j {
		return false
	}
	j.fail(r.extent, result)
	j.rounds--
	r.job = nil
	return true
}
