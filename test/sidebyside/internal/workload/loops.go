package workload

import (
	"errors"
	"sync"
	"time"

	"github.com/gouct/gouct/uct"
)

// play does this side's part of a round, and returns how long the timed calls took.
func (s *side) play(r round) (time.Duration, error) {
	for _, l := range s.lanes {
		l.in.size, l.out.size = r.Size, r.Size
	}
	if _, err := s.control.swap(nil); err != nil {
		return 0, err
	}
	switch s.Loop {
	case Connect, Close:
		return s.reconnect(&s.lanes[0].ack, r.Count)
	case Allocate, Register:
		return s.manageMemory(r)
	}
	errs := make([]error, len(s.lanes))
	start := time.Now()
	var running sync.WaitGroup
	for i, l := range s.lanes {
		running.Go(func() { errs[i] = s.transfer(l, r.Count) })
	}
	running.Wait()
	return time.Since(start), errors.Join(errs...)
}

// transfer returns on the client when the server has everything.
func (s *side) transfer(l *lane, count int) (err error) {
	switch {
	case s.API == Call && s.serves:
		return nil // its handler does it all
	case s.Loop == PingPong:
		return s.pingPong(l, count, &l.in, &l.out)
	case s.Loop == Stream && s.serves:
		if err := l.receive(count, &l.in); err != nil {
			return err
		}
		return l.send(l.ack.area)
	case s.Loop == Stream:
		for range count {
			buf, _ := l.out.next()
			if err := l.send(buf); err != nil {
				return err
			}
		}
		return l.receive(1, &l.ack)
	case s.Loop.movesBlocks():
		err = s.moveBlocks(l, count)
	case s.serves:
		err = l.expose(s.Loop, count, &l.in)
	default:
		err = s.access(l, count)
	}
	if err != nil {
		return err
	}
	// A target makes progress while it waits for this.
	return s.pingPong(l, 1, &l.ack, &l.ack)
}

func (s *side) pingPong(c channel, count int, in, out *slots) (err error) {
	for i := 0; i < 2*count && err == nil; i++ {
		if receives := i%2 == 0 == s.serves; receives {
			err = c.receive(1, in)
		} else {
			buf, _ := out.next()
			err = c.send(buf)
		}
	}
	return err
}

func (s *side) access(l *lane, count int) error {
	for range count {
		buf, offset := l.in.next()
		err := l.access(s.Loop, buf, offset)
		if err == nil && s.Loop == Get {
			err = l.in.read(buf)
		}
		if err != nil {
			return err
		}
	}
	return l.flush()
}

// reconnect opens and closes a channel, count times.
func (s *side) reconnect(ack *slots, count int) (took time.Duration, err error) {
	for range count {
		start := time.Now()
		c, err := s.stack.open(nil)
		if err != nil {
			return 0, err
		}
		if err := s.pingPong(c, 1, ack, ack); err != nil {
			return 0, errors.Join(err, c.Close())
		}
		connected := time.Now()
		if s.serves {
			// As servers do, it reads until the client has gone.
			_ = c.receive(1, ack)
			_ = c.Close()
		} else if err := c.Close(); err != nil {
			return 0, err
		}
		if s.Loop == Connect {
			took += connected.Sub(start)
		} else {
			took += time.Since(connected)
		}
		if _, err := s.control.swap(nil); err != nil {
			return 0, err
		}
	}
	return took, nil
}

func (s *side) manageMemory(r round) (time.Duration, error) {
	if s.serves {
		return 0, nil
	}
	get := func() (memory, error) {
		m, err := s.stack.allocate(r.Size, uct.RemoteAll)
		if err == nil {
			fill(m.Bytes(), filler)
		}
		return m, err
	}
	if s.Loop == Register {
		buf := make([]byte, r.Size)
		fill(buf, filler)
		get = func() (memory, error) { return s.stack.register(buf, uct.RemoteAll) }
	}
	start := time.Now()
	for range r.Count {
		m, err := get()
		if err == nil {
			err = m.Close()
		}
		if err != nil {
			return 0, err
		}
	}
	return time.Since(start), nil
}
