package tcp

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"
	"syscall"

	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

const (
	// inboxSize is the most that one read takes into the interface's buffer.
	inboxSize = frameHeaderSize + maxMessage
	// After a piece of a put or get that took most of a read, the next frame is likely
	// another, and belongs in the user's buffer. So only its start is read.
	bulkyBytes = maxMessage / 2
	// maxReads bounds a stream's turn.
	maxReads = 8
)

var errPeerClosed = fmt.Errorf("%w: it closed the connection", ucs.ErrPeerFailed)

// receive reads from the socket and acts on what came.
func (s *stream) receive() (events int) {
	for more := true; more && events < maxReads && !s.ended; events++ {
		var n int
		var err error
		n, more, err = s.read()
		if err != nil {
			s.fail(s.explain(err))
		} else if n == 0 {
			break
		}
		s.iface.parse()
		if s.iface.host.Enough() {
			more = false // the rest is better left in the socket
		}
	}
	return events
}

func (s *stream) explain(err error) error {
	if errors.Is(err, io.EOF) {
		s.out.Lock()
		defer s.out.Unlock()
		err = s.out.err
		if err == nil {
			return errPeerClosed
		}
	}
	return fmt.Errorf("%w: %w", ucs.ErrPeerFailed, err)
}

// read makes one system call. It finishes the frame that is under way in its
// own place, and leaves what follows to parse. more says that the socket may
// hold more.
func (s *stream) read() (n int, more bool, err error) {
	i := s.iface
	inbox := i.inbox
	if s.bulky {
		inbox = inbox[:len(s.stub)]
	}
	stub := copy(inbox, s.stub[:s.stubLen])
	// fill returns how many bytes went to dst.
	fill := func(dst []byte) int {
		n, err = s.sock.receive(dst, inbox[stub:])
		more = n == len(dst)+len(inbox)-stub
		if n > 0 {
			s.answering, s.stubLen = true, 0
			i.parsing, i.unparsed = s, inbox[:stub+max(0, n-len(dst))]
		}
		return min(n, len(dst))
	}
	switch {
	case s.link.Rest() > 0:
		fault := s.link.ReceiveRest(func(dst []byte) (int, error) {
			taken := fill(dst)
			if errors.Is(err, syscall.EFAULT) {
				err = nil
				return 0, mem.ErrFault
			}
			if dst == nil && n > 0 {
				taken = min(n, s.link.Rest())
				i.unparsed = i.unparsed[taken:]
			}
			if taken == s.link.Rest() {
				s.received++
			}
			return taken, nil
		})
		if fault != nil {
			s.fail(fault)
		}
	case s.partial != nil:
		_, length := frameHeader(s.partial)
		have := len(s.partial)
		s.partial = s.partial[:have+fill(s.partial[have:frameHeaderSize+length])]
		if len(s.partial) == frameHeaderSize+length {
			s.deliverPartial()
		}
	default:
		fill(nil)
	}
	return n, more, err
}

func (s *stream) deliverPartial() {
	frame := s.partial
	s.partial = nil
	t, _ := frameHeader(frame)
	s.deliver(t, frame[frameHeaderSize:])
	s.iface.buffers.put(frame)
}

func (s *stream) deliver(t frameType, data []byte) {
	s.received++
	if !s.link.Refused() {
		s.iface.host.Deliver(uct.AmID(t), data[:len(data):len(data)])
	}
}

// parse acts on the frames in the inbox. Its place is kept in the interface, so
// that nothing is lost if a callback panics and the program goes on.
func (i *iface) parse() {
	s := i.parsing
	if s == nil {
		return
	}
	for len(i.unparsed) > 0 && !s.ended {
		if err := s.parseFrame(i.unparsed); err != nil {
			s.fail(err)
		}
	}
	i.parsing, i.unparsed = nil, nil
	if s.link.Busy() {
		s.attend()
	}
}

// parseFrame takes the first frame, or all of b if that is only the start of one.
func (s *stream) parseFrame(b []byte) error {
	s.iface.unparsed = nil
	if len(b) < frameHeaderSize {
		s.stubLen = copy(s.stub[:], b)
		return nil
	}
	t, length := frameHeader(b)
	if !t.allows(length) || (t == frameGreeting) != (s.greeted != nil) {
		return fmt.Errorf("%w: the peer sent a frame of type %d and %d bytes", ucs.ErrProtocol, t, length)
	}
	s.bulky = t == frameAccess && length >= bulkyBytes
	body := b[frameHeaderSize:]
	if len(body) < length {
		return s.beginFrame(b, t, length)
	}
	body, s.iface.unparsed = body[:length], body[length:]
	switch t {
	case frameHeartbeat:
	case frameGreeting:
		return s.checkGreeting(body)
	case frameAccess:
		s.received++
		return s.link.Receive(body)
	case frameGoodbye:
		if binary.LittleEndian.Uint64(body) >= s.flushed {
			s.link.Confirm()
		}
		return errPeerClosed
	default:
		s.deliver(t, body)
	}
	return nil
}

// beginFrame keeps the start of a frame whose rest has yet to come.
func (s *stream) beginFrame(b []byte, t frameType, length int) error {
	switch {
	case t < uct.NumAmIDs:
		s.partial = append(slices.Grow(s.iface.buffers.get(), frameHeaderSize+length), b...)
	case len(b) < len(s.stub):
		s.stubLen = copy(s.stub[:], b)
	default:
		return s.link.ReceiveStart(b[frameHeaderSize:], frameHeaderSize+length-len(b))
	}
	return nil
}
