package tcp

import (
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"

	"github.com/gouct/gouct/internal/fifo"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/driver"
	"github.com/gouct/gouct/uct/internal/hold"
	"github.com/gouct/gouct/uct/internal/softrma"
)

// iface is the driver.Interface.
type iface struct {
	host     *driver.InterfaceHost
	address  address
	board    switchboard
	arrivals arrivals
	buffers  bufferPool

	roster
	active    fifo.Queue[*stream] // those with something to send
	peerCheck *uct.Timer

	burst        hold.Burst
	progressing  bool
	inbox        []byte // shared by all streams
	parsing      *stream
	unparsed     []byte // of inbox
	lastEndpoint uint64
}

func (d *domain) OpenInterface(host *driver.InterfaceHost, config uct.InterfaceConfig) (driver.Interface, error) {
	i := &iface{host: host, inbox: make([]byte, inboxSize), arrivals: arrivals{wake: host.Wake}}
	if err := i.events.open(); err != nil {
		return nil, err
	}
	listeners, candidates, err := d.listen()
	if err != nil {
		return nil, errors.Join(err, i.events.close())
	}
	var id [8]byte
	_, _ = rand.Read(id[:]) // documented never to fail
	i.address = address{binary.LittleEndian.Uint64(id[:]), d.site.stack, candidates}
	i.peerCheck = host.NewTimer(i.checkPeers)
	i.board = switchboard{domain: d, id: i.address.id, keepalive: newKeepalive(config.Keepalive), arrivals: &i.arrivals, buffers: &i.buffers}
	i.board.start(listeners)
	return i, nil
}

func (i *iface) Attributes() uct.Attributes {
	attr := uct.Attributes{
		Am:                 uct.Limits{MaxShort: maxMessage, MaxBcopy: maxMessage, MaxZcopy: maxMessage, MaxIOV: softrma.MaxIOV},
		MaxAmHeader:        1 << 10,
		ConnectToInterface: true,
		PeerTimeout:        i.board.keepalive.peerTimeout(),
	}
	softrma.Describe(&attr, maxAccess)
	return attr
}

func (i *iface) Address() []byte { return i.address.pack() }

func (i *iface) Reachable(peer driver.Peer) error {
	_, _, err := i.resolve(peer)
	return err
}

// resolve returns a peer's name and where to dial it. An endpoint with nowhere to
// dial may still be attached, or dial this side.
func (i *iface) resolve(peer driver.Peer) (name, []netip.AddrPort, error) {
	a, err := parseAddress(peer.Interface)
	if err != nil {
		return name{}, nil, err
	}
	to := name{id: a.id}
	if len(peer.Endpoint) == 8 {
		to.endpoint = binary.LittleEndian.Uint64(peer.Endpoint)
	} else if len(peer.Endpoint) != 0 {
		return name{}, nil, errBadAddress
	}
	routes := i.board.domain.site.routes(a)
	switch {
	case len(routes) > 0 || len(a.candidates) == 0 && to.endpoint != 0:
		return to, routes, nil
	case len(a.candidates) == 0:
		return name{}, nil, fmt.Errorf("%w: it has no listener: connect endpoint to endpoint", ucs.ErrUnreachable)
	}
	var places []netip.AddrPort
	for _, c := range a.candidates {
		places = append(places, c.at)
	}
	return name{}, nil, fmt.Errorf("%w: it listens on %v, which from %v leads to no other host or namespace", ucs.ErrUnreachable, places, i.host.Domain())
}

func (i *iface) Close() error {
	err := i.board.close()
	for _, a := range i.arrivals.take() {
		if a.out != nil {
			err = errors.Join(err, a.out.close(nil))
		}
	}
	for _, s := range i.streams {
		if s != nil {
			err = errors.Join(err, s.close(ucs.ErrCanceled))
		}
	}
	i.peerCheck.Stop()
	return errors.Join(err, i.watch(false), i.events.close())
}
