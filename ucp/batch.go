package ucp

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/internal/transfer"
	"github.com/gouct/gouct/internal/wait"
	"github.com/gouct/gouct/ucp/internal/wire"
	"github.com/gouct/gouct/ucs"
)

// A batch moves some spans in one direction, on the goroutine that runs it. Every get, and
// every put that is waited for, is one.
//
// It joins neighbouring spans into runs, and cuts those into pieces. A piece of mapped
// memory is a copy. Any other is a request to the peer, and several are in flight at once.
type batch struct {
	waiter // woken when pieces have ended
	batchState
	pinned []*Memory
	sharer wait.Sharer
	rails  railWork
	copies shortCopies
}

type batchState struct {
	session   *session
	lim       limit
	direction Direction
	results   []error       // by span, if they are wanted
	patience  time.Duration // for puts that are in flight when it stops

	single    [1]Span // for a call that has only one
	begun     bool    // a piece has been copied
	requested bool    // some piece has gone to the peer
	gathering bool    // the link may still be using the last few
	unchecked int     // bytes that may be copied before the next look at the limit

	// The inbound lock guards these while there are pieces in flight.
	pieces    list[op]
	draining  bool
	timed     time.Time // when the first piece left
	err       error     // of the first span that has failed
	errorSpan int
}

// A run is one or more spans that follow each other both here and at the peer.
type run struct {
	remote     *Remote
	buf        []byte
	offset     int64
	first, end int // its spans
}

// A piece is the part of an op that a batch uses.
type piece struct {
	batch      *batch
	place      place[op]
	first, end int // the spans of its run
	cost       int
}

var batches = sync.Pool{New: func() any { return new(batch) }}

func newBatch(s *session, lim limit, direction Direction) *batch {
	b := batches.Get().(*batch)
	b.session, b.lim, b.direction = s, lim, direction
	return b
}

func (b *batch) free() {
	b.done, b.batchState = false, batchState{}
	batches.Put(b)
}

// run moves the spans, and returns the error of the first that has failed. Those that name
// no Remote are in fallback.
func (b *batch) run(spans []Span, fallback *Remote) error {
	if len(spans) > transfer.MaxSpans {
		return &ucs.LimitError{What: "the number of spans", Need: len(spans), Limit: transfer.MaxSpans}
	}
	var current run
	stop, someOnGPU := b.lim.Err(), false
	for i := 0; i < len(spans) && stop == nil; i++ {
		if spans[i].Memory.onGPU() {
			someOnGPU = true
			continue
		}
		next, err := b.resolve(&spans[i], fallback)
		next.first, next.end = i, i+1
		switch {
		case err != nil:
			b.failLocked(i, i+1, err)
		case current.absorb(&next):
		default:
			stop = b.move(&current)
			if stop != nil {
				break
			}
			current = next
			if n := b.collectAlike(spans, i); n > 0 {
				current = run{first: i + n, end: i + n}
				i += n - 1
			}
		}
	}
	if stop == nil {
		stop = b.move(&current)
	}
	if stop != nil {
		b.failLocked(current.first, len(spans), stop)
	}
	if len(b.copies.runs) > 0 {
		stop = b.flushCopies(stop)
	}
	if b.rails.spans > 0 {
		stop = b.moveByRails(stop)
	}
	b.drain(stop)
	if someOnGPU {
		b.moveOnGPU(spans, fallback)
	}
	b.unpinAll()
	return b.err
}

func (b *batch) unpinAll() {
	for _, m := range b.pinned {
		m.unpin()
	}
	clear(b.pinned)
	b.pinned = b.pinned[:0]
}

var errBadSpan = fmt.Errorf("%w: a span needs a Remote of this connection, and either a Buf or a Memory with its MemoryOffset and Len", ucs.ErrInvalid)

// resolve checks a span, and keeps its buffer's Memory open.
func (b *batch) resolve(span *Span, fallback *Remote) (run, error) {
	r := run{remote: span.Remote, buf: span.Buf, offset: span.Offset}
	if r.remote == nil {
		r.remote = fallback
	}
	if r.remote == nil || r.remote.session != b.session || !span.namesOneBuffer() {
		return r, errBadSpan
	}
	var last *Memory
	if len(b.pinned) > 0 {
		last = b.pinned[len(b.pinned)-1]
	}
	switch m := span.Memory; {
	case m == nil && last.holds(r.buf):
	case m == nil:
		m = pin(r.buf)
		if m != nil {
			b.pinned = append(b.pinned, m)
		}
	case span.MemoryOffset < 0 || span.Len < 0 || span.MemoryOffset > int64(m.Len()-span.Len):
		return r, fmt.Errorf("%w: %d bytes at offset %d do not fit a local Memory of %d", ucs.ErrInvalid, span.Len, span.MemoryOffset, m.Len())
	case m.access&ReadOnly != 0 && b.direction == Get:
		return r, fmt.Errorf("%w: a get cannot land in a ReadOnly Memory", ucs.ErrInvalid)
	case m != last && !m.pin():
		return r, errMemoryClosed
	default:
		if m != last {
			b.pinned = append(b.pinned, m)
		}
		if m.onGPU() {
			return r, r.remote.check(b.direction.access(), r.offset, span.Len)
		}
		r.buf = m.bytes[span.MemoryOffset:][:span.Len]
	}
	return r, r.remote.check(b.direction.access(), r.offset, len(r.buf))
}

// absorb adds the next span to the run if it follows on.
func (r *run) absorb(next *run) bool {
	n := len(r.buf)
	if next.remote != r.remote || next.first != r.end || next.offset != r.offset+int64(n) ||
		mem.Addr(next.buf) != mem.Addr(r.buf)+uint64(n) || len(next.buf) > cap(r.buf)-n {
		return false
	}
	r.buf, r.end = r.buf[:n+len(next.buf)], next.end
	return true
}

// move copies a run, or sends its requests. It returns an error if the batch must stop.
func (b *batch) move(r *run) error {
	if r.remote == nil {
		return nil
	}
	if r.remote.mapping != nil && r.first > 0 && len(r.buf) < maxPiece { // a lone one goes at once
		return b.collectCopy(r)
	}
	b.direction.tally(&b.session.counters).addMany(r.end-r.first, len(r.buf))
	if r.remote.mapping != nil {
		return b.copyRun(r)
	}
	if r.remote.railed != nil {
		return b.collect(r)
	}
	return b.requestRun(r)
}

func (b *batch) requestRun(r *run) error {
	for at := 0; at < len(r.buf); {
		n, err := b.request(r, at)
		if err != nil {
			return err
		}
		at += n
	}
	return nil
}

func (b *batch) copyRun(r *run) error {
	for at := 0; at < len(r.buf); at += maxPiece {
		buf := r.buf[at:min(at+maxPiece, len(r.buf))]
		if err := b.admit(len(buf) + messageCharge); err != nil {
			return err
		}
		if err := r.remote.mapping.move(b.direction, buf, r.offset+int64(at)); err != nil {
			if stop := b.session.mayAccess(); stop != nil {
				return stop // which is why it was unmapped
			}
			b.failLocked(r.first, r.end, err)
			break
		}
	}
	return nil
}

// admit precedes a copy of mapped memory. It returns an error if the batch must stop.
func (b *batch) admit(cost int) error {
	if b.unchecked <= 0 {
		if err := b.lim.Err(); err != nil {
			return err
		}
		if err := b.session.mayAccess(); err != nil {
			return err
		}
		b.unchecked = maxPiece
		b.share()
	}
	b.unchecked -= cost
	return nil
}

// share lets others run during a long batch.
func (b *batch) share() {
	if b.begun && b.sharer.Due() {
		b.sharer.Share(func() {}, func() {})
	}
	b.begun = true
}

// request sends the piece of a run that starts at an offset, and returns its length.
func (b *batch) request(r *run, at int) (n int, err error) {
	s, lim := b.session, b.lim
	buf := r.buf[at:min(at+maxPiece, len(r.buf))]
	id, err := b.addPiece(r, buf)
	if err != nil {
		return 0, err
	}
	defer func() {
		if err != nil { // it never left
			s.in.Lock()
			defer s.in.Unlock()
			if o := s.in.ops[id]; o != nil {
				b.endPiece(o, err)
			}
		}
	}()
	f := wire.Frame{Type: wire.Put, ID: id, Key: r.remote.key, Offset: uint64(r.offset) + uint64(at)}
	payload := buf
	if b.direction == Get {
		f.Type, f.Size, payload = wire.Get, uint64(len(buf)), nil
	}
	s.out.Lock()
	defer s.out.Unlock()
	if len(payload) <= maxBatched && len(s.out.queue) < maxBatch {
		return len(buf), mem.Guard(func() { s.enqueue(f, payload) })
	}
	room, err := s.reserve(lim, len(payload))
	if err != nil {
		return 0, err
	}
	b.gathering = true
	s.gather(f, payload[:room])
	s.out.Yield()
	if b.direction == Get {
		return len(buf), nil
	}
	return room, nil
}

// addPiece waits until another piece may be in flight, and returns its ID.
func (b *batch) addPiece(r *run, buf []byte) (uint64, error) {
	s := b.session
	s.in.Lock()
	defer s.in.Unlock()
	for b.pieces.length > 0 && s.flightIsFull() && s.err == nil {
		if err := b.await(b.lim); err != nil {
			return 0, err
		}
	}
	if err := b.lim.Err(); err != nil {
		return 0, err
	}
	if s.err != nil {
		return 0, s.sendError()
	}
	if b.pieces.length == 0 {
		b.timed = time.Now()
	}
	b.requested = true
	o := newOp(nil)
	if b.direction == Get {
		o.buf = buf
	}
	o.piece = piece{batch: b, first: r.first, end: r.end, cost: len(buf) + messageCharge}
	s.expect(o)
	s.remotes.inFlight += o.piece.cost
	b.pieces.push(&o.piece.place, o)
	return o.id, nil
}

// await sends the requests that are queued, and waits for answers. It needs the inbound lock.
func (b *batch) await(lim limit) error {
	s := b.session
	s.in.flushDue, b.done = true, false
	s.flushIfDue()
	b.endGathering()
	return s.in.wait(lim, &b.waiter)
}

func (b *batch) endGathering() {
	if s := b.session; b.gathering {
		b.gathering = false
		s.out.Lock()
		defer s.out.Unlock()
		s.endGathering()
	}
}

// drain waits for the pieces in flight, unless the batch has been stopped.
func (b *batch) drain(stop error) {
	if !b.requested {
		return
	}
	s := b.session
	s.in.Lock()
	defer s.unlockIn()
	b.draining, s.in.flushDue = true, true
	b.endGathering()
	for b.pieces.length > 0 && stop == nil && s.err == nil {
		stop = b.await(b.lim)
	}
	if b.pieces.length > 0 && b.direction == Put && b.patience > 0 {
		// A put that has left cannot be called back, and must not land after the end.
		ctx, cancel := context.WithTimeout(context.Background(), b.patience)
		defer cancel()
		for b.pieces.length > 0 && s.err == nil && b.await(ctx) == nil {
		}
		stop = errUnanswered(stop, b.patience)
	}
	if s.err != nil {
		stop = s.sendError()
	}
	for o := b.pieces.front(); o != nil; o = b.pieces.front() {
		b.endPiece(o, stop)
	}
}

func errUnanswered(stop error, patience time.Duration) error {
	return fmt.Errorf("%w, but the peer has not answered for %v, and may still write this span", stop, patience)
}

// pieceEnded follows the answer to a piece. It needs the inbound lock.
func (s *session) pieceEnded(o *op) {
	b, err := o.piece.batch, accessError(o.status)
	if err == nil && o.n != len(o.buf) {
		err = wire.Violation("%d bytes for a get of %d", o.n, len(o.buf))
	}
	if !b.timed.IsZero() {
		s.noteRoundTrip(time.Since(b.timed))
		b.timed = time.Time{}
	}
	b.endPiece(o, err)
	if b.pieces.length == 0 || !b.draining && s.remotes.inFlight <= s.flightLimit()/2 {
		s.finish(&b.waiter)
	}
}

func (b *batch) endPiece(o *op, err error) {
	if err != nil {
		b.fail(o.piece.first, o.piece.end, err)
	}
	b.session.forget(o)
	b.session.remotes.inFlight -= o.piece.cost
	b.pieces.remove(&o.piece.place)
	o.free()
}

// fail records the error of the spans that have none yet. It needs the inbound lock.
func (b *batch) fail(first, end int, err error) {
	if b.err == nil || first < b.errorSpan {
		b.err, b.errorSpan = err, first
	}
	for i := first; i < end && b.results != nil; i++ {
		if b.results[i] == nil {
			b.results[i] = err
		}
	}
}

func (b *batch) failLocked(first, end int, err error) {
	b.session.in.Lock()
	defer b.session.in.Unlock()
	b.fail(first, end, err)
}

// flightLimit is how much bulk may be under way. More would only sit in the link, in front
// of everything else. It needs the inbound lock, as does noteRoundTrip.
func (s *session) flightLimit() int {
	if s.traits.SameHost {
		return defaultWindow
	}
	return keepsBusy(time.Duration(s.remotes.roundTrip))
}

// flightIsFull also counts the requests, since the peer keeps only so many.
func (s *session) flightIsFull() bool {
	return s.remotes.inFlight >= s.flightLimit() || len(s.in.ops) >= maxGets/4
}

func (s *session) noteRoundTrip(d time.Duration) {
	if r := &s.remotes; r.roundTrip == 0 || int64(d) < r.roundTrip {
		r.roundTrip = int64(d)
	}
}
