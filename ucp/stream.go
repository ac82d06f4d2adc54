package ucp

import (
	"errors"
	"io"
	"sync"
	"syscall"

	"github.com/gouct/gouct/internal/buffers"
	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/ucp/internal/wire"
)

// streamState is a session's byte stream.
type streamState struct {
	// The inbound lock guards these.
	unread     buffers.Queue
	reads      list[op] // which wait only while nothing is unread
	offer      offer
	pulled     buffers.Queue // for a Read that gave up; it comes before unread
	shortReads bool          // the last offer met one, and no long Read has come since
	ended      bool          // by the peer's CloseWrite
	writer     waiter        // of the Write that waits for credit

	writing sync.Mutex // held for all of a Write, so that Writes do not interleave
	// The outbound lock guards these.
	shut        bool // by CloseWrite
	copying     bool // a Write is under way on the general path
	wroteInVain bool
}

func (s *session) readStream(lim limit, buf []byte) (n int, err error) {
	st := &s.stream
	s.in.Lock()
	defer s.unlockIn()
	n = s.readStreamDirect(lim, buf)
	if n > 0 {
		return n, nil
	}
	defer pin(buf).unpin()
	st.shortReads = st.shortReads && len(buf) < minPull
	for n == 0 && err == nil {
		err = lim.Err()
		switch {
		case s.closed:
			return 0, ErrClosed
		case len(buf) == 0:
			return 0, nil
		case err != nil:
		case st.pulled.Len() > 0:
			err = mem.Guard(func() { n = st.pulled.Read(buf) })
		case st.unread.Len() > 0:
			held := st.unread.Len()
			err = mem.Guard(func() { st.unread.Read(buf) })
			n = held - st.unread.Len()
			s.recallKeeper()
			s.refund(wire.StreamChannel, n)
		case st.ended || s.err == ErrPeerClosed || s.err == errPeerExited: //nolint:errorlint // these are never wrapped
			return 0, io.EOF
		case s.err != nil:
			return 0, s.err
		case st.offer.id != 0 && !st.offer.taken:
			n = s.takeOffer(lim, buf)
		default:
			o := newOp(buf)
			st.reads.push(&o.read, o)
			err = s.in.wait(lim, &o.waiter)
			st.reads.remove(&o.read)
			n = o.n
			o.free()
		}
	}
	s.counters.locked.read.add(n)
	if n > 0 {
		return n, nil
	}
	return 0, err
}

func (s *session) onStream(f *wire.Frame) error {
	if s.stream.ended {
		return wire.Violation("bytes after the end of its stream")
	}
	if f.Flags&wire.Padded != 0 && f.Key != 0 {
		s.raiseCredit(wire.StreamChannel, f.Key)
	}
	s.in.sink = &s.stream
	return s.in.windows[wire.StreamChannel].charge(f.Length)
}

func (st *streamState) land(s *session, n int) int {
	o := st.reads.front()
	if o == nil {
		n = s.read(st.unread.Space(n))
		st.unread.Grow(n)
		if s.leavesStreamInLink() && s.in.leader == &s.keeper.waiter && s.in.followers.length == 0 {
			s.in.finish(&s.keeper.waiter)
		}
		return n
	}
	n = s.read(o.buf[o.n:][:min(n, len(o.buf)-o.n)])
	st.deliver(s, n)
	return n
}

// deliver follows the landing of n more bytes in the oldest Read's buffer.
func (st *streamState) deliver(s *session, n int) {
	o := st.reads.front()
	o.n += n
	s.refund(wire.StreamChannel, n)
	if o.n == len(o.buf) {
		s.finishPartialRead()
	}
}

func (*streamState) landed(*session) {}

// finishPartialRead ends the oldest Read if it has any bytes.
func (s *session) finishPartialRead() {
	if o := s.stream.reads.front(); o != nil && o.n > 0 {
		s.stream.reads.pop()
		s.finish(&o.waiter)
	}
}

func (s *session) onStreamEnd() {
	s.stream.ended = true
	for o := s.stream.reads.pop(); o != nil; o = s.stream.reads.pop() {
		s.finish(&o.waiter)
	}
}

func (s *session) writeStream(lim limit, buf []byte) (n int, err error) {
	if s.writeStreamDirect(lim, buf) {
		return len(buf), nil
	}
	defer pin(buf).unpin()
	s.stream.writing.Lock()
	defer s.stream.writing.Unlock()
	if s.lends(len(buf)) {
		return s.lendStream(lim, buf)
	}
	return s.copyStream(lim, buf)
}

// copyStream sends bytes of the stream through the link.
func (s *session) copyStream(lim limit, buf []byte) (n int, err error) {
	st, o := &s.stream, &s.out
	o.Lock()
	defer o.Unlock()
	if s.closed {
		return 0, ErrClosed
	}
	st.copying = true
	defer func() { st.copying = false }()
	credit := &o.credits[wire.StreamChannel]
	lastSize, lastEnd := 0, uint64(0) // of this call's last frame
	for err = s.mayWrite(lim); err == nil && n < len(buf); err = s.mayWrite(lim) {
		if credit.left() == 0 {
			o.Unlock()
			err = s.awaitStreamCredit(lim)
			o.Lock()
		}
		var room int
		if err == nil {
			room, err = s.reserve(lim, min(len(buf)-n, credit.left()))
		}
		if err != nil || st.shut {
			break
		}
		credit.charged += uint64(room)
		s.writeData(&wire.Frame{Type: wire.Stream, Flags: moreIf(n+room < len(buf))}, buf[n:][:room])
		n, lastSize, lastEnd = n+room, room, o.sent
		if n == len(buf) {
			err = s.settle(lim)
			if err != nil && (o.broken || s.err != nil && !errors.Is(s.err, ErrClosed)) {
				n, lastSize = n-room, 0 // the link has ended without taking this frame
			}
			break
		}
		o.Yield()
	}
	if (err != nil || n < len(buf)) && lastSize > 0 && s.retract(lastEnd) {
		n -= lastSize
		credit.charged -= uint64(lastSize)
	}
	s.counters.locked.written.add(n)
	if err == nil && n < len(buf) {
		err = errStreamEnded
	}
	if err != nil && s.forgivesWrite(err) {
		n += forgivenWrite
		if n >= len(buf) {
			return len(buf), nil
		}
	}
	return n, err
}

func (s *session) mayWrite(lim limit) error {
	if err := lim.Err(); err != nil || !s.stream.shut {
		return err
	}
	return errStreamEnded
}

// forgivenWrite is how much more the first Write to a peer that has gone seems to send.
const forgivenWrite = 64 << 10

// forgivesWrite reports whether a Write that has found the peer gone takes its bytes anyway.
// The first one does, as on TCP, and programs rely on that: crypto/tls writes a last
// alert in Close, and a client may read a server's refusal only after it has written.
// Shutdown reports the loss.
func (s *session) forgivesWrite(err error) bool {
	if err != errSendToClosed && err != errPeerExited { //nolint:errorlint // these are never wrapped
		return false
	}
	first := !s.stream.wroteInVain
	s.stream.wroteInVain, s.out.lastData = true, s.out.sent+1
	return first
}

// awaitStreamCredit takes the locks itself.
func (s *session) awaitStreamCredit(lim limit) error {
	s.in.Lock()
	defer s.in.Unlock()
	s.counters.creditWaits.Add(1)
	for s.poll(); ; {
		s.out.Lock()
		credit := &s.out.credits[wire.StreamChannel]
		left, err := credit.left(), s.sendError()
		if err == nil && s.stream.shut {
			err = errStreamEnded
		}
		if left == 0 && err == nil && !credit.asked {
			credit.asked = true
			s.enqueue(wire.Frame{Type: wire.AskCredit}, nil)
			s.flush()
		}
		s.out.Unlock()
		if left > 0 || err != nil {
			return err
		}
		s.stream.writer.done = false
		if err := s.in.wait(lim, &s.stream.writer); err != nil {
			return err
		}
	}
}

func (s *session) closeStream() error {
	s.in.Lock()
	defer s.in.Unlock()
	s.out.Lock()
	defer s.out.Unlock()
	switch {
	case errors.Is(s.err, ErrPeerClosed) || errors.Is(s.err, errPeerExited) || errors.Is(s.err, syscall.ECONNRESET):
		// The peer has gone, which a socket does not mind either.
	case s.err != nil:
		return s.err
	case !s.stream.shut:
		s.enqueue(wire.Frame{Type: wire.StreamEnd}, nil)
		s.flush()
	}
	s.stream.shut = true
	if s.stream.writer.limit != nil {
		s.finish(&s.stream.writer)
	}
	return nil
}
