// Package fabric is the RDMA side of ucp. It provides links over the transports of
// uct that use a fabric: rc_mlx5, rc_verbs and the datagram transports, and also self.
//
// A [Node] opens devices as its links need them. Each device has some workers, each of
// which is a core.Worker under a lock, and a [Link] is the byte stream of one endpoint
// of a worker. The file worker.go says who makes progress.
package fabric

import (
	"cmp"
	"errors"
	"fmt"
	"runtime"
	"sync"
	"time"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// Config holds a node's settings.
type Config struct {
	// Transports are those that Connect may be given.
	Transports []uct.Transport
	// Devices names the devices of a transport, with commas between, by the transport's name.
	Devices map[string]string
	// Workers is the most workers on one device. Zero means GOMAXPROCS.
	Workers int
	// Keepalive is how often quiet peers are checked on. Zero is the transport's default.
	Keepalive time.Duration
	// Patience is how long a silent device gets during Connect. Zero means 4 s.
	Patience time.Duration
	// NoEagerRings is the setting of that name in core.Config.
	NoEagerRings bool
	// NoSpin keeps a small job from polling before it sleeps.
	NoSpin bool
}

const (
	defaultPatience = 4 * time.Second
	// lingerTime keeps a device open for a program that connects again and again.
	lingerTime = 100 * time.Millisecond
)

// A Node holds the devices that a set of links share. It is safe for any number of
// goroutines.
type Node struct {
	config     Config
	transports map[string]*transport // by name; never changes

	drops drops

	mu      sync.Mutex // never held while a device is asked anything
	devices map[*device]struct{}
	closed  bool
	closing sync.WaitGroup // devices that were idle, and are being closed
}

var errNodeClosed = fmt.Errorf("node: %w", ucs.ErrClosed)

// NewNode returns a node that has opened nothing yet.
func NewNode(config Config) *Node {
	config.Workers = cmp.Or(config.Workers, runtime.GOMAXPROCS(0))
	config.Patience = cmp.Or(config.Patience, defaultPatience)
	n := &Node{config: config, transports: map[string]*transport{}, devices: map[*device]struct{}{}}
	for _, t := range config.Transports {
		n.transports[t.Name()] = &transport{Transport: t, node: n, named: SplitNames(config.Devices[t.Name()])}
	}
	return n
}

// Close closes the devices that no link uses. Each of the others is closed with its
// last link.
func (n *Node) Close() (err error) {
	n.mu.Lock()
	n.closed = true
	var idle []*device
	for d := range n.devices {
		if n.forgetIfIdle(d) {
			idle = append(idle, d)
		}
	}
	n.mu.Unlock()
	for _, d := range idle {
		err = errors.Join(err, d.close())
	}
	n.closing.Wait()
	return err
}

// forgetIfIdle reports whether the caller must close d. n.mu is held.
func (n *Node) forgetIfIdle(d *device) bool {
	if _, open := n.devices[d]; !open || d.users > 0 {
		return false
	}
	delete(n.devices, d)
	d.linger.Stop()
	return true
}

func (n *Node) isClosed() bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.closed
}

// find returns the device that new links use under a name, if it is open, with a
// user added.
func (n *Node) find(t *transport, name string) *device {
	n.mu.Lock()
	defer n.mu.Unlock()
	for d := range n.devices {
		if d.transport == t && d.name == name && !d.stale.Load() {
			d.users++
			return d
		}
	}
	return nil
}

// add takes a device that has just been opened for one user.
func (n *Node) add(d *device) {
	n.mu.Lock()
	defer n.mu.Unlock()
	d.users, d.linger = 1, time.AfterFunc(lingerTime, func() { n.expire(d) })
	d.linger.Stop()
	n.devices[d] = struct{}{}
}

// retain adds a user to a device that has one.
func (d *device) retain() {
	n := d.transport.node
	n.mu.Lock()
	defer n.mu.Unlock()
	d.users++
}

// release drops a user.
func (d *device) release() {
	n := d.transport.node
	n.mu.Lock()
	d.users--
	last := (n.closed || d.stale.Load()) && n.forgetIfIdle(d)
	if d.users == 0 && !last {
		d.linger.Reset(lingerTime)
	}
	n.mu.Unlock()
	if last {
		_ = d.close() // which is no failure of its last user's
	}
}

// expire closes a device unless it has found a user since its last.
func (n *Node) expire(d *device) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.forgetIfIdle(d) {
		n.closing.Go(func() { _ = d.close() }) // nobody is left to tell
	}
}
