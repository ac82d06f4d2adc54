package ucx

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gouct/gouct/internal/buffers"
	"github.com/gouct/gouct/ucx/internal/wire"
)

// A Conn is paired with one endpoint of a UCX peer. It is a net.Conn, over the
// endpoint's stream. Tagged messages are sent on a Conn and received on its Worker.
type Conn struct {
	worker *Worker
	id     uint64 // by which the peer names it

	// These are set while it connects, and then fixed.
	peerID  uint64
	mode    wire.ErrorMode
	link    *link
	rails   []*rail
	control *net.TCPConn // between a client and a server
	pairing *pairing     // between two worker addresses
	laneKey uint64

	wireups   chan wireup
	lanes     chan *link    // that the peer has dialed with laneKey
	ready     atomic.Bool   // frames may name it
	connected chan struct{} // closed when the peer's queue pairs are ready too

	stream    stream
	asking    atomic.Int32 // requests
	abandoned atomic.Int64 // bytes that finishLater holds
	nextRail  atomic.Uint64
	counters  struct{ read, written atomic.Uint64 }

	ended      context.Context
	end        context.CancelCauseFunc
	closed     atomic.Bool
	released   sync.Once
	releasedAt time.Time

	mu       sync.Mutex
	owned    []func() // closes what the connection holds; nil once that has been done
	arriving map[uint64]*activeMessage
}

var _ net.Conn = (*Conn)(nil)

// newConn is called with the worker's lock.
func (w *Worker) newConn() (*Conn, error) {
	if w.closed {
		return nil, ErrClosed
	}
	c := &Conn{
		worker: w, id: secret(), wireups: make(chan wireup, 4), connected: make(chan struct{}),
		owned: []func(){}, arriving: map[uint64]*activeMessage{},
	}
	if w.config.PeerErrorMode {
		c.mode = wire.ErrorsPeer
	}
	c.stream.wake = newSignal()
	c.ended, c.end = context.WithCancelCause(context.Background())
	w.conns[c.id] = c
	return c, nil
}

// own has release called when the connection lets go of its resources.
func (c *Conn) own(release func()) {
	c.mu.Lock()
	late := c.owned == nil
	if !late {
		c.owned = append(c.owned, release)
	}
	c.mu.Unlock()
	if late {
		release()
	}
}

func (c *Conn) ownLink(l *link) { c.own(func() { l.fail(c.Err()) }) }

// abort ends the connection without a word to the peer.
func (c *Conn) abort(err error) {
	c.end(err)
	c.release()
}

// release frees all that an ended connection holds.
func (c *Conn) release() {
	c.released.Do(func() {
		c.releasedAt = time.Now()
		w := c.worker
		w.mu.Lock()
		delete(w.conns, c.id)
		delete(w.laneKeys, c.laneKey)
		if c.pairing != nil && w.pairs[*c.pairing] == c {
			delete(w.pairs, *c.pairing)
		}
		w.mu.Unlock()
		c.mu.Lock()
		owned := c.owned
		c.owned = nil
		for _, m := range c.arriving {
			m.link.refund(m.cost())
		}
		clear(c.arriving)
		c.mu.Unlock()
		// The control socket must outlive the link. A peer that sees it close, and then gets an
		// answer on the link, takes that for an orderly close.
		for _, release := range slices.Backward(owned) {
			release()
		}
		w.retry(errEarly)
	})
}

func (c *Conn) usable(ctx context.Context) error {
	if err := c.Err(); err != nil {
		return err
	}
	return ctx.Err()
}

// Err returns why the connection has ended, or nil.
func (c *Conn) Err() error {
	if c.ended.Err() == nil {
		return nil
	}
	return context.Cause(c.ended)
}

// Done returns a channel that is closed when the connection has ended.
func (c *Conn) Done() <-chan struct{} { return c.ended.Done() }

// Flush returns once the peer has taken in all that was sent or put before it.
func (c *Conn) Flush(ctx context.Context) error {
	if err := c.lock(ctx); err != nil {
		return err
	}
	c.link.out.mu.Unlock()
	return c.link.flush(ctx, c)
}

// Close interrupts the connection's calls, and waits until the peer has taken in all
// that was sent. It returns an error if the peer fails first, or takes longer than
// Config.CloseTimeout. Closing a connection that has ended already succeeds.
func (c *Conn) Close() error {
	if c.closed.Swap(true) {
		return nil
	}
	c.end(ErrClosed)
	if !c.ready.Load() {
		c.release()
		return nil
	}
	c.takeUnread(func(q *buffers.Queue) { *q = buffers.Queue{} })
	c.stream.readDeadline.set(time.Time{})
	c.stream.writeDeadline.set(time.Time{})
	if !errors.Is(c.Err(), ErrClosed) {
		return nil
	}
	timeout := c.worker.config.CloseTimeout
	ctx, cancel := context.WithTimeout(c.worker.ctx, timeout)
	defer cancel()
	if err := c.link.flush(ctx, nil); err != nil {
		c.release()
		if errors.Is(err, ErrPeerClosed) || c.link.out.confirmed() {
			return nil
		}
		return fmt.Errorf("closing before the peer had confirmed all that was sent: %w", err)
	}
	if c.control != nil {
		c.hangUp()
	} else {
		c.link.finish()
		c.linger(timeout)
	}
	return nil
}

// linger lets the peer be the one to close the sockets. UCX takes their closing for
// a failure, and then drops the stream data that its program has yet to read.
func (c *Conn) linger(limit time.Duration) {
	timer := time.AfterFunc(limit, c.release)
	c.own(func() { timer.Stop() })
}

// LocalAddr returns our end of the socket that carries messages.
func (c *Conn) LocalAddr() net.Addr { return c.link.local }

// RemoteAddr returns the peer's end of that socket.
func (c *Conn) RemoteAddr() net.Addr { return c.link.remote }

// Path lists the connection's transports and devices, as in "tcp rc_mlx5/mlx5_0:1".
func (c *Conn) Path() string {
	names := []string{"tcp"}
	for _, r := range c.rails {
		names = append(names, r.String())
	}
	return strings.Join(names, " ")
}

// Counters count the bytes that this side has read and written by RDMA. The peer's RDMA
// accesses do not involve this side's CPU, and so cannot be counted.
type Counters struct{ RDMARead, RDMAWritten uint64 }

// Counters returns the connection's counts so far.
func (c *Conn) Counters() Counters {
	return Counters{c.counters.read.Load(), c.counters.written.Load()}
}
