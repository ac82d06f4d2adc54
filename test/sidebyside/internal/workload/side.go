package workload

import (
	"bytes"
	"errors"
	"io"
	"net"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/uct"
)

// A stack is one side's use of an API.
type stack interface {
	// allocate returns the API's best memory.
	allocate(size int, access uct.Access) (memory, error)
	register(buf []byte, access uct.Access) (memory, error)
	// open makes a channel, as the peer does at the same time. In a one-sided loop
	// local is the client's buffers, and the server's exposed memory.
	open(local memory) (channel, error)
	io.Closer
}

type memory interface {
	Bytes() []byte
	io.Closer
}

// A channel is one connection. All its calls block.
type channel interface {
	send(buf []byte) error
	// receive takes count messages, and has in read each.
	receive(count int, in *slots) error
	// access does one operation of a one-sided loop, and flush ends such a loop.
	access(loop Loop, buf []byte, offset int) error
	flush() error
	// expose serves count accesses, if the API leaves that to its user.
	expose(loop Loop, count int, target *slots) error
	io.Closer
}

// A side is one process's half of a job.
type side struct {
	Job
	control control
	serves  bool
	stack   stack
	lanes   []*lane
	closers []io.Closer
}

// A lane is a channel with its share of the buffers.
type lane struct {
	channel
	in, out, ack slots
}

func openSide(conn net.Conn, job Job, serves bool) (_ *side, err error) {
	s := &side{Job: job, control: newControl(conn), serves: serves}
	switch job.API {
	case Socket, UCPNet:
		s.stack, err = openSockets(s)
	case UCT:
		s.stack, err = openUCT(s)
	case UCX:
		s.stack, err = openUCX(s)
	default:
		s.stack, err = openUCP(s)
	}
	if err != nil {
		return nil, err
	}
	s.closers = append(s.closers, s.stack)
	if err := s.openLanes(); err != nil {
		return nil, errors.Join(err, s.close())
	}
	return s, nil
}

// meet has the server listen, and returns its address to the client.
func (s *side) meet(listen func() (net.Listener, error)) (string, error) {
	var address []byte
	if s.serves {
		listener, err := listen()
		if err != nil {
			return "", err
		}
		address = []byte(listener.Addr().String())
	}
	address, err := s.control.swap(address)
	return string(address), err
}

func (s *side) openLanes() error {
	count := s.Senders
	if s.API == UCT {
		count = 1
	}
	share := max(s.Loop.Buffers()*padded(slices.Max(s.Sizes)), s.WorkingSet/count)
	in, out, err := s.buffers(count * share)
	if err != nil {
		return err
	}
	for i := range count {
		l := &lane{ack: slots{area: []byte{filler}, size: 1}}
		l.in = slots{area: in.Bytes(), start: i * share, end: (i + 1) * share, moves: s.WorkingSet > 0}
		l.out = l.in
		l.out.area = out.Bytes()
		if l.channel, err = s.stack.open(in); err != nil {
			return err
		}
		s.lanes = append(s.lanes, l)
	}
	return nil
}

// buffers returns what is received into and sent from. They are one area unless
// the loop needs both.
func (s *side) buffers(size int) (in, out memory, err error) {
	if s.Loop == Allocate || s.Loop == Register {
		in, err = s.area(1, 0, filler)
		return in, in, err
	}
	// A receiver fetches a long message itself, if it may read the sender's memory.
	access := uct.RemoteRead
	if s.Loop.isOneSided() && s.serves {
		access = uct.RemoteAll
	}
	first := byte(filler)
	if s.Loop == Stream && s.serves || (s.Loop == Get || s.Loop == GetBlocks) && !s.serves {
		first = ^first // until the data arrives
	}
	in, err = s.area(size, access, first)
	if err != nil || s.Loop != PingPong {
		return in, in, err
	}
	out, err = s.area(size, access, filler)
	return in, out, err
}

func (s *side) area(size int, access uct.Access, value byte) (m memory, err error) {
	switch {
	case s.API == Socket || s.GoMemory && s.API != UCT && access != uct.RemoteAll:
		m = goSlice(make([]byte, size))
	case s.GoMemory:
		m, err = s.stack.register(make([]byte, size), access)
	default:
		m, err = s.stack.allocate(size, access)
	}
	if err != nil {
		return nil, err
	}
	s.closers = append(s.closers, m)
	_ = unix.Madvise(m.Bytes(), unix.MADV_POPULATE_WRITE) // only quicker than faults
	fill(m.Bytes(), value)
	return m, nil
}

func (s *side) close() (err error) {
	for _, l := range s.lanes {
		if l.channel != nil {
			_ = l.Close() // the peer may have left first
		}
	}
	for _, c := range slices.Backward(s.closers) {
		err = errors.Join(err, c.Close())
	}
	return err
}

type goSlice []byte

func (s goSlice) Bytes() []byte { return s }
func (goSlice) Close() error    { return nil }

// filler is every byte that is sent.
const filler = 0x5a

func fill(buf []byte, value byte) {
	buf[0] = value
	for n := 1; n < len(buf); n *= 2 {
		copy(buf[n:], buf[:n])
	}
}

// slots are the buffers of successive operations, in area from start to end.
type slots struct {
	area           []byte
	start, end, at int
	size           int
	// moves says that each operation has the next buffer, and that data is read.
	moves bool
}

// next returns a buffer, and its offset in the area.
func (s *slots) next() ([]byte, int) {
	if s.start+s.at+s.size > s.end {
		s.at = 0
	}
	offset := s.start + s.at
	if s.moves {
		s.at += padded(s.size)
	}
	return s.area[offset : offset+s.size], offset
}

// padded rounds up to whole cache lines.
func padded(size int) int { return (size + 63) &^ 63 }

// receive has take fill count buffers, and reads each.
func (s *slots) receive(count int, take func(buf []byte) (int, error)) error {
	for range count {
		buf, _ := s.next()
		n, err := take(buf)
		if err == nil {
			err = s.read(buf[:n])
		}
		if err != nil {
			return err
		}
	}
	return nil
}

var errWrongData = errors.New("the wrong bytes arrived")

func (s *slots) read(data []byte) error {
	if len(data) != s.size || s.moves && bytes.Count(data, []byte{filler}) != len(data) {
		return errWrongData
	}
	return nil
}
