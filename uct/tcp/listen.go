package tcp

import (
	"context"
	"errors"
	"net"
	"sync"
	"time"

	"github.com/gouct/gouct/internal/netio/accept"
)

// A switchboard makes an interface's connections, on goroutines of its own, and
// leaves them for the worker to pick up.
type switchboard struct {
	domain    *domain
	id        uint64
	keepalive keepalive
	arrivals  *arrivals
	buffers   *bufferPool

	ctx       context.Context
	stop      context.CancelFunc
	running   sync.WaitGroup
	listeners []net.Listener
	pairings  sync.Map // by endpoint number
}

func (b *switchboard) start(listeners []net.Listener) {
	b.ctx, b.stop = context.WithCancel(context.Background())
	b.listeners = listeners
	for _, l := range listeners {
		b.running.Go(func() { accept.Loop(b.ctx, l, b.answer, nil) })
	}
}

func (b *switchboard) close() (err error) {
	b.stop()
	for _, l := range b.listeners {
		err = errors.Join(err, l.Close())
	}
	b.running.Wait()
	return err
}

func sleep(ctx context.Context, d time.Duration) {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
}

// closeWith closes conn when ctx ends, or at the latest when the result is called.
func closeWith(ctx context.Context, conn net.Conn) (closeNow func()) {
	stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
	return func() {
		stop()
		_ = conn.Close() // a handshake that succeeded has its own descriptor by now
	}
}

// hearStranger reads the first greeting, or gives up on a silent connection.
func (b *switchboard) hearStranger(conn net.Conn) (greeting, error) {
	if err := conn.SetDeadline(time.Now().Add(b.keepalive.patience())); err != nil {
		return greeting{}, err
	}
	g, err := readGreeting(conn)
	if err != nil {
		return g, err
	}
	return g, errors.Join(conn.SetDeadline(time.Time{}), b.keepalive.limitHandshake(conn))
}

// answer runs the listener's side of a handshake. Failures are the dialer's to
// report: here they cost only the connection.
func (b *switchboard) answer(ctx context.Context, conn net.Conn, heard func()) {
	defer closeWith(ctx, conn)()
	theirs, err := b.hearStranger(conn)
	heard()
	mine := greeting{to: theirs.from, from: theirs.to}
	switch {
	case errors.Is(err, errVersion): // answered, so that the dialer can say so
		_ = mine.say(conn, verdictWelcome)
	case err != nil || theirs.verdict != verdictAsk:
	case theirs.to.id != b.id:
		_ = greeting{}.say(conn, verdictStranger)
	case theirs.to.endpoint == 0:
		b.admit(conn, mine)
	default:
		if p, ok := b.pairings.Load(theirs.to.endpoint); ok {
			p.(*pairing).answer(conn, theirs)
		} else {
			_ = greeting{}.say(conn, verdictNoEndpoint)
		}
	}
}

// offer welcomes a dialer that has the choice, and waits to be chosen.
func (b *switchboard) offer(conn net.Conn, mine greeting) error {
	if err := mine.say(conn, verdictWelcome); err != nil {
		return err
	}
	choice, err := readGreeting(conn)
	if err != nil {
		return err
	}
	return choice.expect(verdictChosen, mine)
}

// admit takes a connection to the interface itself.
func (b *switchboard) admit(conn net.Conn, mine greeting) {
	if b.offer(conn, mine) != nil {
		return
	}
	if sock, err := takeSocket(conn); err == nil {
		out := newOutbox(b.buffers)
		out.start(sock)
		b.arrivals.add(arrival{out: out})
	}
}
