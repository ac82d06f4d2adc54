package ucp

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/gouct/gouct/internal/wait"
	"github.com/gouct/gouct/ucp/internal/fabric"
	"github.com/gouct/gouct/ucp/internal/link"
	"github.com/gouct/gouct/ucp/internal/wire"
	"github.com/gouct/gouct/ucs"
)

// A session is the protocol that runs over one link: all that a Conn does, from the end
// of the handshake on. It is apart from the Conn so that a Conn which the program drops
// can be collected, and so that a Mesh can give a Conn a new one.
//
// Each direction has a lock. Whoever needs both takes the inbound one first.
type session struct {
	sessionInfo
	link     link.Link
	shared   link.Shared   // the same link, if it is of that kind
	gatherer link.Gatherer // likewise
	splitter link.Splitter // likewise
	traits   link.Traits
	rails    *fabric.Rails // nil if there are none

	in       inbound
	out      outbound
	lastID   atomic.Uint64
	counters counters
	account  account

	// These change under both locks, so either is enough to read them.
	err      error // why the session takes no more calls
	closed   bool  // by this side
	released bool  // the link is closed, or will be when its pumps have no leaders
	ending   ending

	// The inbound lock guards the rest.
	keeper   keeper
	stream   streamState
	messages messageState
	handlers handlerState
	remotes  remoteState
	loans    map[uint64]loan // the buffers that the peer may pull, by ID
	owner    *Conn           // if the peer may be using it, which keeps it from being collected

	retired atomic.Int32 // how many pumps have finished with the link
}

// sessionInfo is what the handshake has found out. It does not change.
type sessionInfo struct {
	config        *Config
	fabric        *fabric.Node
	ledger        *ledger
	path          Path
	local, remote net.Addr
	tls           *tls.ConnectionState
	peer          wire.Settings
	window        int // that the peer starts with
}

// An ending is how far a session has got with its goodbyes.
type ending struct {
	awaitsGoodbye bool
	orderly       bool
	heard         bool   // the peer's Goodbye has come
	confirmed     uint64 // how many of the link's bytes that says the peer has read
	lost          bool   // the link failed with data of the program's still in it
	timer         *time.Timer
	shutdown      *waiter
}

// start puts a session to use on a link, for c.
func (c *Conn) start(l link.Link, info sessionInfo) *session {
	s := &session{sessionInfo: info, link: l, traits: l.Traits()}
	s.shared, _ = l.(link.Shared)
	s.gatherer, _ = l.(link.Gatherer)
	s.splitter, _ = l.(link.Splitter)
	s.openRails()
	s.in.side, s.in.link, s.in.direction = inSide{s}, l, link.In
	s.out.side, s.out.link, s.out.direction = outSide{s}, l, link.Out
	s.in.socket, _ = l.(link.Socket)
	s.in.spinner = &wait.Spinner{Off: s.config.NoSpin}
	for channel := range wire.NumChannels {
		s.in.windows[channel].init(s.window)
		s.out.credits[channel].limit = s.peer.Window
	}
	s.ledger.open(s)
	s.in.Lock()
	defer s.in.Unlock()
	s.keeper.young, s.keeper.swept, s.out.checking = true, true, true
	sweeper.add(s)
	if len(s.config.Handlers)+len(s.config.Calls) > 0 {
		s.owner, s.keeper.permanent = c, true
	}
	if c.line.member == nil {
		c.line.session.Store(s)
	}
	s.inVacated()
	return s
}

// nudge wakes the calls whose limits have ended.
func (s *session) nudge() {
	s.in.nudge()
	s.out.nudge()
	if s.rails != nil {
		s.rails.Nudge()
	}
}

// reason returns why the session has ended, or nil.
func (s *session) reason() error {
	s.in.Lock()
	defer s.in.Unlock()
	s.poll()
	return s.err
}

// Everything below needs the inbound lock, unless it says otherwise.

// end fails the calls that are under way and all later ones. What has arrived whole can
// still be received.
func (s *session) end(reason error) {
	if s.err != nil {
		return
	}
	s.out.Lock()
	s.err = reason
	s.out.finishAll()
	s.dropGets()
	s.out.Unlock()
	if s.shared != nil {
		s.shared.Bar()
	}
	if s.rails != nil {
		s.rails.Close(s.sendError())
	}
	s.in.stopLanding()
	s.in.finishAll()
	s.dropUnfinishedMessages()
	s.stopCalls()
	s.dropMappings()
	s.noteIdle()
}

// fail ends the session without a goodbye.
func (s *session) fail(cause error) {
	if s.released {
		return
	}
	s.out.Lock()
	s.ending.lost = s.out.sent-min(s.out.sent, uint64(s.link.Undelivered())) < s.out.lastData
	s.out.Unlock()
	if s.err == nil {
		s.ledger.fail(Established, cause)
	}
	s.end(cause)
	s.release()
}

// linkFailed ends the session for an error of its link's.
func (s *session) linkFailed(err error) {
	// A socket tells only one call of a reset. If that was a write, the stream reads as
	// ended, though its last bytes may be missing. TLS may then find half a record.
	s.out.Lock()
	if (errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF)) && errors.Is(s.out.cause, syscall.ECONNRESET) {
		err = s.out.cause
	}
	s.out.Unlock()
	switch {
	case errors.Is(err, io.EOF) || errors.Is(err, syscall.EPIPE):
		s.fail(errPeerExited)
	case errors.Is(err, ucs.ErrProtocol) || errors.Is(err, ucs.ErrPeerFailed):
		s.fail(err)
	case isFault(err):
		s.fail(fmt.Errorf("%w: a buffer failed in mid-message, which ends the connection: %w", ucs.ErrInvalid, err))
	default:
		s.fail(fmt.Errorf("%w: %w", ucs.ErrPeerFailed, err))
	}
}

// writeFailed runs on a goroutine of its own, with no lock. What the peer sent before it
// went must still be read, and may say why it went.
func (s *session) writeFailed(err error) {
	s.in.Lock()
	defer s.in.Unlock()
	if isFault(err) {
		s.linkFailed(err)
		return
	}
	if s.traits.Polling != link.PollNever { // where a read that finds nothing proves nothing
		s.in.writeError = err
	}
	s.attend()
	s.in.rouse()
}

// sayGoodbye ends the session in order. It keeps the link until the goodbye has left or,
// with confirm, until the peer has answered it.
func (s *session) sayGoodbye(reason error, confirm bool) {
	s.end(reason)
	s.out.Lock()
	// A TCP socket that is closed early answers the peer's next frame with a reset.
	confirm = confirm || !s.ending.heard && s.link.Undelivered() > 0
	goodbye := wire.Frame{Type: wire.Goodbye, Key: s.in.received}
	if confirm {
		goodbye.Flags = wire.Confirm
	}
	s.ending.awaitsGoodbye, s.ending.orderly = confirm, true
	s.enqueue(goodbye, nil)
	if ender, ok := s.link.(link.Ender); ok && !confirm {
		ender.EndAfter(len(s.out.queue))
	}
	left := s.flush()
	s.out.Unlock()
	switch {
	case left && !confirm:
		s.release()
	case s.ending.shutdown == nil:
		s.linger()
	}
}

// linger lets the goodbyes go on in the background, for a limited time.
func (s *session) linger() {
	if s.released || s.ending.timer != nil {
		return
	}
	s.attend()
	s.ending.timer = time.AfterFunc(s.config.CloseTimeout, func() {
		s.in.Lock()
		defer s.in.Unlock()
		s.abandonLink()
	})
}

func (s *session) abandonLink() {
	s.out.Lock()
	s.ending.orderly = false
	s.out.Unlock()
	s.release()
}

func (s *session) onGoodbye(f *wire.Frame) {
	s.out.Lock()
	s.ending.heard, s.ending.confirmed, s.ending.orderly = true, f.Key, true
	s.ending.awaitsGoodbye = false
	answered := s.err != nil
	s.out.Unlock()
	if !answered && f.Flags&wire.Confirm != 0 {
		s.sayGoodbye(ErrPeerClosed, false)
		return
	}
	s.end(ErrPeerClosed)
	s.release()
}

// release gives the link up. It is closed once no leader can touch it.
func (s *session) release() {
	if s.released {
		return
	}
	s.ledger.settle(s)
	s.out.Lock()
	s.released = true
	s.out.queue = nil
	if s.out.checkup != nil {
		s.out.checkup.Stop()
	}
	if s.ending.timer != nil {
		s.ending.timer.Stop()
	}
	for _, p := range [...]*pump{&s.out.pump, &s.in.pump} {
		p.finishAll()
		if p.leader == nil {
			s.retire(p)
		}
	}
	s.out.Unlock()
}

// retire is called, under its own lock, for a pump of a released session that has no leader.
func (s *session) retire(p *pump) {
	if p.retired {
		return
	}
	p.retired = true
	p.stopWatching()
	if s.retired.Add(1) == 2 {
		_ = s.link.Close(s.ending.orderly) // its losses have been accounted for
	}
}

// close is Conn.Close or, with a context, Conn.Shutdown. It takes the lock itself.
func (s *session) close(shutdown context.Context) error {
	s.in.Lock()
	defer s.in.Unlock()
	cause := s.err
	var confirmation waiter
	if shutdown != nil {
		s.ending.shutdown = &confirmation
	}
	if cause == nil {
		s.sayGoodbye(ErrClosed, shutdown != nil)
	}
	s.out.Lock()
	s.closed, s.err = true, ErrClosed
	s.out.Unlock()
	s.dropUnread()
	if s.released {
		s.ledger.settle(s) // for what has been read since
	}
	s.noteIdle()
	s.config.Logger.Debug("ucp: closed", "peer", s.remote, "cause", cause)
	if shutdown == nil {
		if s.ending.lost {
			return fmt.Errorf("ucp: the peer did not get all that was sent: %w", cause)
		}
		return nil
	}
	if !s.released && !s.ending.heard {
		if err := s.in.wait(shutdown, &confirmation); err != nil {
			s.linger()
			return err
		}
	}
	switch {
	case s.out.lastData <= s.ending.confirmed:
		return nil
	case s.ending.heard:
		return fmt.Errorf("ucp: the peer did not get all that was sent: %w", errSendToClosed)
	case cause == nil:
		cause = errPeerExited
	}
	return fmt.Errorf("ucp: the peer did not confirm that it has all that was sent: %w", cause)
}
