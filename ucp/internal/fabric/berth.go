package fabric

import (
	"context"
	"fmt"
	"sync"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// A berth is one end of a lane: an endpoint, and its hold on a worker.
type berth struct {
	mu     sync.Mutex // taken before the worker's
	closed bool
	// These are set once, by open. The worker's lock guards the endpoint.
	worker *worker
	ep     *uct.Endpoint
}

var errLaneClosed = fmt.Errorf("lane: %w", ucs.ErrClosed)

// open makes the endpoint on the named device. Nothing relies on the order of its operations.
// Its OnFailure is called under the worker's lock. The rail is nil at the target's end.
func (b *berth) open(rs *Rails, r *rail, name string, config uct.EndpointConfig) error {
	w, err := rs.seat(r, name)
	if err != nil {
		return err
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.closed {
		w.leave()
		return errLaneClosed
	}
	var ep *uct.Endpoint
	config.AdaptiveRouting = true
	w.administer(func() { ep, err = w.iface.NewEndpoint(config) })
	if err != nil {
		w.leave()
		return err
	}
	b.worker, b.ep = w, ep
	return nil
}

// seat returns a worker on the named device, which the caller must leave.
func (rs *Rails) seat(r *rail, name string) (*worker, error) {
	t := rs.transport
	// A device that nobody has named is opened for a rail only if memory is plentiful.
	unasked := rs.OneSided() && len(t.named) == 0 && name != rs.link.worker.device.name
	d, err := t.acquire(name, !unasked || affordsAnotherWorker())
	if err != nil {
		return nil, err
	}
	if !rs.OneSided() {
		return d.seat(), nil // its CPU does the copying, so one of its own is worth having
	}
	w := rs.link.worker
	switch {
	case w.device == d:
	case r == nil:
		w = d.first // since the target's CPU has nothing to do
	default:
		// The rail's lanes share a worker, as those of the first share the link's.
		w = r.worker.Load()
		if w == nil || w.device != d {
			w = d.seat()
			r.worker.Store(w)
			return w, nil
		}
	}
	w.seats.Add(1)
	return w, nil
}

func (b *berth) address() []byte {
	b.worker.mu.Lock()
	defer b.worker.mu.Unlock()
	return b.ep.Address()
}

func (b *berth) connect(ctx context.Context, address []byte) error {
	if err := b.worker.device.domain.Resolve(ctx, address); err != nil {
		return err
	}
	var err error
	b.worker.administer(func() { err = b.ep.Connect(address) })
	return err
}

// close returns once the endpoint can touch no memory. It may come before open.
func (b *berth) close() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if w := b.worker; w != nil && !b.closed {
		w.administer(func() { _ = b.ep.Close() }) // what will not close is the interface's
		w.leave()
	}
	b.closed = true
}
