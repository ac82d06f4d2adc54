package ucp

import (
	"time"

	"github.com/gouct/gouct/internal/buffers"
	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/ucp/internal/fabric"
	"github.com/gouct/gouct/ucp/internal/wire"
)

// On RDMA, no CPU copies a long Send or Write. The sender lends its buffer, which lets the
// peer read exactly those bytes until the call returns, and the receiver pulls them into
// its own. It then answers Filled, and has them once the sender has answered that with
// Commit. So either side can give up at any time, and the two agree on what was delivered.
//
// The functions in this file need the inbound lock, unless they say otherwise.

const (
	// minLoan is the least for which registering at both ends costs less than copying.
	minLoan = 1 << 20
	// minPull is the shortest Read that pulls part of a loan.
	minPull = 256 << 10
	// offerTime is how long a Write waits for a Read before it copies, as a socket would.
	offerTime = 20 * time.Millisecond
)

// lends reports whether a buffer of this size is to be lent. It needs no lock.
func (s *session) lends(size int) bool { return size >= minLoan && s.oneSided() }

// A loan is a buffer that the peer may read.
type loan struct {
	memory *fabric.Memory
	holder *Memory // that the buffer is in, which is pinned meanwhile, or nil
}

// startLoan lets the peer read data under an ID. Nothing is registered until it asks.
func (s *session) startLoan(id uint64, data []byte) {
	if s.loans == nil {
		s.loans = map[uint64]loan{}
	}
	holder := pinAny(data)
	s.loans[id] = loan{fabric.NewLoan(data, holder.onRails()), holder}
}

// endLoan releases the lock for a while.
func (s *session) endLoan(id uint64) {
	loan := s.loans[id]
	defer loan.holder.unpin()
	delete(s.loans, id)
	s.unlockIn()
	defer s.in.Lock()
	if err := loan.memory.Close(); err != nil {
		s.config.Logger.Error("ucp: a buffer stays readable to the peer", "peer", s.remote, "error", err)
	}
}

// pull fills buf from an offset in one of the peer's loans. It releases the lock meanwhile.
func (s *session) pull(lim limit, loan, offset uint64, buf []byte) error {
	s.unlockIn()
	defer s.in.Lock()
	remote := s.rails.Remote(loan)
	defer s.rails.Release(remote)
	holder := pinAny(buf)
	defer holder.unpin()
	job := fabric.Job{RegisterFrom: minPull}
	job.Add(buf, holder.onRails(), remote, offset)
	s.rails.Run(&job, lim)
	return job.Result(0)
}

func (o *op) mustPull() bool {
	return o.message != nil && (o.message.phase == pulling || o.message.phase == recalled)
}

// pullMessage fetches the lent message that a receive has matched. If that fails, the
// sender is asked for it, as for one that is not lent.
func (s *session) pullMessage(lim limit, o *op) {
	m := o.message
	err := lim.Err()
	if err == nil {
		err = s.pull(lim, m.id, 0, o.buf[:min(len(o.buf), m.size)])
	}
	switch {
	case o.message != m: // the session has ended
	case m.phase == recalled:
		m.phase = borrowing
		s.withdraw(m)
	case err == nil:
		m.phase, m.got, m.pulled = filled, m.size, true
		s.answer(m.id, wire.Filled, 0, nil)
	default:
		m.phase = borrowing
		s.answer(m.id, wire.Borrow, 0, nil)
	}
}

// An offer is the peer's Write, for a Read to pull. It follows all of the stream that has
// arrived.
type offer struct {
	id, loan, offset uint64 // id is zero if there is none
	size             int
	taken            bool
	// Once a Read has pulled some bytes, they are in its buffer or, if it has given up, in kept.
	pulled int
	read   *op
	kept   *buffers.Buffer
}

func (o *offer) is(id uint64) bool { return o.id == id && id != 0 }

func (s *session) onOffer(f *wire.Frame) error {
	st := &s.stream
	if !s.oneSided() || st.ended || st.offer.id != 0 || f.ID == 0 || f.Size == 0 || f.Size > 1<<62 {
		return wire.Violation("an impossible offer of %d bytes", f.Size)
	}
	if st.shortReads {
		s.answer(f.ID, wire.Refused, 0, nil)
		return nil
	}
	st.offer = offer{id: f.ID, loan: f.Key, offset: f.Offset, size: int(f.Size)}
	s.finishPartialRead()
	s.wakeRead()
	return nil
}

func (s *session) wakeRead() {
	if o := s.stream.reads.pop(); o != nil {
		s.finish(&o.waiter)
	}
}

// takeOffer is Read for the peer's offer. It returns 0 if the bytes will come another way.
func (s *session) takeOffer(lim limit, buf []byte) int {
	st := &s.stream
	id, n := st.offer.id, min(len(buf), st.offer.size)
	pulled := false
	if n >= min(minPull, st.offer.size) {
		st.offer.taken = true
		s.answer(id, wire.Proceed, 0, nil)
		pulled = s.pull(lim, st.offer.loan, st.offer.offset, buf[:n]) == nil
	} else {
		st.shortReads = true
	}
	if st.offer.id != id || s.err != nil {
		return 0
	}
	if !pulled {
		st.offer = offer{}
		s.answer(id, wire.Refused, 0, nil)
		return 0
	}
	o := newOp(nil)
	defer o.free()
	st.offer.pulled, st.offer.read = n, o
	s.answer(id, wire.Filled, uint64(n), nil)
	s.flushIfDue()
	_ = s.in.wait(lim, &o.waiter) // the caller looks at the limit
	if st.offer.id == id {        // the writer may yet count these bytes as written
		st.offer.read, st.offer.kept = nil, buffers.Get(n)
		_, _ = mem.GuardedCopy(st.offer.kept.Bytes, buf) // a buffer that has just been pinned is there
	}
	return o.n
}

// endOffer takes the writer's Commit or Withdraw.
func (s *session) endOffer(committed bool) error {
	st := &s.stream
	offer := st.offer
	st.offer.id = 0
	defer offer.kept.Release()
	switch {
	case committed && offer.pulled == 0:
		return wire.Violation("a commit of bytes that have not been pulled")
	case committed && offer.read == nil:
		st.pulled.Append(offer.kept.Bytes)
		s.wakeRead()
	case committed:
		offer.read.n = offer.pulled
	}
	if committed {
		s.counters.pulled.Add(1)
	}
	if offer.read != nil {
		s.finish(&offer.read.waiter)
	}
	return nil
}

// lendStream is Write for a long buffer. It takes the locks itself, but for the one that
// keeps Writes apart.
func (s *session) lendStream(lim limit, buf []byte) (n int, err error) {
	loan := s.lastID.Add(1)
	s.in.Lock()
	defer s.unlockIn()
	s.startLoan(loan, buf)
	defer s.endLoan(loan)
	for n < len(buf) && err == nil {
		var moved, copies int
		moved, copies, err = s.offerStream(lim, wire.Frame{Type: wire.Offer, Key: loan, Offset: uint64(n), Size: uint64(len(buf) - n)})
		if copies > 0 {
			s.unlockIn()
			moved, err = s.copyStream(lim, buf[n:][:copies])
			s.in.Lock()
		}
		n += moved
	}
	return n, err
}

// offerStream returns how much of an offer the peer has pulled, or else how much is to be
// copied before the next.
func (s *session) offerStream(lim limit, f wire.Frame) (pulled, copies int, err error) {
	o, size := newOp(nil), int(f.Size)
	s.expect(o)
	defer o.free()
	defer s.forget(o)
	f.ID = o.id
	err = s.outside(func() error {
		if err := s.mayWrite(lim); err != nil {
			return err
		}
		return s.sendHeader(lim, f)
	})
	if err != nil {
		return 0, size, nil // and copying reports it as it would for any Write
	}
	unanswered := false
	timer := time.AfterFunc(offerTime, func() {
		s.in.Lock()
		defer s.in.Unlock()
		if s.in.ops[f.ID] == o && o.status == wire.OK {
			unanswered = true
			s.finish(&o.waiter)
		}
	})
	defer timer.Stop()
	for err == nil && !o.ended && o.status != wire.Filled && (!unanswered || o.status == wire.Proceed) {
		err = s.awaitAnswer(lim, o)
	}
	switch {
	case o.ended:
		return 0, size, nil
	case err == nil && o.status == wire.Filled && o.value > 0 && o.value <= f.Size:
		pulled = int(o.value)
	}
	committed := false
	err = s.outside(func() error {
		committed = pulled > 0 && s.mayWrite(lim) == nil && s.sendHeader(lim, wire.Frame{Type: wire.Commit, ID: f.ID}) == nil
		if committed {
			s.out.lastData = s.out.sent
			return s.settle(lim)
		}
		if s.err == nil {
			s.enqueue(wire.Frame{Type: wire.Withdraw, ID: f.ID}, nil)
			s.flush()
		}
		return nil
	})
	if !committed {
		return 0, min(size, minLoan), nil
	}
	s.counters.written.Add(uint64(pulled))
	return pulled, 0, err
}
