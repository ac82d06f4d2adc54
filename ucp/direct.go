package ucp

import (
	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/ucp/internal/wire"
	"github.com/gouct/gouct/uct"
)

// On shared memory, the records that let a call wait, be cut into frames and give up cost
// several times as much as a short copy. The direct path serves a call that needs none of
// them, in one hold of a lock. When it cannot, it changes nothing and reports false, and
// the general path takes the call or says what is wrong with it.
//
// It does not pin the caller's buffer. Since the call never sleeps, a Memory.Close that meets
// it cannot be told from one that came just before it.

// maxDirect is the most that the direct path copies while it holds a lock.
const maxDirect = 31 << 10

// sendDirect takes the lock itself.
func (s *session) sendDirect(lim limit, channel wire.Channel, key uint64, data []byte) bool {
	if s.shared == nil || len(data) > maxDirect || lim.Err() != nil || !s.peerTakes(channel, len(data)) {
		return false
	}
	f := wire.Frame{Type: wire.Message, Code: uint16(channel), Key: key, Size: uint64(len(data))}
	s.out.Lock()
	sent := s.writeDirect(&f, data, channel, len(data)+messageCharge)
	if sent {
		s.counters.locked.sent.add(len(data))
	}
	s.out.Unlock()
	return sent
}

// writeStreamDirect takes the lock itself.
func (s *session) writeStreamDirect(lim limit, buf []byte) bool {
	if s.shared == nil || len(buf) == 0 || len(buf) > maxDirect || lim.Err() != nil {
		return false
	}
	s.out.Lock()
	sent := !s.stream.shut && !s.stream.copying && s.writeDirect(&wire.Frame{Type: wire.Stream}, buf, wire.StreamChannel, len(buf))
	if sent {
		s.counters.locked.written.add(len(buf))
	}
	s.out.Unlock()
	return sent
}

// writeDirect sends a frame if nothing is ahead of it, and it has credit and room. It needs
// the outbound lock.
func (s *session) writeDirect(f *wire.Frame, payload []byte, channel wire.Channel, charge int) bool {
	o := &s.out
	credit := &o.credits[channel]
	if s.err != nil || o.broken || o.crowd > 0 || len(o.queue) > 0 || credit.left() < charge {
		return false
	}
	room, err := s.link.Room(len(payload) + spareRoom)
	if err != nil || room < len(payload)+spareRoom {
		return false
	}
	credit.charged += uint64(charge)
	s.writeData(f, payload)
	return !o.broken // by a payload that has faulted
}

// recvDirect needs the inbound lock.
func (s *session) recvDirect(tag, mask uint64, buf []byte) (Received, bool) {
	m, f := &s.messages, &s.in.frame
	if !s.mayReadDirect() || m.tags.Keeping() || m.tags.Waiting() || len(m.abandoned) > 0 {
		return Received{}, false
	}
	if !s.shared.Readable() {
		s.glance()
	}
	payload, ok := s.peekFrame()
	wholeAndTagged := ok && f.Type == wire.Message && f.Flags == 0 && f.Size == uint64(f.Length) && wire.Channel(f.Code) == wire.TagChannel
	if !wholeAndTagged || (f.Key^tag)&mask != 0 {
		return Received{}, false
	}
	if !s.takeFrame(buf, payload, wire.TagChannel, f.Length+messageCharge) {
		return Received{}, false
	}
	s.releaseCharge(wire.TagChannel, f.Length+messageCharge)
	s.counters.locked.received.add(f.Length)
	return Received{f.Key, f.Length}, true
}

// readStreamDirect returns how many bytes it has read. It needs the inbound lock.
func (s *session) readStreamDirect(lim limit, buf []byte) (n int) {
	if !s.mayReadDirect() || len(buf) == 0 || s.stream.unread.Len() > 0 || s.stream.ended || lim.Err() != nil {
		return 0
	}
	// A frame that had to be waited for has none behind it, and looking would cost a cache miss.
	enough := min(len(buf), maxDirect)
	if !s.shared.Readable() {
		s.glance()
		enough = 1
	}
	for f := &s.in.frame; n < enough; n += f.Length {
		payload, ok := s.peekFrame()
		if !ok || f.Type != wire.Stream || !s.takeFrame(buf[n:], payload, wire.StreamChannel, f.Length) {
			break
		}
		s.refund(wire.StreamChannel, f.Length)
	}
	s.counters.locked.read.add(n)
	return n
}

// mayReadDirect reports whether the link is between frames, and nobody else is reading it.
func (s *session) mayReadDirect() bool {
	in := &s.in
	return s.shared != nil && in.leader == nil && in.sink == nil && in.headerSize == 0 && in.failure == nil && s.err == nil
}

// longestAnswer is how many frames in a row are not yet taken for a stream.
const longestAnswer = 16

// glance may poll for a moment, until the link is readable.
func (s *session) glance() {
	if s.hasSpoken() {
		s.in.unanswered = 0
	}
	s.in.spinner.Glance(s.shared.Next(), s.in.unanswered > longestAnswer)
}

// peekFrame decodes the next frame into s.in.frame and returns its payload, if it is all of the
// link's next record.
func (s *session) peekFrame() (payload []byte, ok bool) {
	in := &s.in
	head, body := s.shared.Peek()
	if len(head) < wire.MinHeader || cap(head) < wire.MaxHeader || in.frame.Decode((*[wire.MaxHeader]byte)(head[:wire.MaxHeader])) != nil {
		return nil, false
	}
	switch size := in.frame.Type.HeaderSize(in.frame.Flags); {
	case body != nil:
		return body, len(head) == size && len(body) == in.frame.Length
	case len(head) == size+in.frame.Length:
		return head[size:], true
	}
	return nil, false
}

// takeFrame copies the payload that peekFrame has returned, if it fits buf, and charges for it.
func (s *session) takeFrame(buf, payload []byte, channel wire.Channel, charge int) bool {
	if len(payload) > len(buf) || mem.Guard(func() { mem.Copy(buf, payload) }) != nil || s.in.windows[channel].charge(charge) != nil {
		return false
	}
	s.noteRead(s.shared.Skip())
	s.inVacated()
	s.in.unanswered++
	return true
}

// moveDirect is a put or get of mapped memory. It takes the lock itself.
func (m *Remote) moveDirect(lim limit, direction Direction, buf []byte, offset int64) bool {
	if m.mapping == nil || len(buf) > maxDirect || m.check(direction.access(), offset, len(buf)) != nil || lim.Err() != nil {
		return false
	}
	s := m.session
	s.out.Lock()
	moved := s.barred() == nil && m.mapping.visit(func(mapped []byte) { copyMapped(direction, buf, mapped[offset:]) }) == nil
	if moved {
		s.counters.locked.moved(direction).add(len(buf))
	}
	s.out.Unlock()
	return moved
}

// atomicDirect serves every atomic on mapped memory, and so returns errors itself. It takes
// the lock too.
func (m *Remote) atomicDirect(lim limit, a uct.Atomic, offset int64) (old uint64, err error) {
	if offset&int64(a.Size-1) != 0 {
		return 0, errMisaligned
	}
	if err := lim.Err(); err != nil {
		return 0, err
	}
	s := m.session
	s.out.Lock()
	defer s.out.Unlock()
	if err := s.barred(); err != nil {
		return 0, err
	}
	if err := m.mapping.visit(func(mapped []byte) { old = applyAtomic(a, mapped[offset:]) }); err != nil {
		return 0, err
	}
	s.counters.locked.atomics.add(1)
	return old, nil
}
