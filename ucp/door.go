package ucp

import (
	"container/list"
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"sync"
	"time"

	"github.com/gouct/gouct/internal/netio/unpaced"
	"github.com/gouct/gouct/ucs"
)

// A door is the TCP port of a Listener or Mesh. Each arrival has a goroutine, so
// that one which is silent holds up no other.
type door struct {
	allocator
	socket net.Listener
	ctx    context.Context // ends with close
	cancel context.CancelCauseFunc
	tasks  sync.WaitGroup

	mu       sync.Mutex
	arrivals list.List // the context.CancelCauseFunc of each handshake, oldest first
}

const (
	// maxArrivals bounds the handshakes under way. A new one ends the oldest.
	maxArrivals = 4096
	// acceptPause follows a failed accept, as when descriptors have run out.
	acceptPause = 10 * time.Millisecond
)

var errCrowdedOut = fmt.Errorf("handshake was %w to make room for a newer one", ucs.ErrCanceled)

func (d *door) open(address string, config Config) error {
	n, err := newNode(config)
	if err != nil {
		return err
	}
	socket, err := unpaced.Listen(strings.TrimSpace(address))
	if err != nil {
		return errors.Join(err, n.release())
	}
	d.node, d.socket = n, socket
	d.ctx, d.cancel = context.WithCancelCause(context.Background())
	return nil
}

// serve runs admit for each arrival that introduces itself.
func (d *door) serve(admit func(*handshake, note) error) {
	d.tasks.Go(func() {
		for d.ctx.Err() == nil {
			socket, err := d.socket.Accept()
			if err == nil {
				d.greet(socket.(*net.TCPConn), admit)
			} else if d.ctx.Err() == nil {
				d.node.config.Logger.Warn("ucp: accept failed", "error", err)
				d.makeRoom(1)
				time.Sleep(acceptPause)
			}
		}
	})
}

func (d *door) greet(socket *net.TCPConn, admit func(*handshake, note) error) {
	d.makeRoom(maxArrivals)
	ctx, crowdOut := context.WithCancelCause(d.ctx)
	d.mu.Lock()
	arrival := d.arrivals.PushBack(crowdOut)
	d.mu.Unlock()
	d.tasks.Go(func() {
		ctx, cancel := d.node.connectContext(ctx)
		h := d.node.newHandshake(ctx, socket)
		intro, err := h.introduction()
		if err == nil {
			err = admit(h, intro)
		}
		h.close()
		cancel()
		crowdOut(nil)
		d.mu.Lock()
		d.arrivals.Remove(arrival)
		d.mu.Unlock()
		if err != nil {
			d.node.config.Logger.Info("ucp: refused", "peer", socket.RemoteAddr(), "error", err)
		}
	})
}

// makeRoom ends the oldest handshake, if there are as many as limit.
func (d *door) makeRoom(limit int) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.arrivals.Len() >= limit {
		d.arrivals.Remove(d.arrivals.Front()).(context.CancelCauseFunc)(errCrowdedOut)
	}
}

// shut ends the handshakes and waits for them.
func (d *door) shut() error {
	d.cancel(ErrClosed)
	err := d.socket.Close()
	d.tasks.Wait()
	return err
}

// refuse tells the dialer why it is turned away, and returns that.
func (h *handshake) refuse(why error) error {
	h.unsent = nil
	_ = h.send(note{kind: noteRefusal}.failing(why)) // it is turned away either way
	return why
}

// closeAll closes connections side by side, since each may wait for its peer.
func closeAll(conns []*Conn) error {
	errs := make([]error, len(conns))
	var closing sync.WaitGroup
	for i, c := range conns {
		closing.Go(func() { errs[i] = c.Close() })
	}
	closing.Wait()
	return errors.Join(errs...)
}
