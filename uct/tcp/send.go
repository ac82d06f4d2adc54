package tcp

import (
	"time"

	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/driver"
	"github.com/gouct/gouct/uct/internal/softrma"
)

// A system call costs as much as a hundred small frames, so frames that follow
// each other closely are held back to share one.
const (
	// quietTime after a write makes the next frame a lone one.
	quietTime = 20 * time.Microsecond
	// holdTime and holdBytes end the holding even while frames keep coming.
	holdTime  = 50 * time.Microsecond
	holdBytes = 256 << 10
	// clockEvery is how many held frames share a look at the clock, after the
	// first few.
	clockEvery = 16
	// directBytes is the payload from which a copy costs more than a system call.
	// Such frames are held in the socket, where they still share segments.
	directBytes = 48 << 10
	// loneDirectBytes is the same for a frame that would share with no other.
	loneDirectBytes = 16 << 10
	// maxParts is what a write may gather: the outbox, two headers, the buffers.
	maxParts = 3 + softrma.MaxIOV
)

// clock is the time by which frames are held. It stands still while the worker
// writes, or a sender that takes many peers in turn would find each of them quiet.
func (i *iface) clock() time.Duration { return now() - i.writeTime }

// send sends a frame of header and payload.
func (s *stream) send(t frameType, header, payload []byte) error {
	if s.goesDirect(len(payload)) {
		return s.sendParts(t, header, []uct.IOV{{Buf: payload}})
	}
	o := s.out
	o.mu.Lock()
	if !s.admits(t, len(payload)) {
		o.mu.Unlock()
		return s.refuse()
	}
	n := len(header) + len(payload)
	body := o.reserve(frameHeaderSize + n)[frameHeaderSize:]
	copy(body[copy(body, header):], payload)
	s.commit(t, n)
	o.mu.Unlock()
	return nil
}

// goesDirect reports whether a payload of n bytes is better not copied.
func (s *stream) goesDirect(n int) bool {
	return n >= loneDirectBytes && (n >= directBytes || s.isLone())
}

// admits reports whether the outbox takes a frame with a payload of n bytes. A large
// one is better left where it is than copied to wait for a full socket.
func (s *stream) admits(t frameType, n int) bool {
	o := s.out
	if o.pending() == 0 && !o.corked {
		s.held = 0 // a timer may have written them
	}
	return !o.full && (n < directBytes || !o.blocked || t != frameAccess && o.sock == noSocket)
}

// sendPacked sends a frame of header and what pack writes.
func (s *stream) sendPacked(t frameType, header []byte, size int, pack uct.Packer) (int, error) {
	o := s.out
	o.mu.Lock()
	defer o.mu.Unlock() // the packer may panic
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
	o.mu.Lock()
	defer o.mu.Unlock()
	if !s.admits(t, n) {
		return s.refuse()
	}
	var frame [frameHeaderSize]byte
	putFrameHeader(frame[:], t, n)
	parts := [maxParts][]byte{1: frame[:], 2: header}
	for i := range iov {
		parts[3+i] = iov[i].Buf
	}
	more, start := !s.isLone(), now()
	o.writeThrough(mem.Borrow(parts[:3+len(iov)]), more)
	s.sent++
	s.wrote(start)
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
	case s.due():
		s.write(false)
	default:
		s.hold()
	}
}

func (s *stream) hold() {
	s.held++
	s.growing = !s.iface.progressing
	s.out.writeLater()
	s.attend()
}

// due reports whether the outbox should be written with its newest frame.
func (s *stream) due() bool {
	switch {
	case s.out.pending() >= holdBytes:
		return true
	case s.held == 0:
		if s.isLone() {
			return true
		}
		s.heldSince = s.iface.clock()
		return false
	}
	return (s.held < 4 || s.held%clockEvery == 0) && !s.batching && s.heldTooLong()
}

// isLone reports whether a frame is unlikely to have another close behind it.
func (s *stream) isLone() bool {
	moreComes := s.held > 0 || s.batching || len(s.iface.unparsed) > 0
	return !moreComes && (s.answering || s.iface.clock()-s.wroteAt > quietTime)
}

func (s *stream) heldTooLong() bool { return s.iface.clock()-s.heldSince > holdTime }

func (s *stream) write(more bool) {
	start := now()
	s.out.write(more)
	s.wrote(start)
}

// wrote follows a write that began at start.
func (s *stream) wrote(start time.Duration) {
	s.wroteAt = start - s.iface.writeTime
	s.iface.writeTime += max(0, s.out.lastWrite-start)
	s.held, s.answering = 0, false
	if s.out.blocked {
		s.attend()
	} else if s.out.corked {
		s.heldSince = s.wroteAt
		s.hold()
	}
}

// push writes the frames that are held.
func (s *stream) push() {
	s.out.mu.Lock()
	defer s.out.mu.Unlock()
	if !s.out.blocked && s.held > 0 {
		s.write(false)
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
	if s.held > 0 && (sleeping || !s.growing || s.heldTooLong()) {
		s.push()
	}
	s.growing = false

	s.out.mu.Lock()
	blocked := s.out.blocked
	s.out.mu.Unlock()
	if s.setWantsRoom(blocked); blocked {
		return events
	}
	if s.starved && !sleeping {
		s.starved = false
		events++
	}
	if s.held > 0 || s.starved || s.link.Busy() {
		s.attend()
	}
	return events
}

// roomCame handles a socket that has become writable.
func (s *stream) roomCame() int {
	s.out.mu.Lock()
	s.out.write(false)
	s.out.mu.Unlock()
	s.held = 0
	// Even if the link takes all the room, small frames fit the outbox again.
	return 1 + s.service(false)
}

// accessChannel is a stream as the channel of its Link.
type accessChannel stream

func (c *accessChannel) Send(header, payload []byte) error {
	return (*stream)(c).send(frameAccess, header, payload)
}

func (c *accessChannel) SendPacked(header []byte, size int, pack uct.Packer) (int, error) {
	return (*stream)(c).sendPacked(frameAccess, header, size, pack)
}
