package fabric

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync/atomic"
	"syscall"

	"github.com/gouct/gouct/internal/buffers"
	"github.com/gouct/gouct/ucp/core"
	"github.com/gouct/gouct/ucp/internal/link"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// A Link is a link.Link over one endpoint of a device. See detour for what it does with
// the socket of its handshake.
type Link struct {
	worker   *worker
	waiters  [2]*waiter // by direction
	woken    [2]atomic.Bool
	readable atomic.Bool

	socket  link.Link
	watcher watcher
	started bool
	detour  detour

	// The rest is under the worker's lock.
	ep     *core.Endpoint
	ending core.Request
	lost   error // why the endpoint has ended
	end    error // what Read returns after the last byte, once that is known

	unsent      buffers.Queue // what the endpoint could not take at once
	retractable int           // the length of the last write, if it went there whole
	retracting  bool
	sending     core.Request // of the front of unsent
	flush       ucs.Completion
	// Counts of bytes: all that were written, those that the flush under way covers,
	// and those that the peer's device is known to have.
	written, flushing, delivered int64

	byRing atomic.Uint64 // at the last look
}

var _ link.Link = (*Link)(nil)

const (
	// minRoom is what an empty link must have room for.
	minRoom = 1 << 10
	// maxKept is how much a link keeps for a detour before it asks what has been delivered.
	maxKept = 128 << 10
)

var errPeerGone = fmt.Errorf("the peer has closed the link: %w", syscall.EPIPE)

// newLink returns an unconnected link on the named device.
func newLink(t *transport, name string, socket link.Link) (*Link, error) {
	d, err := t.acquire(name, true)
	if err != nil {
		return nil, err
	}
	w := d.seat()
	l := &Link{worker: w, socket: socket, waiters: [2]*waiter{w.newWaiter(), w.newWaiter()}}
	l.ending.Done, l.sending.Done, l.flush.Done = l.ended, l.sent, l.flushed
	w.mu.Lock()
	defer w.mu.Unlock()
	l.ep = w.core.NewEndpoint(core.EndpointConfig{OnStream: l.arrived, WholePackets: true, MaxSendQueue: shortQueue})
	_ = l.ep.Watch(&l.ending) // fails only on a closed worker
	return l, nil
}

// offer returns the bytes for the other end's answer.
func (l *Link) offer() (offer []byte, err error) {
	l.worker.administer(func() { offer, err = l.ep.Offer(l.worker.device.transport.Name()) })
	return offer, err
}

// answer readies the link to receive from the one that made offer, and returns the bytes
// for its connect.
func (l *Link) answer(ctx context.Context, offer []byte) (answer []byte, err error) {
	if err := l.worker.device.domain.Resolve(ctx, core.AddressOf(offer)); err != nil {
		return nil, err
	}
	l.worker.administer(func() { answer, err = l.ep.Answer(l.worker.device.transport.Name(), offer) })
	return answer, err
}

func (l *Link) connect(ctx context.Context, answer []byte) (err error) {
	if err := l.worker.device.domain.Resolve(ctx, core.AddressOf(answer)); err != nil {
		return err
	}
	l.worker.administer(func() { err = l.ep.Connect(answer) })
	return err
}

// Device returns the device that the link runs on.
func (l *Link) Device() uct.Device { return l.worker.device.domain.Device() }

// ByRing returns how many packets have come through an eager ring.
func (l *Link) ByRing() uint64 {
	if l.worker.mu.TryLock() { // a busy worker is not waited for
		l.byRing.Store(l.ep.Counters().ByRing)
		l.worker.mu.Unlock()
	}
	return l.byRing.Load()
}

// ended takes the news that the endpoint has ended, after its last bytes.
func (l *Link) ended(r *core.Request) {
	l.lost = r.Err()
	switch {
	case !l.started:
		l.end = l.lost
	case l.end == nil && !errors.Is(l.lost, ucs.ErrCanceled):
		l.consultSocket()
	}
	l.notifyBoth()
}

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
	detoured := l.detour.taken[link.In].Load()
	if !detoured || l.readable.Load() {
		if n, err := l.readEndpoint(p); n > 0 || !detoured {
			return n, err
		}
	}
	return l.socket.Read(p)
}

func (l *Link) readEndpoint(p []byte) (int, error) {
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
	if l.detour.taken[link.In].Load() {
		return l.readable.Load() || l.socket.Readable()
	}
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

// Room implements link.Link. It offers one packet at a time, so that a write which has to
// wait does so whole, and can be retracted.
func (l *Link) Room(want int) (int, error) {
	if l.detour.taken[link.Out].Load() {
		return l.socket.Room(want)
	}
	w := l.worker
	w.mu.Lock()
	if l.unsent.Len() == 0 {
		defer w.mu.Unlock()
	} else {
		defer w.unlock()
		w.core.Progress()
	}
	if err := l.writeError(); err != nil || l.unsent.Len() > 0 {
		return 0, err
	}
	return max(l.ep.PacketSize(), minRoom), nil
}

// Write implements link.Link.
func (l *Link) Write(head, body []byte) error {
	l.worker.mu.Lock()
	defer l.worker.unlock()
	if err := l.writeError(); err != nil {
		return err
	}
	if l.detour.taken[link.Out].Load() {
		return l.socket.Write(head, body)
	}
	l.written += int64(len(head) + len(body))
	if kept := &l.detour.kept; l.detour.allowed {
		kept.Append(head)
		kept.Append(body)
	}
	sent := 0
	if l.unsent.Len() == 0 {
		sent = l.ep.TryWrite(head, body)
	}
	l.retractable = 0
	if sent == 0 && l.unsent.Len() == 0 {
		l.retractable = len(head) + len(body)
		l.unsent.Space(l.retractable) // so that it is one slice, and one packet
	}
	l.unsent.Append(head[min(sent, len(head)):])
	l.unsent.Append(body[max(sent-len(head), 0):])
	l.sendUnsent()
	if l.detour.kept.Len() > maxKept {
		l.confirm()
	}
	return nil
}

func (l *Link) sendUnsent() {
	if l.unsent.Len() > 0 && !l.sending.Pending() {
		_ = l.ep.Write(l.unsent.Front(), &l.sending) // ended reports a failure
	}
}

func (l *Link) sent(r *core.Request) {
	if r.Err() == nil || l.ep.Err() == nil { // or it was canceled, perhaps half way
		l.unsent.Discard(r.Len())
		if l.retracting && l.unsent.Len() == l.retractable {
			return
		}
		r.Release()
		l.sendUnsent()
		l.waiters[link.Out].notify()
	}
}

// Retract implements link.Retractor.
func (l *Link) Retract() int {
	w := l.worker
	w.mu.Lock()
	defer w.unlock()
	n := l.retractable
	if n == 0 || l.unsent.Len() != n || l.lost != nil {
		return 0
	}
	l.retracting = true
	l.sending.Cancel()
	w.core.Progress() // which calls sent
	l.retracting = false
	if l.unsent.Len() != n || l.sending.Pending() {
		return 0
	}
	l.unsent, l.retractable = buffers.Queue{}, 0
	l.written -= int64(n)
	if l.detour.allowed {
		l.detour.kept.DropLast(n)
	}
	l.waiters[link.Out].notify()
	return n
}

// confirm asks the device to report when the peer has what has been posted.
func (l *Link) confirm() {
	posted := l.written - int64(l.unsent.Len())
	if endpoint := l.ep.Link(); endpoint != nil && posted > l.flushing && l.flush.Pending() == 0 {
		l.flushing = posted
		scope := uct.FlushLocal
		if l.detour.allowed && l.worker.sharedTarget {
			// The peer's device acknowledges even what comes after its endpoint has failed, and
			// a detour must send that again. Only a remote flush finds the endpoint gone.
			scope = uct.FlushRemote
		}
		_ = endpoint.Flush(scope, &l.flush) // ended reports a failure
	}
}

func (l *Link) flushed(err error) {
	if err == nil {
		l.markDelivered(l.flushing)
		l.waiters[link.Out].notify()
	}
}

func (l *Link) markDelivered(total int64) {
	for kept := &l.detour.kept; l.detour.allowed && l.delivered < total; {
		n := min(len(kept.Front()), int(total-l.delivered))
		kept.Discard(n)
		l.delivered += int64(n)
	}
	l.delivered = total
}

// Pending implements link.Link. Bytes are pending until the peer's device has
// acknowledged them.
func (l *Link) Pending() (int, error) {
	if l.detour.taken[link.Out].Load() {
		return l.socket.Pending()
	}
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
	if l.detour.taken[link.Out].Load() {
		return l.socket.Undelivered()
	}
	l.worker.mu.Lock()
	defer l.worker.mu.Unlock()
	return int(l.written - l.delivered)
}

// Check implements link.Link. The transport's keepalive looks for a silent peer, and
// an empty link holds no buffer.
func (l *Link) Check() (again bool, err error) {
	if l.detour.taken[link.Out].Load() {
		return l.socket.Check()
	}
	return false, nil
}

// Sleep implements link.Link.
func (l *Link) Sleep(d link.Direction, try func() bool) {
	for t := l.waiters[d]; ; t.wait() {
		t.forget()
		detoured := l.detour.taken[d].Load()
		if try() || l.woken[d].Swap(false) {
			return
		}
		if detoured {
			l.socket.Sleep(d, try)
			return
		}
	}
}

// Wake implements link.Link.
func (l *Link) Wake(d link.Direction) {
	l.woken[d].Store(true)
	l.waiters[d].notify()
	if l.detour.taken[d].Load() {
		l.socket.Wake(d)
	}
}

// Traits implements link.Link.
func (l *Link) Traits() link.Traits { return link.Traits{ResetLosesData: l.detour.allowed} }

// Close implements link.Link. Before Start it leaves the socket alone.
func (l *Link) Close(orderly bool) (err error) {
	w := l.worker
	if l.started { // the socket goes first, so that the peer takes no closing for a failure
		l.stopWatch()
		err = l.socket.Close(orderly)
	}
	w.administer(l.ep.Close)
	w.leave()
	return err
}
