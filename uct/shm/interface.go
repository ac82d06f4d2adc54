//go:build linux

package shm

import (
	"cmp"
	"crypto/rand"
	"errors"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/driver"
	"github.com/gouct/gouct/uct/internal/softrma"
)

const (
	// peerTimeout is the longest that Go's scheduler should keep the switchboard
	// from reporting a dead peer, of which the kernel tells it at once.
	peerTimeout = 100 * time.Millisecond
	// defaultTidyInterval stands in for InterfaceConfig.Keepalive.
	defaultTidyInterval = time.Second
)

type iface struct {
	active     []*channel
	summary    *uint64 // the bell's
	armed      bool
	connecting []*endpoint // may still wait for a welcome, or for their partner to call
	polls      uint        // counts towards parking idle channels
	frames     uint64      // counts those received
	bursting   []*channel  // those whose bursts are open
	host       *driver.InterfaceHost
	board      switchboard

	domain   *domain
	address  address
	bell     bell
	channels []*channel // by slot
	peers    map[name]*peer
	mappings int // of all peers

	endpoints    map[uint64]*endpoint
	lastEndpoint uint64

	tidyInterval time.Duration // negative for never
	tidyTimer    *uct.Timer
}

func (d *domain) OpenInterface(host *driver.InterfaceHost, config uct.InterfaceConfig) (driver.Interface, error) {
	page, err := mem.NewSegment("bell", bellSize, true)
	if err != nil {
		return nil, err
	}
	eventfd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return nil, errors.Join(os.NewSyscallError("eventfd", err), page.Close())
	}
	i := &iface{
		host: host, domain: d, bell: newBell(page, eventfd), address: address{anyUser: d.config.AnyUser},
		peers: map[name]*peer{}, endpoints: map[uint64]*endpoint{},
		tidyInterval: cmp.Or(config.Keepalive, defaultTidyInterval),
	}
	_, _ = rand.Read(i.address.name[:]) // documented never to fail
	i.summary, i.tidyTimer = i.bell.summary(), host.NewTimer(i.tidy)
	i.board = switchboard{domain: d, bell: &i.bell, wake: host.Wake}
	if err := errors.Join(host.Watch(eventfd), i.board.start(i.address.name)); err != nil {
		return nil, errors.Join(err, i.Close())
	}
	if !d.config.NoCrossMemory {
		enrollInBarriers()
	}
	return i, nil
}

func (i *iface) Attributes() uct.Attributes {
	attr := uct.Attributes{
		Am:                 uct.Limits{MaxShort: maxMessage, MaxBcopy: maxMessage, MaxZcopy: maxMessage, MaxIOV: softrma.MaxIOV},
		MaxAmHeader:        maxMessage,
		ConnectToInterface: true,
	}
	softrma.Describe(&attr, maxMessage)
	if i.tidyInterval > 0 {
		attr.PeerTimeout = peerTimeout
	}
	return attr
}

func (i *iface) Address() []byte { return i.address.interfaceBytes(i.host.Domain().ID()) }

func (i *iface) Reachable(peer driver.Peer) error {
	a, err := parseAddress(peer)
	if err != nil || peer.Connecting {
		return err
	}
	fd, _, err := i.domain.config.dial(a)
	if err == nil {
		closeFDs(fd)
	}
	return err
}

// handle acts on an event of the switchboard's.
func (i *iface) handle(e *event) {
	defer e.release()
	if e.err == nil && e.note.Kind == noteHello {
		i.adopt(e)
		return
	}
	c := i.channelAt(e.connection.slot)
	switch {
	case c == nil || c.connection != e.connection: // closed since
	case e.err != nil:
		i.ended(c, e.err)
	case e.note.Kind == noteWelcome:
		c.endpoint.welcomed(e)
	default:
		c.endpoint.answered(e.fds)
	}
}

// adopt starts reading a connection that the switchboard has accepted. It
// cannot fail, because the dialer takes its welcome for a promise of delivery.
func (i *iface) adopt(hello *event) {
	ep := i.endpoints[hello.note.Endpoint]
	if hello.note.Endpoint != 0 && ep == nil {
		i.board.hangUp(hello.connection, farewellNoEndpoint)
		return
	}
	c := new(channel)
	c.init(i, hello.connection, hello.note.From, nil)
	c.meet(hello)
	if ep != nil {
		c.endpoint, c.answers, ep.inbound, ep.called = ep, &ep.tx, c, true
	}
	i.activate(c)
}

// ended delivers what a peer sent before it went, and only then reports that, even
// if a handler panics.
func (i *iface) ended(c *channel, err error) {
	ep := c.endpoint
	if c.connection.side == acceptor {
		if ep != nil {
			ep.inbound = nil
		}
		defer c.close(farewellFor(err))
		c.drain()
		return
	}
	defer c.fail(err)
	c.drain()
	if ep.inbound != nil {
		ep.inbound.drain()
	}
}

func (i *iface) Close() error {
	i.tidyTimer.Stop()
	for _, c := range i.channels {
		if c != nil {
			c.close(farewellClosed)
		}
	}
	_ = i.host.Unwatch(i.bell.eventfd) // fails only if Watch did
	err := i.board.close()
	i.bell.close()
	return err
}
