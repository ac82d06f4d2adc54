package tcp

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/gouct/gouct/internal/stagger"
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
	p.mine = greeting{from: name{b.id, number}, heartbeat: b.keepalive.interval}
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

// connect starts the search: on attached if that is set, else by dialing routes.
func (p *pairing) connect(peer name, routes []netip.AddrPort, attached net.Conn) {
	p.mine.to, p.attempts = peer, 1
	close(p.known)
	p.board.running.Go(func() {
		switch {
		case attached != nil:
			p.end(p.adopt(attached))
		case len(routes) == 0:
			sleep(p.ctx, p.board.keepalive.patience())
			p.end(errors.New("it cannot be dialed from here, and did not dial in time"))
		default:
			p.dialAll(routes)
			p.end(nil)
		}
	})
}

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
	if p.attempts--; p.attempts == 0 {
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
			if err := p.dial(route); err != nil {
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
	if err := p.say(conn, verdictAsk); err != nil {
		return err
	}
	for {
		theirs, err := p.board.hear(conn)
		if err != nil {
			return err
		}
		if theirs.verdict == verdictWait {
			continue
		}
		if err := theirs.expect(verdictWelcome, p.mine); err != nil {
			return err
		}
		return p.agree(conn, theirs)
	}
}

// adopt runs the handshake on a connection that neither side dialed for it.
func (p *pairing) adopt(conn net.Conn) error {
	defer closeWith(p.ctx, conn)()
	if err := errors.Join(conn.SetDeadline(time.Time{}), p.say(conn, verdictWelcome)); err != nil {
		return err
	}
	theirs, err := p.board.hear(conn)
	if err == nil {
		err = theirs.expect(verdictWelcome, p.mine)
	}
	if err != nil {
		return err
	}
	return p.agree(conn, theirs)
}

// answer takes a connection that was dialed for this endpoint, and welcomes it
// once Connect has said who the peer is.
func (p *pairing) answer(conn net.Conn, theirs greeting) {
	for waiting := true; waiting; {
		select {
		case <-p.known:
			waiting = false
		case <-p.ctx.Done():
			waiting = false
		case <-time.After(minInterval):
			if conn.SetDeadline(time.Now().Add(p.board.keepalive.patience())) != nil || (greeting{verdict: verdictWait}).write(conn) != nil {
				return
			}
		}
	}
	if p.ctx.Err() != nil || theirs.from != p.mine.to {
		_ = greeting{verdict: verdictTaken}.write(conn)
		return
	}
	defer closeWith(p.ctx, conn)()
	p.begin()
	err := p.say(conn, verdictWelcome)
	if err == nil {
		err = p.agree(conn, theirs)
	}
	p.end(err)
}

func (p *pairing) say(conn net.Conn, v verdict) error {
	g := p.mine
	g.verdict = v
	return g.write(conn)
}

// agree keeps a welcomed connection if it is the first that the choosing side
// comes to.
func (p *pairing) agree(conn net.Conn, theirs greeting) error {
	chooses := p.mine.to.endpoint == 0 || p.mine.from.before(p.mine.to)
	if !chooses {
		choice, err := p.board.hear(conn)
		if err == nil {
			err = choice.expect(verdictChosen, p.mine)
		}
		if err != nil {
			return err
		}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.settled {
		return nil
	}
	if chooses {
		if err := p.say(conn, verdictChosen); err != nil {
			return err
		}
	}
	sock, err := takeSocket(conn)
	if err != nil {
		return err
	}
	p.out.start(sock, theirs.heartbeat)
	p.settle(nil)
	return nil
}
