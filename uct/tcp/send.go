package tcp

import (
	"github.com/gouct/gouct/internal/cpu/clock"
	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/driver"
	"github.com/gouct/gouct/uct/internal/softrma"
)

// A system call costs as much as a hundred small frames, so the frames of a burst share
// one, as package hold describes. Small ones are held in the outbox. Large ones go
// straight to the socket, where what does not fill a segment is held.

const (
	// maxParts is what a write may gather: the outbox, two headers, the buffers.
	maxParts = 3 + softrma.MaxIOV
	pageSize = 4 << 10
)

// send sends a frame of header and payload. It does not survive a fault, which would
// take a deferred call, and so is only for short messages.
func (s *stream) send(t frameType, header, payload []byte) error {
	if len(payload) >= directBytes {
		return s.sendParts(t, header, []uct.IOV{{Buf: payload}})
	}
	o := s.out
	o.Lock()
	if !s.admits(t, len(payload)) {
		o.Unlock()
		return s.refuse()
	}
	n := len(header) + len(payload)
	body := o.reserve(frameHeaderSize + n)[frameHeaderSize:]
	copy(body[copy(body, header):], payload)
	s.commit(t, n)
	o.Unlock()
	return nil
}

// admits reports whether the outbox takes a frame with a payload of n bytes. A large
// one is better left where it is than copied to wait for a full socket.
func (s *stream) admits(t frameType, n int) bool {
	o := s.out
	if o.pending() == 0 && !o.corked {
		s.held = false // the backstop may have written them
	}
	return !o.full && (n < directBytes || !o.blocked || t != frameAccess && o.sock == noSocket)
}

// sendPacked sends a frame of header and what pack writes.
func (s *stream) sendPacked(t frameType, header []byte, size int, pack uct.Packer) (int, error) {
	o := s.out
	o.Lock()
	defer o.Unlock() // the packer may panic
	if !s.admits(t, size) {
		return 0, s.refuse()
	}
	body := o.reserve(frameHeaderSize + len(header) + size)[frameHeaderSize:]
	n, err := driver.Pack(pack, body[copy(body, header):])
	if err == nil {
		s.commit(t, len(header)+n)
	}
	return n, err
}

// sendParts sends a large frame straight from its buffers.
func (s *stream) sendParts(t frameType, header []byte, iov []uct.IOV) error {
	o, n := s.out, len(header)+uct.TotalLen(iov)
	o.Lock()
	defer o.Unlock()
	if !s.admits(t, n) {
		return s.refuse()
	}
	var frame [frameHeaderSize]byte
	putFrameHeader(frame[:], t, n)
	parts := [maxParts][]byte{1: frame[:], 2: header}
	for i := range iov {
		mem.Touch(iov[i].Buf)
		parts[3+i] = iov[i].Buf
	}
	o.writeThrough(mem.Borrow(parts[:3+len(iov)]), !s.isLone())
	s.sent++
	s.wrote()
	return nil
}

func (s *stream) refuse() error {
	s.starved = true
	s.attend()
	return ucs.ErrNoResource
}

// commit adds the frame that was written to the outbox's reservation, and sends
// it or holds it back.
func (s *stream) commit(t frameType, n int) {
	o := s.out
	putFrameHeader(o.buf[len(o.buf):][:frameHeaderSize], t, n)
	o.commit(frameHeaderSize + n)
	s.sent++
	switch {
	case o.blocked:
		s.attend()
	case o.pending() >= inboxSize || s.isLone(): // the peer reads no more at a time
		s.write()
	case o.pending()%pageSize < frameHeaderSize+n && s.heldTooLong(): // the clock is read once a page
		s.write()
	default:
		s.hold()
	}
}

func (s *stream) hold() {
	if !s.held {
		s.held, s.heldSince = true, clock.Now()
		s.out.writeLater()
	}
	s.growing = !s.iface.progressing
	s.attend()
}

// isLone reports whether a frame is unlikely to have another close behind it. The burst
// is the interface's, so a sender that takes many peers in turn is in one too.
func (s *stream) isLone() bool {
	moreComes := s.held || s.batching || len(s.iface.unparsed) > 0
	return !moreComes && (s.answering || !s.iface.burst.Continues(holdTime))
}

func (s *stream) heldTooLong() bool { return s.held && clock.Now()-s.heldSince > holdTime }

func (s *stream) write() {
	s.out.write(false)
	s.wrote()
}

func (s *stream) wrote() {
	s.iface.burst.Sent()
	s.held, s.answering = false, false
	if s.out.blocked {
		s.attend()
	} else if s.out.corked {
		s.hold()
	}
}

// push writes the frames that are held.
func (s *stream) push() {
	s.out.Lock()
	defer s.out.Unlock()
	if !s.out.blocked && s.held {
		s.write()
	}
}

// attend has the next Progress call service.
func (s *stream) attend() {
	if !s.listed && !s.wantsRoom {
		s.listed = true
		s.iface.active.Push(s)
	}
}

// service goes on with what the stream has to send. Frames stay held only while
// the user keeps adding to them, and is not about to sleep.
func (s *stream) service(sleeping bool) (events int) {
	if s.ended || s.sock == noSocket {
		return 0
	}
	if !sleeping && s.link.Busy() {
		events = s.link.Progress()
	}
	if s.held && (sleeping || !s.growing || s.heldTooLong()) {
		s.push()
	}
	s.growing = false

	s.out.Lock()
	blocked := s.out.blocked
	s.out.Unlock()
	s.setWantsRoom(blocked)
	if blocked {
		return events
	}
	if s.starved && !sleeping {
		s.starved = false
		events++
	}
	if s.held || s.starved || s.link.Busy() {
		s.attend()
	}
	return events
}

// roomCame handles a socket that has become writable.
func (s *stream) roomCame() int {
	s.out.Lock()
	s.out.write(false)
	s.out.Unlock()
	s.held = false
	// Even if the link takes all the room, small frames fit the outbox again.
	return 1 + s.service(false)
}

// accessChannel is a stream as the channel of its Link.
type accessChannel stream

func (c *accessChannel) Send(header, payload []byte) error {
	s := (*stream)(c)
	if len(payload) >= directBytes {
		return s.sendParts(frameAccess, header, []uct.IOV{{Buf: payload}})
	}
	_, err := s.sendPacked(frameAccess, header, len(payload), func(dst []byte) int { return copy(dst, payload) })
	return err
}

func (c *accessChannel) SendPacked(header []byte, size int, pack uct.Packer) (int, error) {
	return (*stream)(c).sendPacked(frameAccess, header, size, pack)
}
