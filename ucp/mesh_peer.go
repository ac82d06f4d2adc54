package ucp

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gouct/gouct/ucp/internal/wire"
	"github.com/gouct/gouct/ucs"
)

// A meshPeer gives the Conn to one rank a session whenever it needs one.
type meshPeer struct {
	mesh *Mesh
	rank int
	conn *Conn
	// spent says that the session has ended and a call has said so. Only then may another
	// take its place, so that no loss goes unreported.
	spent atomic.Bool

	mu      sync.Mutex
	changed chan struct{} // closed, and replaced, when calls that wait should look again
	barred  error         // why there will never be a session
	next    *session      // that the peer has made, and that waits for spent
	turn    bool          // a handshake may make a session, and no other may
	attempt *attempt      // of this side's to connect, if one is under way
	lastErr error         // of the last attempt
}

// An attempt is one run of dials.
type attempt struct {
	cancel context.CancelFunc
	err    error
}

const (
	// maxDials is how often a rank that refuses or drops connections is tried, with a pause
	// that doubles each time.
	maxDials   = 6
	firstPause = 10 * time.Millisecond
)

var errCrossed = fmt.Errorf("the connection is %w by another handshake", ucs.ErrBusy)

// A rankAddr is the address of a peer that is not connected yet.
type rankAddr int

func (rankAddr) Network() string  { return "ucp" }
func (r rankAddr) String() string { return "rank " + strconv.Itoa(int(r)) }

func (m *Mesh) newPeer(rank int) *meshPeer {
	p := &meshPeer{mesh: m, rank: rank, conn: newConn(), changed: make(chan struct{})}
	p.conn.line.cleanup.Stop() // the Mesh closes it
	p.conn.line.member = p
	return p
}

func (p *meshPeer) broadcast() {
	close(p.changed)
	p.changed = make(chan struct{})
}

func (p *meshPeer) nudge() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.broadcast()
}

func (p *meshPeer) close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.barred == nil {
		p.barred = ErrClosed
	}
	if p.attempt != nil {
		p.attempt.cancel()
	}
	if p.next != nil {
		_ = p.next.close(nil) //nolint:staticcheck // the program has sent nothing on it
	}
	p.broadcast()
}

// failure is Conn.Err while there has been no session.
func (p *meshPeer) failure() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.barred != nil {
		return p.barred
	}
	return p.lastErr
}

// reported is told of the error that a call on s returns.
func (p *meshPeer) reported(s *session, err error) {
	if s == nil || err == io.EOF { //nolint:errorlint // the end of a stream stays the end
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if reason := s.reason(); reason != nil && errors.Is(err, reason) && s == p.conn.line.session.Load() {
		p.spent.Store(true)
	}
}

// usable returns the session that calls should use, or nil if one must be made.
func (p *meshPeer) usable() *session {
	if s := p.conn.line.session.Load(); s != nil && !p.spent.Load() {
		return s
	}
	return nil
}

func (p *meshPeer) session(lim limit) (*session, error) {
	if s := p.usable(); s != nil {
		return s, nil
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	for mine := p.connect(); ; {
		switch s := p.usable(); {
		case p.barred != nil:
			return nil, p.barred
		case s != nil:
			return s, nil
		case lim.Err() != nil:
			return nil, lim.Err()
		case mine != nil && mine.err != nil:
			return nil, mine.err
		case p.attempt == nil:
			mine = p.connect()
			continue
		}
		changed := p.changed
		p.mu.Unlock()
		select {
		case <-changed:
		case <-lim.Done():
		}
		p.mu.Lock()
	}
}

func (p *meshPeer) startConnecting() {
	if p.usable() == nil {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.connect()
	}
}

// connect sees to it that a session is there or on its way. The caller holds the lock.
func (p *meshPeer) connect() *attempt {
	p.promote()
	if p.attempt != nil || p.barred != nil || p.usable() != nil {
		return p.attempt
	}
	ctx, cancel := p.mesh.node.connectContext(p.mesh.ctx)
	a := &attempt{cancel: cancel}
	p.attempt = a
	p.mesh.tasks.Go(func() {
		defer cancel()
		err := p.redial(ctx)
		p.mu.Lock()
		defer p.mu.Unlock()
		if err != nil {
			p.mesh.node.ledger.fail(Connecting, err)
			a.err = fmt.Errorf("ucp: connect to rank %d: %w: %w", p.rank, ucs.ErrUnreachable, err)
		}
		p.attempt, p.lastErr = nil, a.err
		p.broadcast()
	})
	return a
}

// promote gives the Conn its next session, if that may be. The caller holds the lock.
func (p *meshPeer) promote() {
	if p.next == nil || p.usable() != nil || p.barred != nil {
		return
	}
	if old := p.conn.line.session.Load(); old != nil {
		p.next.inherit(old)
	}
	p.conn.line.session.Store(p.next)
	p.next = nil
	p.spent.Store(false)
	p.broadcast()
}

// takeTurn reports whether the caller's handshake may go on. It may not if another is under
// way, or the pair has a session that works.
func (p *meshPeer) takeTurn() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	latest := p.next
	if latest == nil {
		latest = p.conn.line.session.Load()
	}
	if p.turn || latest != nil && latest.reason() == nil {
		return false
	}
	p.turn = true
	return true
}

// endTurn starts the session of a handshake that has agreed on a transport without error.
func (p *meshPeer) endTurn(h *handshake, transport string, err error) error {
	p.mu.Lock()
	p.turn = false
	if err == nil {
		err = p.barred
	}
	if err == nil {
		earlier := p.next
		p.next = h.start(p.conn, transport)
		if earlier != nil {
			p.next.inherit(earlier)
		}
		p.promote()
	}
	p.mu.Unlock()
	if err == nil {
		h.logConnected()
	}
	return err
}

// When two ranks dial each other the lower wins, because it takes its turn before it dials,
// and the higher only once it has been let in. So the listener says that it lets a dialer
// in, and the dialer that it will go on, before the rounds begin.

func (p *meshPeer) admit(a *arrival) error {
	if !p.takeTurn() {
		a.queue(wire.Note{Kind: wire.Busy})
		return a.flush()
	}
	a.queue(wire.Note{})
	var transport string
	_, err := a.receive()
	if err == nil {
		transport, err = a.choose()
	}
	if err == nil {
		err = a.welcome(transport)
	}
	return p.endTurn(a.handshake, transport, err)
}

func (p *meshPeer) dial(ctx context.Context, address string) error {
	lower := p.mesh.rank < p.rank
	if lower && !p.takeTurn() {
		return errCrossed
	}
	h, err := p.mesh.knock(ctx, address)
	if err != nil && lower {
		return p.endTurn(nil, "", err)
	}
	if err != nil {
		return err
	}
	defer h.close()
	if !lower && !p.takeTurn() {
		return errCrossed
	}
	h.queue(wire.Note{})
	transport, err := h.follow()
	return p.endTurn(h.handshake, transport, err)
}

// redial dials until that works, or the rank's own dial does.
func (p *meshPeer) redial(ctx context.Context) error {
	before := p.conn.line.session.Load()
	address, err := p.mesh.lookup(ctx, p.rank)
	if err != nil {
		return err
	}
	for dials := 0; p.conn.line.session.Load() == before; {
		err := p.dial(ctx, strings.TrimSpace(address))
		if err == nil || errors.Is(err, ucs.ErrInvalid) {
			return err
		}
		pause := firstPause << dials
		if !errors.Is(err, errCrossed) {
			dials++
		}
		if dials == maxDials {
			return err
		}
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(pause):
		}
	}
	return nil
}
