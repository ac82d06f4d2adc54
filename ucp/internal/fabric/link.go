package fabric

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/gouct/gouct/internal/buffers"
	"github.com/gouct/gouct/ucp/core"
	"github.com/gouct/gouct/ucp/internal/link"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// A Link is a link.Link over one endpoint of a device.
//
// A device does not tell a peer that has exited from one that cannot be reached, and
// takes seconds to report either. So the link keeps the handshake's socket, which the
// peer's kernel closes when its process ends.
type Link struct {
	worker   *worker
	waiters  [2]*waiter // by direction
	woken    [2]atomic.Bool
	readable atomic.Bool

	socket  link.Link
	watcher chan struct{} // closed when watch has returned; nil until Start

	// The rest is under the worker's lock.
	ep     *core.Endpoint
	ending core.Request
	lost   error // why the endpoint has ended
	end    error // what Read returns after the last byte, once that is known

	unsent  buffers.Queue // what the endpoint could not take at once
	sending core.Request  // of the front of unsent
	flush   ucs.Completion
	// Counts of bytes: all that were written, those that the flush under way covers,
	// and those that the peer's device is known to have.
	written, flushing, delivered int64
}

var _ link.Link = (*Link)(nil)

const (
	// maxUnsent bounds what a link holds for a peer that takes nothing.
	maxUnsent = 128 << 10
	// socketGrace is how long after a failure of the endpoint the socket may still show
	// that the peer has only closed.
	socketGrace = 100 * time.Millisecond
)

var errPeerGone = fmt.Errorf("the peer has closed the link: %w", syscall.EPIPE)

// newLink returns an unconnected link on the named device, and the offer for its peer.
func newLink(t *transport, name string, socket link.Link) (*Link, []byte, error) {
	d, err := t.acquire(name)
	if err != nil {
		return nil, nil, err
	}
	w := d.seat()
	l := &Link{worker: w, socket: socket, waiters: [2]*waiter{w.newWaiter(), w.newWaiter()}}
	l.ending.Done, l.sending.Done, l.flush.Done = l.ended, l.sent, l.flushed

	w.mu.Lock()
	l.ep = w.core.NewEndpoint(core.EndpointConfig{OnStream: l.arrived})
	offer, err := l.ep.Offer(t.Name())
	if err == nil {
		err = l.ep.Watch(&l.ending)
	}
	w.unlock()
	if err != nil {
		return nil, nil, errors.Join(err, l.Close(false))
	}
	return l, offer, nil
}

// connect readies the link to receive from the one that made offer. It sends nothing.
func (l *Link) connect(offer []byte) error {
	l.worker.mu.Lock()
	defer l.worker.unlock()
	return l.ep.Connect(offer)
}

// Device returns the device that the link runs on.
func (l *Link) Device() uct.Device { return l.worker.device.domain.Device() }

// Start gives the link the socket that was passed to Connect. Nothing more is written
// on it.
func (l *Link) Start() {
	l.worker.mu.Lock()
	defer l.worker.unlock()
	l.watcher = make(chan struct{})
	go l.watch()
	if l.lost != nil {
		l.end = nil
		l.consultSocket()
	}
}

// watch ends the link when the socket ends, or when it is woken.
func (l *Link) watch() {
	defer close(l.watcher)
	var err error
	var b [1]byte
	ended := func() bool {
		var n int
		if n, err = l.socket.Read(b[:]); n > 0 {
			err = fmt.Errorf("%w: the peer wrote on the socket after the handshake", ucs.ErrProtocol)
		}
		return err != nil
	}
	for err == nil && !l.hasEnded() {
		l.socket.Sleep(link.In, ended)
	}
	if err == nil {
		ended()
	}

	l.worker.mu.Lock()
	defer l.worker.unlock()
	l.end = cmp.Or(err, l.lost)
	l.confirm() // what the peer did get
	l.ep.Lose(l.end)
	l.notifyBoth()
}

func (l *Link) hasEnded() bool {
	l.worker.mu.Lock()
	defer l.worker.mu.Unlock()
	return l.lost != nil
}

// ended takes the news that the endpoint has ended, after its last bytes.
func (l *Link) ended(r *core.Request) {
	l.lost = r.Err()
	switch {
	case l.watcher == nil:
		l.end = l.lost
	case l.end == nil && !errors.Is(l.lost, ucs.ErrCanceled):
		l.consultSocket()
	}
	l.notifyBoth()
}

func (l *Link) consultSocket() { time.AfterFunc(socketGrace, func() { l.socket.Wake(link.In) }) }

func (l *Link) notifyBoth() {
	l.arrived()
	l.waiters[link.Out].notify()
}

func (l *Link) arrived() {
	l.readable.Store(true)
	l.waiters[link.In].notify()
}

// Read implements link.Link.
func (l *Link) Read(p []byte) (int, error) {
	w := l.worker
	w.mu.Lock()
	defer w.unlock()
	if l.ep.Unread() == 0 {
		w.core.Progress()
	}
	n, err := l.ep.TryRead(p)
	if err != nil {
		err = l.end
	}
	l.readable.Store(l.ep.Unread() > 0 || l.lost != nil && l.end != nil)
	return n, err
}

// Readable implements link.Link.
func (l *Link) Readable() bool {
	if !l.readable.Load() {
		l.worker.poll()
	}
	return l.readable.Load()
}

// writeError returns why the peer takes no more, once that is known.
func (l *Link) writeError() error {
	if errors.Is(l.end, io.EOF) {
		return errPeerGone
	}
	return l.end
}

// Room implements link.Link.
func (l *Link) Room(want int) (int, error) {
	w := l.worker
	w.mu.Lock()
	if maxUnsent-l.unsent.Len() >= min(want, maxUnsent) {
		defer w.mu.Unlock()
	} else {
		defer w.unlock()
		w.core.Progress()
	}
	if err := l.writeError(); err != nil {
		return 0, err
	}
	return maxUnsent - l.unsent.Len(), nil
}

// Write implements link.Link.
func (l *Link) Write(head, body []byte) error {
	l.worker.mu.Lock()
	defer l.worker.unlock()
	if err := l.writeError(); err != nil {
		return err
	}
	l.written += int64(len(head) + len(body))
	sent := 0
	if l.unsent.Len() == 0 {
		sent = l.ep.TryWrite(head, body)
	}
	l.unsent.Append(head[min(sent, len(head)):])
	l.unsent.Append(body[max(sent-len(head), 0):])
	l.sendUnsent()
	return nil
}

func (l *Link) sendUnsent() {
	if l.unsent.Len() > 0 && !l.sending.Pending() {
		_ = l.ep.Write(l.unsent.Front(), &l.sending) // ended reports a failure
	}
}

func (l *Link) sent(r *core.Request) {
	if r.Err() == nil {
		l.unsent.Discard(r.Len())
		r.Release()
		l.sendUnsent()
		l.waiters[link.Out].notify()
	}
}

// confirm asks the device to report when the peer has what has been posted.
func (l *Link) confirm() {
	posted := l.written - int64(l.unsent.Len())
	if endpoint := l.ep.Link(); endpoint != nil && posted > l.flushing && l.flush.Pending() == 0 {
		l.flushing = posted
		_ = endpoint.Flush(uct.FlushLocal, &l.flush) // ended reports a failure
	}
}

func (l *Link) flushed(err error) {
	if err == nil {
		l.delivered = l.flushing
		l.waiters[link.Out].notify()
	}
}

// Pending implements link.Link. Bytes are pending until the peer's device has
// acknowledged them.
func (l *Link) Pending() (int, error) {
	w := l.worker
	w.mu.Lock()
	defer w.unlock()
	if l.delivered < l.written {
		l.confirm()
		w.core.Progress()
	}
	// A peer may read the last bytes and close before their acknowledgement is in. As
	// on a socket, the write that it has outrun is not the one that fails.
	if l.delivered == l.written || errors.Is(l.end, io.EOF) && l.unsent.Len() == 0 {
		return 0, nil
	}
	return int(l.written - l.delivered), l.writeError()
}

// Undelivered implements link.Link.
func (l *Link) Undelivered() int {
	l.worker.mu.Lock()
	defer l.worker.mu.Unlock()
	return int(l.written - l.delivered)
}

// Check implements link.Link. The transport's keepalive looks for a silent peer, and
// an empty link holds no buffer.
func (l *Link) Check() (again bool, err error) { return false, nil }

// Sleep implements link.Link.
func (l *Link) Sleep(d link.Direction, try func() bool) {
	for t := l.waiters[d]; ; t.wait() {
		t.forget()
		if try() || l.woken[d].Swap(false) {
			return
		}
	}
}

// Wake implements link.Link.
func (l *Link) Wake(d link.Direction) {
	l.woken[d].Store(true)
	l.waiters[d].notify()
}

// Traits implements link.Link.
func (l *Link) Traits() link.Traits { return link.Traits{} }

// Close implements link.Link. Before Start it leaves the socket alone.
func (l *Link) Close(orderly bool) (err error) {
	w := l.worker
	if l.watcher != nil {
		// The socket goes first, so that the peer takes no closing for a failure.
		w.mu.Lock()
		l.lost = cmp.Or(l.lost, ucs.ErrClosed)
		w.mu.Unlock()
		l.socket.Wake(link.In)
		<-l.watcher
		err = l.socket.Close(orderly)
	}
	w.mu.Lock()
	l.ep.Close()
	w.unlock()
	w.links.Add(-1)
	return errors.Join(err, w.device.transport.node.release(w.device))
}
