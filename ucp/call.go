package ucp

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/gouct/gouct/internal/buffers"
	"github.com/gouct/gouct/tagmatch"
	"github.com/gouct/gouct/ucp/internal/wire"
)

// A CallHandler answers a peer's [Conn.Call]. It returns either the reply or an error,
// whose text goes to the caller. reply is an empty slice with spare capacity, to which
// the handler can append its reply to avoid allocating.
//
// The handlers of one connection run concurrently, up to Config.MaxCalls. ctx is canceled
// when the caller gives up or the connection ends. ctx, request and reply are valid only
// until the handler returns. A handler that panics ends its connection.
type CallHandler func(ctx context.Context, c *Conn, request, reply []byte) ([]byte, error)

// A CallError is an error that the peer's handler returned.
type CallError struct {
	// Text is the first KiB of that error's message.
	Text string
}

func (e *CallError) Error() string { return "the peer's handler failed: " + e.Text }

// call is Conn.Call.
func (s *session) call(lim limit, id uint16, request, reply []byte) (int, error) {
	o := newOp(reply)
	defer o.free()
	s.in.Lock()
	s.expect(o)
	s.in.Unlock()
	err := s.send(lim, &outgoing{channel: wire.CallChannel, key: uint64(id), data: request, op: o})
	sent := err == nil
	s.in.Lock()
	for err == nil && !o.ended {
		err = s.awaitAnswer(lim, o)
	}
	if !o.ended {
		s.forget(o)
	}
	s.in.Unlock()
	if err != nil {
		if sent {
			s.tell(wire.Frame{Type: wire.Withdraw, ID: o.id})
		}
		return 0, err
	}
	s.counters.calls.add(len(request))
	switch o.status {
	case wire.OK:
		return tagmatch.Fit(o.n, len(reply))
	case wire.Failed:
		return 0, &CallError{string(o.text)}
	}
	return 0, fmt.Errorf("%w: the peer's Config.Calls has no handler for id %d", errors.ErrUnsupported, id)
}

// callState is a session's record of the peer's calls. The inbound lock guards it, and
// the functions below need that, unless they say otherwise.
type callState struct {
	ready   list[message]       // requests that wait for their turn
	byID    map[uint64]*message // those, and the ones that are being answered
	running int
	bytes   int // of the requests that are being answered
}

// An answerer is what a goroutine needs to answer calls, one after another. Its context
// serves until one of them is given up, so that a call allocates nothing.
type answerer struct {
	session *session
	ctx     context.Context
	cancel  context.CancelFunc
	request *message
	run     func() // bound once
}

var answerers sync.Pool

// replySize is the capacity of the slice that a handler may append its reply to.
const replySize = 4 << 10

func (s *session) queueCall(m *message) {
	calls := &s.handlers.calls
	if calls.byID == nil {
		calls.byID = map[uint64]*message{}
	}
	if calls.byID[m.id] != nil {
		s.in.failure = wire.Violation("call %d twice", m.id)
		return
	}
	calls.byID[m.id] = m
	calls.ready.push(&m.queued, m)
	s.startCalls()
}

func (s *session) startCalls() {
	for s.mayStartCall() {
		a, ok := answerers.Get().(*answerer)
		if !ok {
			a = new(answerer)
			a.run = a.answerAll
		}
		a.session = s
		a.take()
		go a.run()
	}
}

func (s *session) mayStartCall() bool {
	calls := &s.handlers.calls
	return calls.ready.length > 0 && calls.running < s.config.MaxCalls && calls.bytes < maxBehindHandlers
}

// take gives the answerer the oldest request. That leaves the window, so that slow calls
// hold up no others.
func (a *answerer) take() {
	s := a.session
	calls := &s.handlers.calls
	m := calls.ready.pop()
	a.request, m.answerer = m, a
	calls.running++
	calls.bytes += m.size
	if a.ctx == nil {
		a.ctx, a.cancel = context.WithCancel(context.Background())
	}
	s.releaseCharge(wire.CallChannel, m.charge)
}

func (a *answerer) letGo() {
	calls, m := &a.session.handlers.calls, a.request
	delete(calls.byID, m.id)
	calls.running--
	calls.bytes -= m.size
	m.free()
	a.request = nil
	if a.ctx.Err() != nil {
		a.ctx = nil
	}
}

// answerAll takes the lock itself.
func (a *answerer) answerAll() {
	growStack()
	s := a.session
	returned := false
	defer s.recoverHandler(&returned, a.letGo)
	for {
		a.answer()
		s.in.Lock()
		a.letGo()
		if !s.mayStartCall() {
			break
		}
		a.take()
		s.startCalls()
		s.unlockIn()
	}
	s.noteIdle()
	s.unlockIn()
	returned = true
	a.session = nil
	answerers.Put(a)
}

// answer runs the handler and sends its reply. It holds no lock to begin with.
func (a *answerer) answer() {
	s, m := a.session, a.request
	scratch := buffers.Get(replySize)
	defer scratch.Release()
	s.counters.answered.add(m.size)
	reply, err := m.handlers.call(a.ctx, s.owner, m.data, scratch.Bytes[:0])
	f := wire.Frame{Type: wire.Answer, ID: m.id}
	if err != nil {
		text := err.Error()
		f.Code, reply = uint16(wire.Failed), []byte(text[:min(len(text), wire.MaxErrorText)])
	}
	defer pin(reply).unpin()
	s.out.Lock()
	defer s.out.Unlock()
	// This stops early only if the caller has given up or the session has ended.
	for a.ctx.Err() == nil {
		room, err := s.reserve(a.ctx, min(len(reply), maxPiece))
		if err != nil {
			return
		}
		f.Flags = moreIf(room < len(reply))
		s.write(f, reply[:room])
		reply = reply[room:]
		if len(reply) == 0 {
			if !s.settled(s.out.sent) {
				s.flush()
			}
			return
		}
		s.out.Yield()
	}
}

// cancelCall follows the caller's giving up.
func (s *session) cancelCall(id uint64) {
	calls := &s.handlers.calls
	switch m := calls.byID[id]; {
	case m == nil:
	case m.answerer != nil:
		m.answerer.cancel()
	default:
		delete(calls.byID, id)
		s.dispose(m)
	}
}

func (s *session) stopCalls() {
	for id := range s.handlers.calls.byID {
		s.cancelCall(id)
	}
}
