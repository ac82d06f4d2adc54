package core

import (
	"encoding/binary"

	"github.com/gouct/gouct/internal/mem"
)

// TryWrite adds to the stream as much of head and then body as can leave at once, and
// returns how many bytes that was. It keeps neither. A Write can wait for the rest.
func (ep *Endpoint) TryWrite(head, body []byte) (sent int) {
	s := &ep.stream
	if ep.phase != open || s.writeClosed || s.sends.head != nil {
		return 0
	}
	for {
		if len(head) == 0 {
			head, body = body, nil
		}
		room := s.nextPacket(len(head) + len(body))
		first := min(len(head), room)
		second := min(len(body), room-first)
		if first == 0 || s.sendJoined(head[:first], body[:second]) != nil {
			return sent
		}
		head, body, sent = head[first:], body[second:], sent+first+second
	}
}

// PacketSize returns how many bytes of the stream leave as one packet.
func (ep *Endpoint) PacketSize() int { return ep.room(idStream) }

// sendJoined sends two slices as one packet.
func (s *streamChannel) sendJoined(head, body []byte) error {
	ep, n := s.ep, len(head)+len(body)
	if len(body) == 0 {
		return s.sendBytes(head)
	}
	if joined := ep.w.joined[:]; n <= len(joined) { // short enough for a ring, or to go inline
		copy(joined[copy(joined, head):], body)
		return s.sendBytes(joined[:n])
	}
	err := ep.main.sendPacked(idStream, wordSize+n, func(dst []byte) int {
		binary.LittleEndian.PutUint64(dst, ep.peerToken)
		mem.Copy(dst[wordSize+copy(dst[wordSize:], head):], body)
		return wordSize + n
	})
	if err == nil {
		s.wrote(n)
	}
	return err
}

// TryRead moves the stream's bytes that have arrived into buf, and returns zero if
// there are none. After the last it returns the error that Read would.
func (ep *Endpoint) TryRead(buf []byte) (int, error) {
	s := &ep.stream
	if s.backlog.Len() == 0 {
		return 0, s.end
	}
	var r Request
	n := s.take(&r, buf)
	return n, r.err
}

// Unread returns how many bytes of the stream wait for a Read or TryRead.
func (ep *Endpoint) Unread() int { return ep.stream.held }
