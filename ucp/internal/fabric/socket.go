package fabric

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gouct/gouct/internal/buffers"
	"github.com/gouct/gouct/ucp/internal/link"
	"github.com/gouct/gouct/ucs"
)

// A link keeps the socket of its handshake, for two reasons.
//
// A device does not tell a peer that has exited from one that cannot be reached, and takes
// seconds to report either. The peer's kernel closes the socket as soon as its process ends.
//
// And where both hosts have several devices, the failure of the link's own must not end a
// connection whose other rails work. The link then makes a detour: each side closes its
// endpoint and writes on the socket how many bytes it has received, and the stream goes on
// from there over the socket.
type detour struct {
	allowed bool
	kept    buffers.Queue  // the written bytes from Link.delivered on, under the worker's lock
	taken   [2]atomic.Bool // by direction: the socket carries it now
}

// socketGrace is how long after a failure of the endpoint the socket may still show that
// the peer has only closed.
const socketGrace = 100 * time.Millisecond

var errDetour = fmt.Errorf("%w: its end of the RDMA link has failed", ucs.ErrPeerFailed)

// Start gives the link the socket that was passed to Connect. The caller writes nothing
// more on it.
func (l *Link) Start() {
	l.worker.mu.Lock()
	defer l.worker.unlock()
	l.started = true
	socket, plain := l.socket.(link.Descriptor)
	if !plain || l.socket.Readable() || l.worker.device.lookout.add(socket.FD(), l.startWatch) != nil {
		l.startWatch()
	}
	if l.lost != nil {
		l.end = nil
		l.consultSocket()
	}
}

// A watcher is the goroutine that runs watch. A quiet link has none yet.
type watcher struct {
	once    sync.Once
	cancel  context.CancelFunc
	running sync.WaitGroup
}

func (l *Link) startWatch() {
	l.watcher.once.Do(func() {
		var ctx context.Context
		ctx, l.watcher.cancel = context.WithCancel(context.Background())
		l.watcher.running.Go(func() { l.watch(ctx) })
	})
}

// stopWatch returns when nothing touches the socket any more.
func (l *Link) stopWatch() {
	if socket, plain := l.socket.(link.Descriptor); plain {
		l.worker.device.lookout.remove(socket.FD())
	}
	l.watcher.once.Do(func() {})
	if l.watcher.cancel != nil {
		l.watcher.cancel()
		l.socket.Wake(link.In)
		l.socket.Wake(link.Out)
		l.watcher.running.Wait()
	}
}

// allowDetour comes before Start, when nothing is pending.
func (l *Link) allowDetour(allowed bool) {
	l.worker.mu.Lock()
	defer l.worker.mu.Unlock()
	l.detour.allowed = allowed
}

func (l *Link) consultSocket() {
	time.AfterFunc(socketGrace, func() {
		l.startWatch()
		l.socket.Wake(link.In)
	})
}

// Detoured returns why the link runs over its socket, or nil if it does not.
func (l *Link) Detoured() error {
	if !l.detour.taken[link.In].Load() {
		return nil
	}
	return l.failure()
}

func (l *Link) failure() error {
	l.worker.mu.Lock()
	defer l.worker.mu.Unlock()
	return l.lost
}

// watch waits for news of the socket or the endpoint, and ends the link or makes the detour.
func (l *Link) watch(ctx context.Context) {
	var count [8]byte
	var got int
	var err error
	look := func() bool {
		got, err = l.socket.Read(count[:])
		return got > 0 || err != nil
	}
	for got == 0 && err == nil && ctx.Err() == nil && l.failure() == nil {
		l.socket.Sleep(link.In, look)
	}
	if got == 0 && err == nil {
		look()
	}
	switch {
	case err != nil || ctx.Err() != nil:
	case l.detour.allowed:
		if err = l.makeDetour(ctx, count[:], got); err == nil {
			return
		}
	case got > 0:
		err = fmt.Errorf("%w: the peer wrote on the socket after the handshake", ucs.ErrProtocol)
	}

	l.worker.mu.Lock()
	defer l.worker.unlock()
	l.end = cmp.Or(err, l.lost, ucs.ErrClosed)
	l.confirm() // what the peer did get
	l.ep.Lose(l.end)
	l.notifyBoth()
}

// makeDetour moves the link to the socket. Some bytes of the peer's count may have come.
func (l *Link) makeDetour(ctx context.Context, count []byte, got int) error {
	w, socket := l.worker, link.Blocking{Context: ctx, Link: l.socket}
	w.mu.Lock()
	l.ep.Lose(errDetour)
	for l.lost == nil {
		w.core.Progress()
	}
	received := l.ep.Counters().Read
	w.unlock()
	w.administer(func() {}) // so that the endpoint is gone before the peer hears of it
	if _, err := socket.Write(binary.LittleEndian.AppendUint64(nil, received)); err != nil {
		return err
	}
	if err := l.readCount(ctx, count[got:]); err != nil {
		return err
	}

	w.mu.Lock()
	defer w.mu.Unlock()
	arrived := int64(binary.LittleEndian.Uint64(count))
	if arrived < l.delivered || arrived > l.written {
		return l.lost // its device has lost bytes that it had acknowledged
	}
	l.markDelivered(arrived)
	// Reading goes first, since the peer may have as much to send again.
	l.detour.taken[link.In].Store(true)
	l.arrived()
	for kept := &l.detour.kept; kept.Len() > 0; {
		front := kept.Front()
		w.mu.Unlock()
		_, err := socket.Write(front)
		w.mu.Lock()
		if err != nil {
			return err
		}
		kept.Discard(len(front))
	}
	l.unsent = buffers.Queue{}
	l.detour.taken[link.Out].Store(true)
	l.waiters[link.Out].notify()
	return nil
}

// readCount waits for as long as the peer's host answers, since its process may be stopped.
func (l *Link) readCount(ctx context.Context, rest []byte) error {
	for len(rest) > 0 {
		patient, cancel := context.WithTimeout(ctx, l.worker.device.transport.node.config.Patience)
		unwatch := context.AfterFunc(patient, func() { l.socket.Wake(link.In) })
		n, err := io.ReadAtLeast(link.Blocking{Context: patient, Link: l.socket}, rest, 1)
		unwatch()
		cancel()
		rest = rest[n:]
		if err != nil && !errors.Is(err, context.DeadlineExceeded) {
			return err
		}
		if err != nil && l.socket.Undelivered() > 0 {
			return l.failure()
		}
	}
	return nil
}
