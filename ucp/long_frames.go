package ucp

import (
	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/ucp/internal/wire"
)

// On a socket, a header would make a long payload cost more than a plain socket's write and read
// of it, in two ways.
//
// It would shift the payload within the kernel's pages, and a copy that is out of step with
// the cache lines can take a third longer. So the header of a long frame is padded to a cache line.
//
// It would also take a system call of its own, to learn where the payload goes. But long frames
// of the stream come in runs. After one, the session guesses that another follows, and reads its header
// and payload together. A wrong guess costs one more copy of what it has read.

// longPayload is the shortest that is worth both.
const longPayload = 4 << 10

// padIfLong needs the outbound lock.
func (s *session) padIfLong(f *wire.Frame) {
	if s.splitter == nil || f.Length < longPayload {
		return
	}
	f.Flags |= wire.Padded
	if f.Type == wire.Stream {
		f.Key = s.newCredit(wire.StreamChannel) // a Credit in front of it would spoil the peer's guess
	}
}

func isLongStream(f *wire.Frame) bool { return f.Type == wire.Stream && f.Flags&wire.Padded != 0 }

// expectsLongStream needs the inbound lock, as does the rest of this file.
func (s *session) expectsLongStream() bool { return s.splitter != nil && isLongStream(&s.in.frame) }

// guessStream comes before readHeader, and may read the header for it. If that starts a long frame
// of the stream, guessStream returns how much of its payload is in the oldest Read's buffer already.
// It reports false if it has found the link empty.
func (s *session) guessStream() (landed int, ok bool) {
	in, o := &s.in, s.stream.reads.front()
	if !s.expectsLongStream() || in.headerSize > 0 || o == nil || len(o.buf)-o.n < longPayload || s.err != nil {
		return 0, true
	}
	body := o.buf[o.n:][:min(len(o.buf)-o.n, in.frame.Length)]
	n, err := s.splitter.ReadSplit(in.header[:], body)
	if n == 0 {
		in.failure = err
		return 0, false
	}
	head := in.header[:min(n, wire.MaxHeader)]
	body = body[:n-len(head)]
	if f := new(wire.Frame); len(head) == wire.MaxHeader && f.Decode(&in.header) == nil && isLongStream(f) {
		in.headerSize, landed = len(head), min(len(body), f.Length)
		s.noteRead(len(head) + landed)
		head, body = nil, body[landed:]
	}
	if len(head)+len(body) > 0 {
		in.failure = mem.Guard(func() { s.splitter.Unread(head, body) })
	}
	return landed, in.failure == nil
}
