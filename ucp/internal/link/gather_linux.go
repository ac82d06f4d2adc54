package link

import (
	"sync"

	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/internal/netio/rawio"
)

// gatherSize is how many gathered bytes are worth a system call.
const gatherSize = 256 << 10

// A gathering is the writes that wait to share one system call.
type gathering struct {
	parts [][]byte
	heads []byte // copies, since a caller reuses its own
	size  int
}

var gatherings = sync.Pool{New: func() any { return new(gathering) }}

func (s *socket) Gather(head, body []byte) error {
	if s.gathered == nil {
		s.gathered = gatherings.Get().(*gathering)
	}
	g := s.gathered
	g.heads = append(g.heads, head...)
	g.parts = append(g.parts, g.heads[len(g.heads)-len(head):], body)
	g.size += len(head) + len(body)
	s.room -= len(head) + len(body) + packetOverhead
	if g.size < gatherSize && len(g.parts) < rawio.MaxParts {
		return nil
	}
	return s.Flush()
}

func (s *socket) Flush() (err error) {
	g := s.gathered
	if g == nil {
		return nil
	}
	s.gathered = nil
	s.wrote.Store(true)
	taken := 0
	if s.unsent.Len() == 0 {
		taken, err = rawio.Socket(s.fd).WriteParts(g.parts, false)
	}
	if err == nil {
		err = mem.Guard(func() { s.keepUnsent(taken, g.parts...) })
	}
	clear(g.parts)
	g.parts, g.heads, g.size = g.parts[:0], g.heads[:0], 0
	gatherings.Put(g)
	return err
}
