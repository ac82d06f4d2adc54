package ucx

import (
	"context"
	"errors"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/netio/rawio"
	"github.com/gouct/gouct/internal/wait"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/ucx/internal/wire"
)

// A link is one socket of UCX's tcp transport. A Conn sends on one link, but UCX
// may send on any number, and before any Conn exists, so every link accepts every
// frame.
//
// Reading and writing never block, and any goroutine may do them. A call that waits
// does so itself for a moment, which spares it a hand-over from another goroutine.
// The link's own goroutine does the rest.
type link struct {
	worker        *Worker
	socket        rawio.Socket
	port          *port
	local, remote net.Addr
	greeting      *wire.Greeting       // if the peer dialed our interface
	conn          atomic.Pointer[Conn] // that sends on the link, and ends with it
	maxFrame      atomic.Int64         // that the peer is known to take

	in       inbox
	batching batching
	out      outbox
	active   activeQueue
	held     atomic.Int64 // bytes that the link has delivered and the program not taken

	unfinished map[*message]struct{} // kept, but with data still to come; under worker.mu

	wake     signal // for the link's goroutine
	watched  atomic.Uint32
	sleepers atomic.Int32
	polling  atomic.Bool  // a call is polling
	polled   atomic.Bool  // one has, since the link's goroutine last looked
	spinner  wait.Spinner // belongs to that call

	failure atomic.Pointer[error]
	gone    chan struct{} // closed after the socket
}

// UCX does not check a frame against its receive buffer, whose size is a setting
// that a version 1 address does not show. So frames to such a peer start short, and
// grow to the longest that it has sent, since UCX takes whatever it sends.
const (
	shortFrame = 1 << 10
	longFrame  = 64 << 10
)

// A signal wakes one goroutine, to look again at what it is waiting for. Waking
// it for nothing does no harm.
type signal chan struct{}

func newSignal() signal { return make(signal, 1) }

var signals = sync.Pool{New: func() any { return newSignal() }}

func (s signal) raise() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// newLink takes conn's socket over. The caller must call run.
func (w *Worker) newLink(conn net.Conn, p *port) (*link, error) {
	s, err := takeSocket(conn)
	if err != nil {
		return nil, err
	}
	l := &link{worker: w, socket: s, port: p, local: conn.LocalAddr(), remote: conn.RemoteAddr(), wake: newSignal(), gone: make(chan struct{})}
	l.maxFrame.Store(shortFrame)
	l.active.wake = newSignal()
	if err := w.watcher.add(l); err != nil {
		return nil, errors.Join(err, unix.Close(int(s)))
	}
	return l, nil
}

// fail ends the link, soon. It may be called under any lock.
func (l *link) fail(err error) {
	l.failure.CompareAndSwap(nil, &err)
	l.wake.raise()
}

func (l *link) err() error {
	if err := l.failure.Load(); err != nil {
		return *err
	}
	return nil
}

// progress reads and writes what it can, and reports whether any byte moved.
func (l *link) progress() bool {
	moved := false
	if l.in.mu.TryLock() {
		moved = l.receive()
		l.in.mu.Unlock()
	}
	return l.push() || moved
}

// watch leaves the link to its goroutine.
func (l *link) watch() {
	l.worker.watcher.watch(l, l.in.stall() == flowing, l.unsent())
}

// handOver is how long the link's goroutine leaves the socket to calls that have
// been polling it. A peer's request may wait that long when such calls stop.
const handOver = time.Millisecond

func (l *link) run() {
	w := l.worker
	stop := context.AfterFunc(w.ctx, func() { l.fail(ErrClosed) })
	defer stop()
	timer := time.NewTimer(handOver)
	defer timer.Stop()
	var spinner wait.Spinner
	pollOnce := func() bool { return l.polling.Load() || l.err() != nil || l.progress() }
	for timedOut := false; l.err() == nil; {
		l.in.mu.Lock()
		moved := l.receive()
		served := l.in.served
		l.in.served = false
		batches := l.adjustBatching(timedOut && !moved)
		timedOut = false
		l.in.mu.Unlock()
		moved = l.push() || moved

		switch {
		case l.polling.Load() || l.polled.Swap(false) && !served && !l.awaited():
			timer.Reset(handOver)
		case moved && !served, served && spinner.Spin(pollOnce):
			continue
		case l.in.stall() != flowing:
			timer.Reset(l.checkStall())
			l.watch()
		case batches:
			timer.Reset(handOver)
			l.watch()
		default:
			timer.Stop()
			l.watch()
		}
		select {
		case <-l.wake:
		case <-timer.C:
			timedOut = true
		}
	}
	l.tearDown()
}

// awaited reports whether a sleeping goroutine may be waiting for the link.
func (l *link) awaited() bool { return l.sleepers.Load() > 0 || l.worker.receivers.Load() > 0 }

// poll makes progress until ready returns true or polling stops paying.
func (l *link) poll(ctx context.Context, ready func() bool) {
	if l.batching.wanted() || !l.polling.CompareAndSwap(false, true) {
		return
	}
	over := func() bool { return ready() || ctx.Err() != nil || l.err() != nil || l.batching.wanted() }
	for !over() && l.spinner.Spin(func() bool { return l.progress() || over() }) {
	}
	l.polled.Store(true)
	l.polling.Store(false)
	if l.batching.on() {
		l.wake.raise() // this call may have read what the link's goroutine now waits for
	}
	if l.awaited() || l.unsent() {
		l.watch()
	}
}

// await waits until ready returns true, which whoever makes it so announces on wake.
// It gives up when ctx ends, when the link does, or when c does, unless c is nil.
func (l *link) await(ctx context.Context, c *Conn, wake signal, ready func() bool) error {
	if ready() {
		return nil
	}
	l.poll(ctx, ready)
	if ready() {
		return nil
	}
	l.sleepers.Add(1)
	defer l.sleepers.Add(-1)
	if !l.polling.Load() {
		l.watch()
	}
	var ended <-chan struct{}
	if c != nil {
		ended = c.ended.Done()
	}
	for {
		var err error
		select {
		case <-wake:
		case <-ctx.Done():
			err = ctx.Err()
		case <-ended:
			err = c.Err()
		case <-l.gone:
			err = l.err()
			if c != nil {
				err = c.Err() // which may have ended first, and for a better reason
			}
		}
		if ready() {
			return nil
		} else if err != nil {
			return err
		}
	}
}

func (l *link) tearDown() {
	w, err := l.worker, l.err()
	l.in.mu.Lock()
	l.in.release()
	l.setStall(flowing)
	l.in.mu.Unlock()
	l.out.mu.Lock()
	l.out.write(l.socket) // last answers, if there is room
	l.out.discard(err)
	l.out.mu.Unlock()
	w.watcher.remove(l)

	w.latest.CompareAndSwap(l, nil)
	w.dropUnfinished(l)
	if c := l.conn.Load(); c != nil {
		c.end(err)
		c.release()
	}
	close(l.gone)
	if !errors.Is(err, ErrClosed) && !errors.Is(err, ucs.ErrPeerFailed) {
		w.config.Logger.Warn("ucx: cut a peer off", "peer", l.remote, "error", err)
	}
}
