package core

import (
	"fmt"
	"io"

	"github.com/gouct/gouct/internal/fifo"
	"github.com/gouct/gouct/ucs"
)

// A streamChannel is a byte stream. Bytes go straight to a waiting Read, and
// otherwise to the backlog, whose size the credit bounds.
type streamChannel struct {
	channel
	writeClosed bool
	packets     uint64 // that have arrived

	reads   requestList
	backlog fifo.Queue[*message]
	taken   int   // of the backlog's first buffer
	lastLen int   // of the last packet, whose tail the next may be
	end     error // what Read returns after the backlog
}

const (
	// minChunk is the smallest buffer of the backlog.
	minChunk = 4 << 10
	// minDirect is the shortest Read whose second copy costs more than a poll.
	minDirect = 512
)

var errWriteClosed = fmt.Errorf("the stream was closed for writing: %w", ucs.ErrClosed)

// Write adds buf to the endpoint's byte stream. Writes do not interleave.
func (ep *Endpoint) Write(buf []byte, r *Request) error {
	s := &ep.stream
	if r.unusable() || len(buf) == 0 || len(buf) >= s.quick || len(buf) > s.credit || s.sends.head != nil || s.writeClosed {
		return s.writeAny(buf, r)
	}
	r.buf, r.length, r.err = buf, len(buf), nil
	if ep.main.link.AmShort(idStream, ep.peerToken, buf) != nil {
		return s.enqueue(kindWrite, 0, r.buf, r)
	}
	s.wrote(r.length)
	ep.w.complete(r)
	return nil
}

// writeAny is Write in full.
func (s *streamChannel) writeAny(buf []byte, r *Request) error {
	if s.writeClosed && s.ep.fate.err == nil {
		return errWriteClosed
	}
	if r.unusable() || len(buf) == 0 || !s.canSendNow(len(buf)) || s.sendBytes(buf) != nil {
		return s.enqueue(kindWrite, 0, buf, r)
	}
	s.ep.w.completeWhole(r, buf)
	return nil
}

func (s *streamChannel) wrote(n int) {
	s.credit -= n
	s.ep.counters.Written += uint64(n)
}

// CloseWrite ends the stream after the Writes before it. The peer's Read then
// gives io.EOF.
func (ep *Endpoint) CloseWrite(r *Request) error {
	err := ep.stream.enqueue(kindCloseWrite, 0, nil, r)
	ep.stream.writeClosed = ep.stream.writeClosed || err == nil
	return err
}

func (s *streamChannel) sendBytes(data []byte) error {
	err := s.ep.main.send(idStream, data)
	if err == nil {
		s.wrote(len(data))
	}
	return err
}

// nextPacket returns how many of the bytes that are left to send may go in the next packet.
func (s *streamChannel) nextPacket(left int) int {
	n := min(left, s.ep.room(idStream))
	// A receiver that has read everything has given back more than half of its window.
	if n > s.credit && s.ep.config.WholePackets && n <= int(s.ep.peer.Window)/2 {
		return 0
	}
	return min(n, s.credit)
}

func (s *streamChannel) post(r *Request) (err error) {
	data := r.nextPiece(s.nextPacket(len(r.buf) - r.moved))
	switch {
	case r.kind == kindCloseWrite:
		err = s.ep.sendControl(&control{kind: ctlCloseWrite})
	case len(data) > 0:
		err = s.sendBytes(data)
	case len(r.buf) > 0:
		err = s.starve()
	}
	if err != nil {
		return err
	}
	r.state = begun
	r.moved += len(data)
	if r.moved == len(r.buf) {
		r.succeed()
	}
	return nil
}

// Read reads from the endpoint's byte stream. r ends once there is at least one
// byte, or with io.EOF if the peer has ended the stream or shut down.
func (ep *Endpoint) Read(buf []byte, r *Request) error {
	s := &ep.stream
	switch {
	case r.unusable():
		return errRequestBusy
	case s.backlog.Len() == 0 && s.end != nil:
		return s.end
	}
	r.start(ep, kindRead, buf)
	if s.backlog.Len() == 0 && len(buf) > 0 {
		s.reads.push(r)
		return nil
	}
	r.length = s.take(r, buf)
	ep.w.complete(r)
	return nil
}

func (s *streamChannel) take(r *Request, buf []byte) (n int) {
	for n < len(buf) && s.backlog.Len() > 0 {
		chunk := *s.backlog.At(0)
		copied := s.ep.w.land(r, buf[n:], chunk.data[s.taken:])
		n, s.taken = n+copied, s.taken+copied
		if s.taken == len(chunk.data) {
			s.ep.w.messages.put(s.backlog.Pop())
			s.taken = 0
		}
	}
	s.held -= n
	s.consume(n)
	return n
}

// arrive takes bytes from the peer. It returns true if what follows them is better
// left in the transport until the next Read, than copied twice.
func (s *streamChannel) arrive(data []byte) (enough bool) {
	ep := s.ep
	if s.end != nil {
		ep.violate("bytes after the end of its stream")
		return false
	}
	lastLen := s.lastLen
	s.packets, s.lastLen = s.packets+1, len(data)
	ep.counters.Read += uint64(len(data))
	for r := s.reads.head; r != nil && len(data) > 0; r = s.reads.head {
		n := ep.w.land(r, r.buf[r.length:], data)
		r.length, data = r.length+n, data[n:]
		if r.length == len(r.buf) {
			s.endRead()
			enough = s.reads.head == nil && max(r.length, lastLen) >= minDirect
		} else if r.state == queued {
			// More may come in this same poll.
			r.state, ep.w.chores = begun, true
			ep.w.filling.Push(ep)
		}
		s.consume(n)
	}
	if len(data) > 0 && s.hold(len(data)) {
		s.buffer(data)
		if notify := ep.config.OnStream; notify != nil {
			notify()
		}
	}
	return enough
}

func (s *streamChannel) buffer(data []byte) {
	if n := s.backlog.Len(); n > 0 {
		last := *s.backlog.At(n - 1)
		used := len(last.data)
		last.data = last.data[:min(used+len(data), cap(last.data))]
		data = data[copy(last.data[used:], data):]
		if len(data) == 0 {
			return
		}
	}
	chunk := s.ep.w.messages.get(max(len(data), minChunk))
	chunk.data = append(chunk.data, data...)
	s.backlog.Push(chunk)
}

// endRead ends the oldest Read, if it has some bytes.
func (s *streamChannel) endRead() {
	if r := s.reads.head; r != nil && r.length > 0 {
		r.unlist()
		s.ep.w.complete(r)
	}
}

func (s *streamChannel) arriveEnd() { s.stop(io.EOF) }

func (s *streamChannel) stop(err error) {
	if err == ErrPeerClosed { //nolint:errorlint // never wrapped here
		err = io.EOF
	}
	if s.end == nil {
		s.end = err
	}
	s.endRead()
	s.reads.abort(err)
}

func (s *streamChannel) discard() {
	s.backlog, s.end = fifo.Queue[*message]{}, errEndpointClosed
}
