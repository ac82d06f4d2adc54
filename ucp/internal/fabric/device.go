package fabric

import (
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gouct/gouct/ucp/core"
	"github.com/gouct/gouct/uct"
)

// A device is an open port, and the workers on it.
type device struct {
	transport *transport
	name      string // that it was opened by
	domain    *uct.Domain
	lookout   *lookout
	first     *worker
	probe     *Memory     // what peers read to find out whether a lane works
	stale     atomic.Bool // it has changed since, so new links open it again
	closed    atomic.Bool

	users  int // under the node's lock, as is linger
	linger *time.Timer

	mu      sync.Mutex // taken before a worker's
	workers []*worker
}

func openDevice(t *transport, name string) (*device, error) {
	config := &t.node.config
	first, err := core.NewWorker(core.Config{
		Transports:   []uct.Transport{core.OnDevice(t.Transport, name)},
		Interface:    uct.InterfaceConfig{Keepalive: config.Keepalive},
		NoEagerRings: config.NoEagerRings,
	})
	if err != nil {
		return nil, err
	}
	d := &device{transport: t, name: name, probe: NewMemory(make([]byte, probeSize), uct.RemoteRead)}
	w, err := d.addWorker(first)
	if err != nil {
		return nil, err
	}
	d.lookout, err = newLookout()
	if err != nil {
		return nil, errors.Join(err, d.close())
	}
	d.domain, d.first = w.iface.Domain(), w
	return d, nil
}

// addWorker takes c over, and opens its queues.
func (d *device) addWorker(c *core.Worker) (*worker, error) {
	iface, err := c.Interface(d.transport.Name())
	if err != nil {
		return nil, errors.Join(err, c.Close())
	}
	w := newWorker(d, c, iface)
	d.workers = append(d.workers, w)
	d.transport.node.drops.watch(iface)
	if w.locksMemory() {
		workersInProcess.Add(1)
	}
	return w, nil
}

// seat counts a new link on a worker: one of its own if it can have one, and otherwise
// the least crowded.
func (d *device) seat() *worker {
	d.mu.Lock()
	defer d.mu.Unlock()
	w := slices.MinFunc(d.workers, func(a, b *worker) int { return int(a.seats.Load() - b.seats.Load()) })
	if w.seats.Load() > 0 && len(d.workers) < d.transport.node.config.Workers && (!w.locksMemory() || affordsAnotherWorker()) {
		if fresh, err := d.fork(w); err == nil { // or it shares, as when descriptors are short
			w = fresh
		}
	}
	w.seats.Add(1)
	return w
}

func (d *device) fork(w *worker) (*worker, error) {
	w.mu.Lock()
	c, err := w.core.Fork()
	w.mu.Unlock()
	if err != nil {
		return nil, err
	}
	return d.addWorker(c)
}

// close closes a device that has no users.
func (d *device) close() (err error) {
	d.closed.Store(true)
	if d.lookout != nil {
		err = d.lookout.close()
	}
	for _, w := range d.workers {
		err = errors.Join(err, w.close())
		d.transport.node.drops.retire(w.iface)
		if w.locksMemory() {
			workersInProcess.Add(-1)
		}
	}
	d.workers, d.first = nil, nil // a Memory may remember the device
	return err
}
