package tcp

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/gouct/gouct/internal/netio/accept"
	"github.com/gouct/gouct/internal/netio/stagger"
	"github.com/gouct/gouct/ucs"
)

// A pairing finds the one connection of an endpoint, among those that it dials
// and those that its peer does. It belongs to the switchboard's goroutines.
type pairing struct {
	board  *switchboard
	stream *stream // only handed back to the worker
	out    *outbox

	ctx  context.Context // ends once the matter is settled
	stop context.CancelFunc
	// known is closed by Connect, after it has set mine.to.
	known chan struct{}
	mine  greeting

	mu       sync.Mutex
	settled  bool
	attempts int // under way; the last to fail reports all failures
	failures []error
}

func (b *switchboard) newPairing(number uint64, s *stream) *pairing {
	p := &pairing{board: b, stream: s, out: s.out, known: make(chan struct{})}
	p.mine = greeting{from: name{b.id, number}}
	p.ctx, p.stop = context.WithCancel(b.ctx)
	b.pairings.Store(number, p)
	return p
}

// abandon ends the search. After it the pairing starts no outbox.
func (p *pairing) abandon() {
	p.board.pairings.Delete(p.mine.from.endpoint)
	p.mu.Lock()
	defer p.mu.Unlock()
	p.settled = true
	p.stop()
}

// firstDial is how long one of two endpoints leaves the dialing to the other, so
// that they seldom make a connection only to drop it.
const firstDial = 5 * time.Millisecond

// connect starts the search.
func (p *pairing) connect(peer name, routes []netip.AddrPort) {
	p.mine.to, p.attempts = peer, 1
	close(p.known)
	p.board.running.Go(func() { p.end(p.search(routes)) })
}

func (p *pairing) search(routes []netip.AddrPort) error {
	switch {
	case len(routes) == 0:
		sleep(p.ctx, p.board.keepalive.patience())
		return errors.New("it cannot be dialed from here, and did not dial in time")
	case p.mine.to.endpoint == 0 || len(p.board.listeners) == 0:
		p.dialAll(routes)
	case p.chooses(): // which as the listener saves a greeting
		sleep(p.ctx, firstDial)
		p.dialAll(routes)
	default:
		p.dialAll(routes)
		sleep(p.ctx, 2*firstDial) // the peer may yet get through
	}
	return nil
}

// chooses reports whether this side says which connection is kept.
func (p *pairing) chooses() bool { return p.mine.to.endpoint == 0 || p.mine.from.before(p.mine.to) }

func (p *pairing) begin() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.attempts++
}

func (p *pairing) end(err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if err != nil && !p.settled && len(p.failures) <= maxCandidates {
		p.failures = append(p.failures, err)
	}
	p.attempts--
	if p.attempts == 0 {
		p.settle(fmt.Errorf("%w: %w: %w", ucs.ErrPeerFailed, ucs.ErrUnreachable, errors.Join(p.failures...)))
	}
}

// settle tells the worker the outcome, once. The caller holds the lock.
func (p *pairing) settle(err error) {
	if !p.settled {
		p.settled, p.failures = true, nil
		p.board.arrivals.add(arrival{stream: p.stream, err: err})
		p.stop()
	}
}

func (p *pairing) dialAll(routes []netip.AddrPort) {
	stagger.Start(p.ctx, routes, func(route netip.AddrPort, next func()) {
		p.begin()
		p.board.running.Go(func() {
			defer next()
			if err := accept.Redial(func() error { return p.dial(route) }); err != nil {
				p.end(fmt.Errorf("tried %v: %w", route, err))
			} else {
				p.end(nil)
			}
		})
	})
}

func (p *pairing) dial(route netip.AddrPort) error {
	ctx, cancel := context.WithTimeout(p.ctx, p.board.keepalive.patience())
	defer cancel()
	conn, err := p.board.domain.config.dial(ctx, route)
	if err != nil {
		return err
	}
	defer closeWith(p.ctx, conn)()
	if err := errors.Join(p.board.keepalive.limitHandshake(conn), p.mine.say(conn, verdictAsk)); err != nil {
		return err
	}
	theirs, err := readGreeting(conn)
	if err != nil {
		return err
	}
	want := verdictChosen
	if p.chooses() {
		want = verdictWelcome
	}
	if err := theirs.expect(want, p.mine); err != nil {
		return err
	}
	return p.keep(conn)
}

// answer takes a connection that was dialed for this endpoint, and goes on with it
// once Connect has said who the peer is.
func (p *pairing) answer(conn net.Conn, theirs greeting) {
	select {
	case <-p.known:
	case <-p.ctx.Done():
	}
	if p.ctx.Err() != nil || theirs.from != p.mine.to {
		_ = greeting{}.say(conn, verdictTaken)
		return
	}
	defer closeWith(p.ctx, conn)()
	p.begin()
	var err error
	if !p.chooses() {
		err = p.board.offer(conn, p.mine)
	}
	if err == nil {
		err = p.keep(conn)
	}
	p.end(err)
}

// keep starts to use a connection, unless the search is over.
func (p *pairing) keep(conn net.Conn) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.settled {
		return nil
	}
	if p.chooses() {
		if err := p.mine.say(conn, verdictChosen); err != nil {
			return err
		}
	}
	sock, err := takeSocket(conn)
	if err != nil {
		return err
	}
	p.out.start(sock)
	p.settle(nil)
	return nil
}
