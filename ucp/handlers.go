package ucp

import (
	"context"
	"fmt"
	"math"
	"runtime/debug"
	"time"

	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/ucp/internal/wire"
	"github.com/gouct/gouct/ucs"
)

// A Handler is given an active message. data is valid until it returns. The handlers of
// one connection run one at a time, in order, on a goroutine of the library's. They may
// block and call any method but Wait; meanwhile, later active messages wait. A handler
// that panics ends its connection.
type Handler func(c *Conn, data []byte)

// handlerState is a session's record of its handlers. The inbound lock guards it, and the
// functions in this file need that, unless they say otherwise.
type handlerState struct {
	active    list[message] // in the order in which they began to arrive
	serving   bool          // a goroutine runs their handlers
	runActive func()        // bound once
	handled   uint64
	blocked   int // how many SendActives of this side's wait for the peer's window

	last    handlerPair
	lastKey uint64 // for that, plus one

	calls callState
	idle  chan struct{} // closed once the session has ended and no handler runs
}

func (h *handlerState) queueOf(channel wire.Channel) *list[message] {
	if channel == wire.CallChannel {
		return &h.calls.ready
	}
	return &h.active
}

// A handlerPair is what the Config has under one id.
type handlerPair struct {
	active Handler
	call   CallHandler
}

// handlersFor remembers its last answer, because a map with keys of 16 bits is slow.
func (s *session) handlersFor(key uint64) handlerPair {
	h := &s.handlers
	if key > math.MaxUint16 {
		return handlerPair{}
	}
	if h.lastKey != key+1 {
		h.lastKey, h.last = key+1, handlerPair{s.config.Handlers[uint16(key)], s.config.Calls[uint16(key)]}
	}
	return h.last
}

func (s *session) routeToHandler(m *message) {
	m.handlers = s.handlersFor(m.key)
	switch {
	case m.channel == wire.ActiveChannel && m.handlers.active == nil, m.channel == wire.CallChannel && m.handlers.call == nil:
		s.counters.dropped.Add(1)
		if m.channel == wire.CallChannel && m.phase != announced {
			s.answer(m.id, wire.NoHandler, 0, nil)
		}
		s.drop(m, wire.NoHandler)
		return
	case m.channel == wire.ActiveChannel:
		s.handlers.active.push(&m.queued, m)
	}
	s.hold(m)
}

// dispatchHandlers follows the arrival of a whole message for a handler.
func (s *session) dispatchHandlers(m *message) {
	if m.channel == wire.CallChannel {
		s.queueCall(m)
	} else {
		s.serveActive()
	}
}

func (s *session) serveActive() {
	h := &s.handlers
	if m := h.active.front(); m != nil && m.phase == whole && !h.serving {
		if h.runActive == nil {
			h.runActive = s.runActive
		}
		h.serving = true
		go h.runActive()
	}
}

// runActive takes the lock itself.
func (s *session) runActive() {
	growStack()
	h := &s.handlers
	returned := false
	defer s.recoverHandler(&returned, func() { h.serving = false })
	s.in.Lock()
	for m := h.active.front(); m != nil && m.phase == whole; m = h.active.front() {
		h.active.pop()
		s.counters.locked.received.add(m.size)
		s.unlockIn()
		m.handlers.active(s.owner, m.data)
		s.in.Lock()
		h.handled++
		s.dispose(m)
	}
	h.serving = false
	s.admitWaiting(wire.ActiveChannel)
	s.noteIdle()
	s.unlockIn()
	returned = true
}

// growStack gives a new goroutine the stack that sending takes. Growing it now moves one frame,
// while growing it on the way down would move all of them, and more than once.
//
//go:noinline
func growStack() {
	var room [4 << 10]byte
	mem.Touch(room[:])
}

// recoverHandler is deferred by the goroutines that run handlers, which hold no lock
// meanwhile. After a panic it ends the session, and calls stopped under the lock.
func (s *session) recoverHandler(returned *bool, stopped func()) {
	if *returned {
		return
	}
	value := recover() // which is nil after runtime.Goexit
	s.config.Logger.Error("ucp: a handler panicked", "peer", s.remote, "panic", value, "stack", string(debug.Stack()))
	s.in.Lock()
	defer s.in.Unlock()
	for m := s.handlers.active.front(); m != nil; m = s.handlers.active.front() {
		s.dispose(m)
	}
	s.fail(fmt.Errorf("the connection was %w, because a handler panicked: %v", ucs.ErrCanceled, value))
	stopped()
	s.noteIdle()
}

// Handlers that reply with SendActive can block each other: each side's waits for room in
// the other's window, which only that side's handler makes. So a side that is waiting like
// that takes in messages beyond its window. If both get to maxBehindHandlers, the sends fail.

// maxBehindHandlers also bounds the requests of the calls that are being answered.
const maxBehindHandlers = 64 << 20

var errHandlersStuck = fmt.Errorf("the peer's window is %w: the handlers of both sides wait to send, with %d MiB of messages behind them", ucs.ErrBusy, maxBehindHandlers>>20)

// holdsUpHandlers reports whether an announced message must be let in though its window is full.
func (s *session) holdsUpHandlers(m *message) bool {
	h := &s.handlers
	return m.channel == wire.ActiveChannel && (m == h.active.front() && !h.serving || h.serving && h.blocked > 0 && !s.activeOverflows())
}

func (s *session) activeOverflows() bool {
	w := &s.in.windows[wire.ActiveChannel]
	return w.held() >= max(maxBehindHandlers, w.size)
}

// awaitActiveRoom is awaitAnswer for an announced active message.
func (s *session) awaitActiveRoom(lim limit, o *op) error {
	h := &s.handlers
	if len(s.config.Handlers) == 0 {
		return s.awaitAnswer(lim, o)
	}
	h.blocked++
	defer func() { h.blocked-- }()
	s.admitWaiting(wire.ActiveChannel)
	handled, due := h.handled, false
	timer := time.AfterFunc(s.config.CancelTimeout, func() {
		s.in.Lock()
		defer s.in.Unlock()
		if o != nil {
			due = true
			s.in.finish(&o.waiter)
		}
	})
	err := s.awaitAnswer(lim, o)
	timer.Stop()
	answered := o.ended || o.status == wire.Proceed
	o = nil // for a timer that has fired already
	if err == nil && due && !answered && h.serving && h.handled == handled && s.activeOverflows() {
		return errHandlersStuck
	}
	return err
}

// noteIdle ends Wait if the session has ended and its handlers have returned.
func (s *session) noteIdle() {
	h := &s.handlers
	if h.idle != nil && s.err != nil && !h.serving && h.calls.running == 0 {
		close(h.idle)
		h.idle = nil
	}
}

// awaitEnd is Conn.Wait. It takes the lock itself.
func (s *session) awaitEnd(ctx context.Context) error {
	s.in.Lock()
	if s.handlers.idle == nil {
		s.handlers.idle = make(chan struct{})
	}
	idle := s.handlers.idle
	s.noteIdle()
	if s.in.leader == nil {
		s.startKeeper()
	}
	s.in.Unlock()
	select {
	case <-idle:
		return s.reason()
	case <-ctx.Done():
		return ctx.Err()
	}
}
