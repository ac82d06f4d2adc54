package ucp

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/gouct/gouct/internal/fifo"
	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/internal/netio/raceorder"
	"github.com/gouct/gouct/ucp/internal/link"
	"github.com/gouct/gouct/ucp/internal/wire"
)

// outbound is the sending half of a session.
//
// A caller waits until the link has room, and then writes one whole frame from its own
// buffer. Frames that no caller waits to send, such as credit and answers, go through a
// queue, which a goroutine empties if the link is full. The functions in this file need
// the outbound lock, unless they say otherwise.
type outbound struct {
	pump
	head    [maxHead]byte
	queue   []byte // whole frames, which leave before any other
	credits [wire.NumChannels]credit
	// creditDue says that a window has more credit for the peer than has been sent.
	creditDue atomic.Bool
	// spoke says that something has been sent since the inbound side last began to wait.
	spoke atomic.Bool

	sent     uint64 // bytes written to the link
	lastData uint64 // how many that were after the program's last data
	broken   bool   // the link has failed, and the session is about to end
	cause    error  // of that

	crowd      int                 // how many wait for room
	gets       fifo.Queue[request] // the peer's, to be served
	responding bool                // a goroutine empties the queue and serves the gets
	respond    func()              // bound once

	checkup  *time.Timer
	checking bool
}

const (
	// maxHead holds a header, and a Credit for each channel in front of it.
	maxHead = wire.MaxHeader * (1 + int(wire.NumChannels))
	// spareRoom is what a caller's frame leaves of the link, so that a Goodbye fits.
	spareRoom = 256
	// minFragment keeps a nearly full link from cutting a message into crumbs.
	minFragment = 512
	cacheLine   = 64
	// maxQueue is more than a correct peer can ask for without reading the answers.
	maxQueue = 16 << 20
)

// A need is what a goroutine waits for in the outbound pump.
type need struct {
	waiter
	room    int    // for this payload; or, if that is negative,
	settled uint64 // for this many bytes to have left the process
}

var needs = sync.Pool{New: func() any { return new(need) }}

type outSide struct{ *session }

func (outSide) likely() bool { return true }

// step checks for room. Only the leader's turn can come.
func (s outSide) step() bool {
	n := s.out.leader.need
	met := n.room >= 0 && s.room(n.room) >= 0 || n.room < 0 && s.settled(n.settled)
	if met {
		s.out.finish(&n.waiter)
	}
	return met
}

func (s *session) await(lim limit, room int, settled uint64) error {
	n := needs.Get().(*need)
	n.done, n.need, n.room, n.settled = false, n, room, settled
	err := s.out.wait(lim, &n.waiter)
	needs.Put(n)
	return err
}

func (s outSide) vacated() {
	if s.released {
		s.retire(&s.out.pump)
	}
}

func (s outSide) beforeSleep() { s.relievePeer() }

// relievePeer is called, with no lock, by a writer that is about to sleep. The peer may
// be writing too, and not read until it has finished.
func (s *session) relievePeer() {
	s.in.Lock()
	defer s.in.Unlock()
	s.poll()
}

func (s *session) breakLink(err error) {
	if !s.out.broken {
		s.out.broken, s.out.cause = true, err
		go s.writeFailed(err)
	}
}

// room returns how much of a payload the next frame can carry, or -1 if none can leave now.
func (s *session) room(want int) int {
	if s.out.broken || len(s.out.queue) > 0 && !s.writeQueue() {
		return -1
	}
	want = min(want, wire.MaxPayload)
	room, err := s.link.Room(want + spareRoom)
	if err != nil {
		s.breakLink(err)
	}
	room -= spareRoom
	if room < min(want, minFragment) {
		return -1
	}
	if room < want {
		return room &^ (cacheLine - 1) // so that the rest is aligned as the whole was
	}
	return want
}

// reserve waits for its turn and for room, and returns how much of a payload may be
// passed to write before the lock is next released.
func (s *session) reserve(lim limit, want int) (int, error) {
	for waited := false; s.err == nil; waited = true {
		if s.out.crowd == 0 || waited {
			if room := s.room(want); room >= 0 {
				return room, nil
			}
		}
		s.out.crowd++
		err := s.await(lim, want, 0)
		s.out.crowd--
		if err != nil {
			return 0, err
		}
	}
	return 0, s.sendError()
}

func moreIf(continues bool) wire.Flags {
	if continues {
		return wire.More
	}
	return 0
}

// write sends a frame for which there is room, with any credit that is due.
func (s *session) write(f wire.Frame, payload []byte) {
	s.transmit(s.headOf(&f, payload), payload, false)
}

// gather is write for one of a run of frames. The link may use the payload until endGathering.
func (s *session) gather(f wire.Frame, payload []byte) {
	s.transmit(s.headOf(&f, payload), payload, s.gatherer != nil)
}

func (s *session) endGathering() {
	if s.gatherer == nil || s.released {
		return
	}
	if err := s.gatherer.Flush(); err != nil {
		s.breakLink(err)
	}
}

func (s *session) headOf(f *wire.Frame, payload []byte) []byte {
	f.Length = len(payload)
	s.padIfLong(f)
	head := s.out.head[:0]
	if s.out.creditDue.Load() {
		head = s.appendCredits(head)
	}
	header := f.Encode((*[wire.MaxHeader]byte)(head[len(head):maxHead]))
	return head[:len(head)+len(header)]
}

// writeData is write for a frame that Close and Shutdown must account for.
func (s *session) writeData(f *wire.Frame, payload []byte) {
	s.transmit(s.headOf(f, payload), payload, false)
	s.out.lastData = s.out.sent
}

func (s *session) transmit(head, body []byte, gathers bool) {
	raceorder.Release()
	var err error
	if gathers {
		err = s.gatherer.Gather(head, body)
	} else if fault := mem.Guard(func() { err = s.link.Write(head, body) }); fault != nil {
		err = fault
	}
	if err != nil {
		s.breakLink(err)
	}
	s.out.sent += uint64(len(head) + len(body))
	if !s.out.spoke.Load() {
		s.out.spoke.Store(true)
	}
	if !s.out.checking {
		s.scheduleCheckup()
	}
}

// settled reports whether the link's first n bytes would survive this process.
func (s *session) settled(n uint64) bool {
	if s.out.broken {
		return false
	}
	pending, err := s.link.Pending()
	if err != nil {
		s.breakLink(err)
	}
	return err == nil && s.out.sent-min(s.out.sent, uint64(pending)) >= min(n, s.out.sent)
}

// settle waits until all that has been written would survive this process. If it returns
// the limit's error, that is still sent.
func (s *session) settle(lim limit) error {
	written := s.out.sent
	for s.err == nil {
		if s.settled(written) {
			return nil
		}
		if err := s.await(lim, -1, written); err != nil {
			s.flush()
			return err
		}
	}
	if s.ending.confirmed >= written {
		return nil
	}
	return s.sendError()
}

// retract takes back the frame that ended at a count of sent bytes, if that was the last and
// is still wholly in this process. A call that gives up must not leave it there, where an
// exit would lose it.
func (s *session) retract(end uint64) bool {
	o := &s.out
	l, ok := s.link.(link.Retractor)
	if !ok || o.sent != end || o.broken || s.released {
		return false
	}
	n := l.Retract()
	o.sent -= uint64(n)
	o.lastData = min(o.lastData, o.sent)
	if n > 0 { // credit may have gone with it
		for channel := range o.credits {
			o.credits[channel].offered = 0
		}
		o.creditDue.Store(true)
		s.flush()
	}
	return n > 0
}

// enqueue adds a frame that leaves at the next flush, or before.
func (s *session) enqueue(f wire.Frame, payload []byte) {
	if !s.released {
		var header [wire.MaxHeader]byte
		f.Length = len(payload)
		s.out.queue = append(append(s.out.queue, f.Encode(&header)...), payload...)
	}
}

// writeQueue writes as much of the queue as fits, and reports whether that was all.
func (s *session) writeQueue() bool {
	o := &s.out
	rest := o.queue
	for len(rest) > 0 && !o.broken {
		room, err := s.link.Room(len(rest))
		if err != nil {
			s.breakLink(err)
		}
		if room <= 0 {
			break
		}
		room = min(room, len(rest))
		s.transmit(rest[:room], nil, false)
		rest = rest[room:]
	}
	if len(rest) == 0 && cap(rest)+len(o.queue) <= maxBatch*2 {
		rest = o.queue[:0]
	} else if len(rest) == 0 {
		rest = nil
	}
	o.queue = rest
	return len(rest) == 0
}

// flush sends the queue and any credit that is due, and reports whether all has left the
// process. If not, a goroutine sees to the rest.
func (s *session) flush() bool {
	o := &s.out
	if s.released {
		return true
	}
	if o.creditDue.Load() && s.err == nil {
		o.queue = s.appendCredits(o.queue)
	}
	left := s.writeQueue() && s.settled(o.sent)
	if (!left || o.gets.Len() > 0) && !o.responding && !o.broken {
		if o.respond == nil {
			o.respond = s.respond
		}
		o.responding = true
		go o.respond()
	}
	return left
}

// respond runs on a goroutine while there is something to send that no caller waits for.
// It takes the lock itself.
func (s *session) respond() {
	o := &s.out
	o.Lock()
	for !s.released && !o.broken {
		// These fail only when the session ends, which the loop finds out.
		if o.gets.Len() > 0 {
			s.serveGet()
			o.Yield()
		} else if !s.writeQueue() {
			_ = s.await(noLimit, 0, 0)
		} else if !s.settled(o.sent) {
			_ = s.await(noLimit, -1, o.sent)
		} else {
			break
		}
	}
	o.responding = false
	saidGoodbye := s.err != nil && !s.ending.awaitsGoodbye && s.ending.orderly
	o.Unlock()
	if saidGoodbye {
		s.in.Lock()
		defer s.in.Unlock()
		s.release()
	}
}

// tell sends a frame without waiting. It takes the lock itself.
func (s *session) tell(f wire.Frame) {
	s.out.Lock()
	defer s.out.Unlock()
	if s.err == nil {
		s.enqueue(f, nil)
		s.flush()
	}
}

// startCheckups is put off until a session's first sweep, so that a connection which ends
// before then pays for no timer and no socket options. It takes the lock itself.
func (s *session) startCheckups() {
	s.out.Lock()
	defer s.out.Unlock()
	if s.released {
		return
	}
	if s.in.socket != nil {
		s.in.socket.KeepAlive(s.config.keepalive())
	}
	s.out.checking = false
	if s.out.sent > 0 {
		s.scheduleCheckup()
	}
}

func (s *session) scheduleCheckup() {
	s.out.checking = true
	if s.out.checkup == nil {
		s.out.checkup = time.AfterFunc(s.config.checkInterval(), s.checkLink)
	} else {
		s.out.checkup.Reset(s.config.checkInterval())
	}
}

// checkLink runs on its timer, with no lock.
func (s *session) checkLink() {
	s.out.Lock()
	defer s.out.Unlock()
	if s.released {
		return
	}
	if len(s.out.queue) == 0 {
		s.out.queue = nil
	}
	again, err := s.link.Check()
	s.out.checking = false
	if err != nil {
		s.breakLink(err)
	} else if again {
		s.scheduleCheckup()
	}
}
