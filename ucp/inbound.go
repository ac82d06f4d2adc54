package ucp

import (
	"sync"

	"github.com/gouct/gouct/internal/buffers"
	"github.com/gouct/gouct/internal/cpu/clock"
	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/internal/netio/raceorder"
	"github.com/gouct/gouct/tagmatch"
	"github.com/gouct/gouct/ucp/internal/wire"
)

// inbound is the receiving half of a session.
//
// It reads a frame's header first, and then lets the payload land where it is wanted: in
// the buffer of a waiting call if there is one. The functions in this file need the
// inbound lock.
type inbound struct {
	pump
	header     [wire.MaxHeader]byte
	headerSize int // so far
	frame      wire.Frame
	left       int     // of its payload
	sink       sink    // where that goes, or nil between frames
	received   uint64  // bytes read from the link
	failure    error   // of the link, or of the peer to follow the protocol
	writeError error   // which becomes the failure once there is nothing left to read
	flushDue   bool    // frames have been queued for the peer
	unanswered int     // frames that the direct path has taken since this side last spoke
	ops        opTable // that wait for an Answer

	windows   [wire.NumChannels]window
	ringWatch ringWatch
}

type inSide struct{ *session }

func (s inSide) step() bool   { return s.receive() }
func (s inSide) likely() bool { return s.readable() }
func (inSide) beforeSleep()   {}
func (s inSide) vacated()     { s.inVacated() }

// A sink is where the payload of one frame goes.
type sink interface {
	// land reads at most n bytes with session.read or session.skip, and returns how many.
	land(s *session, n int) int
	// landed is called after the last.
	landed(s *session)
}

// nowhere is the sink of a payload that nobody wants.
type nowhere struct{}

func (nowhere) land(s *session, n int) int { return s.skip(n) }
func (nowhere) landed(*session)            {}

// stopLanding drops the rest of the current frame.
func (in *inbound) stopLanding() {
	if in.sink != nil {
		in.sink = nowhere{}
	}
}

// stopLandingIn is stopLanding if the frame is for a given sink.
func (in *inbound) stopLandingIn(gone sink) {
	if in.sink == gone {
		in.sink = nowhere{}
	}
}

const (
	// A step ends after stepBytes, with frameCost for each frame, so that the lock is
	// never held for long.
	stepBytes = 256 << 10
	frameCost = 2 << 10
)

// poll takes one step for a caller that will not wait, unless a leader is doing that.
func (s *session) poll() {
	if s.in.leader == nil && !s.released {
		s.receive()
	}
}

// readable reports whether receive is likely to find work.
func (s *session) readable() bool { return s.in.writeError != nil || s.link.Readable() }

// receive is the inbound pump's step. It stops once its leader is served, so that what
// follows can land in that caller's next buffer.
func (s *session) receive() (moved bool) {
	in := &s.in
	before := in.received
	for spent := 0; spent < stepBytes && in.failure == nil && !s.released; {
		n := s.advance()
		if n == 0 || in.leader != nil && in.leader.done || s.released || !s.link.Readable() {
			break
		}
		spent += n
	}
	in.betweenFrames, in.guessing = in.sink == nil, s.expectsLongStream()
	s.finishPartialRead()
	s.flushIfDue()
	if in.failure == nil && in.received == before {
		in.failure = in.writeError
	}
	if in.failure != nil {
		s.linkFailed(in.failure)
	}
	return in.received != before || s.released
}

// advance reads a header, some payload or both, and returns what that cost.
func (s *session) advance() (cost int) {
	in := &s.in
	n := 0 // of the payload
	if in.sink == nil {
		var ok bool
		n, ok = s.guessStream()
		if !ok || !s.readHeader() {
			return 0
		}
		in.left, in.sink, cost = in.frame.Length, nowhere{}, frameCost
		if err := s.dispatch(&in.frame); err != nil {
			in.failure = err
			return 0
		}
	}
	if n > 0 {
		s.stream.deliver(s, n)
	} else if in.left > 0 && !s.released {
		n = in.sink.land(s, in.left)
	}
	in.left -= n
	if in.left == 0 {
		last := in.sink
		in.sink = nil
		last.landed(s)
	}
	return cost + n
}

func (s *session) readHeader() bool {
	in := &s.in
	for size := wire.MinHeader; ; {
		if in.headerSize >= wire.MinHeader {
			size = wire.Type(in.header[0]).HeaderSize(wire.Flags(in.header[1]))
		}
		if in.headerSize == size {
			in.headerSize, in.failure = 0, in.frame.Decode(&in.header)
			return in.failure == nil
		}
		n, err := s.link.Read(in.header[in.headerSize:size])
		if n == 0 {
			in.failure = err
			return false
		}
		in.headerSize += n
		s.noteRead(n)
	}
}

// noteRead follows the reading of a header from the link.
func (s *session) noteRead(n int) {
	raceorder.Acquire()
	s.in.received += uint64(n)
}

// read reads payload into p.
func (s *session) read(p []byte) (n int) {
	in := &s.in
	if fault := mem.Guard(func() { n, in.failure = s.link.Read(p) }); fault != nil {
		in.failure = fault
	}
	in.received += uint64(n)
	return n
}

// skip reads and drops at most n bytes of payload.
func (s *session) skip(n int) int {
	scrap := buffers.Get(min(n, maxBatch))
	defer scrap.Release()
	return s.read(scrap.Bytes)
}

// readAt reads at most n bytes for offset at of buf, and drops those beyond its end.
func (s *session) readAt(buf []byte, at, n int) int {
	if at >= len(buf) {
		return s.skip(n)
	}
	return s.read(buf[at:min(len(buf), at+n)])
}

// dispatch acts on a header, and sets the sink if it wants the payload.
func (s *session) dispatch(f *wire.Frame) error {
	if f.Type == wire.Goodbye {
		s.onGoodbye(f)
	}
	if s.err != nil {
		return nil
	}
	switch f.Type {
	case wire.Stream:
		return s.onStream(f)
	case wire.StreamEnd:
		s.onStreamEnd()
	case wire.Message:
		return s.onMessage(f)
	case wire.Fragment:
		return s.onFragment(f)
	case wire.Commit:
		return s.onCommit(f)
	case wire.Withdraw:
		s.onWithdraw(f)
	case wire.Answer:
		return s.onAnswer(f)
	case wire.Credit:
		return s.onCredit(f)
	case wire.AskCredit:
		s.onAsk(wire.StreamChannel)
	case wire.Signal:
		return s.onSignal(f)
	case wire.Offer:
		return s.onOffer(f)
	case wire.Revoke:
		s.onRevoke(f.Key)
	default:
		return s.onRequest(f)
	}
	return nil
}

// answer queues an Answer to the peer's operation.
func (s *session) answer(id uint64, status wire.Status, value uint64, payload []byte) {
	s.out.Lock()
	defer s.out.Unlock()
	if len(s.out.queue) > maxQueue {
		s.in.failure = wire.Violation("requests without reading their answers")
	}
	s.enqueue(wire.Frame{Type: wire.Answer, Code: uint16(status), ID: id, Key: value}, payload)
	s.in.flushDue = true
}

// flushIfDue sends what has been queued under the inbound lock.
func (s *session) flushIfDue() {
	if s.in.flushDue {
		s.in.flushDue = false
		s.out.Lock()
		defer s.out.Unlock()
		s.flush()
	}
}

// unlockIn releases the inbound lock after a call that may have queued something.
func (s *session) unlockIn() {
	s.flushIfDue()
	s.in.Unlock()
}

// An op is an operation of this side's that waits for something from the peer.
type op struct {
	waiter
	opState
}

type opState struct {
	id    uint64
	buf   []byte // where its payload lands
	n     int    // how much has, or would have in a longer buffer
	ended bool   // it has its result, rather than having been woken by the session's end

	status wire.Status
	value  uint64
	text   []byte // of a handler's error
	paced  uint64 // how much of a borrowed message has landed

	read  place[op] // of a Read
	piece piece     // of a transfer
	receiveState
}

// receiveState is the part of an op that a Recv uses.
type receiveState struct {
	entry     tagmatch.Entry[*op]
	tag, mask uint64 // and at the end, the message's tag
	sizeLimit int    // on a buffer that is yet to be made, or -1
	message   *message
	size      int   // of the message
	fault     error // of the buffer
}

type opTable map[uint64]*op

var ops = sync.Pool{New: func() any { return new(op) }}

func newOp(buf []byte) *op {
	o := ops.Get().(*op)
	o.buf = buf
	return o
}

func (o *op) free() {
	o.done, o.opState = false, opState{}
	ops.Put(o)
}

// expect gives o an ID, under which the peer may answer it.
func (s *session) expect(o *op) {
	if s.in.ops == nil {
		s.in.ops = opTable{}
	}
	o.id = s.lastID.Add(1)
	s.in.ops[o.id] = o
}

// forget drops whatever else comes for o.
func (s *session) forget(o *op) {
	delete(s.in.ops, o.id)
	s.in.stopLandingIn(o)
}

// awaitAnswer waits until o is woken, by an answer or otherwise.
func (s *session) awaitAnswer(lim limit, o *op) error {
	if !o.done && s.err == nil {
		s.flushIfDue()
		if err := s.in.wait(lim, &o.waiter); err != nil {
			return err
		}
	}
	o.done = false
	if o.ended {
		return nil
	}
	return s.sendError()
}

func (s *session) onAnswer(f *wire.Frame) error {
	o := s.in.ops[f.ID]
	if o == nil {
		if wire.Status(f.Code) == wire.Mapped {
			s.dropFiles(f.ID)
		}
		return nil // it has given up
	}
	switch status := wire.Status(f.Code); {
	case status == wire.Landed:
		o.paced = f.Key
		s.finish(&o.waiter)
	case status == wire.Failed && o.n+f.Length > wire.MaxErrorText:
		return wire.Violation("too long an error")
	default:
		o.status, o.value, s.in.sink = status, f.Key, o
		if status == wire.Failed {
			o.text = append(o.text, make([]byte, f.Length)...)
			o.buf = o.text
		}
	}
	return nil
}

func (o *op) land(s *session, n int) int {
	n = s.readAt(o.buf, o.n, n)
	o.n += n
	return n
}

func (o *op) landed(s *session) {
	switch {
	case s.in.frame.Flags&wire.More != 0:
	case o.piece.batch != nil:
		s.pieceEnded(o)
	case o.status == wire.Proceed || o.status == wire.Borrow || o.status == wire.Pause || o.status == wire.Filled:
		o.paced = 0
		s.finish(&o.waiter)
	default:
		o.ended = true
		delete(s.in.ops, o.id)
		s.finish(&o.waiter)
	}
}

// ask sends a request and waits for its answer. It takes the locks itself.
func (s *session) ask(lim limit, f wire.Frame, o *op) error {
	if err := lim.Err(); err != nil {
		return err
	}
	s.in.Lock()
	s.expect(o)
	s.in.Unlock()
	f.ID = o.id
	asked := clock.Now()
	s.out.Lock()
	err := s.sendHeader(lim, f)
	s.out.Unlock()
	s.in.Lock()
	defer s.in.Unlock()
	for err == nil && !o.ended {
		err = s.awaitAnswer(lim, o)
	}
	if err == nil {
		s.noteRoundTrip(clock.Now() - asked)
	}
	s.forget(o)
	return err
}
