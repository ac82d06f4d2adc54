package udproto

import (
	"cmp"
	crand "crypto/rand"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/driver"
	"github.com/gouct/gouct/uct/internal/softrma"
	"github.com/gouct/gouct/uct/internal/wheel"
	"github.com/gouct/gouct/uct/ud"
)

const (
	defaultPeerTimeout = 10 * time.Second
	minPeerTimeout     = livenessProbes * wheel.Tick
	defaultKeepalive   = 2 * time.Second
	// maxInterval is as good as for ever, and its multiples do not overflow.
	maxInterval     = 10 * 365 * 24 * time.Hour
	defaultMaxPeers = 1 << 16
)

func complete(c ud.Config) (ud.Config, error) {
	c.PeerTimeout = min(cmp.Or(c.PeerTimeout, defaultPeerTimeout), maxInterval)
	c.MaxPeers = cmp.Or(c.MaxPeers, defaultMaxPeers)
	switch {
	case c.PeerTimeout < minPeerTimeout:
		return c, fmt.Errorf("%w: PeerTimeout is %v, but the least is %v", ucs.ErrInvalid, c.PeerTimeout, minPeerTimeout)
	case c.MaxPeers < 0 || c.MaxPeers > maxSlots:
		return c, fmt.Errorf("%w: MaxPeers is %d, but the range is 0 to %d", ucs.ErrInvalid, c.MaxPeers, maxSlots)
	}
	return c, nil
}

// A domain registers nothing with the device: links copy what they send.
type domain struct {
	softrma.Table
	backend Backend
	config  ud.Config
}

// NewDomain returns the domain of a back end, for a Transport's Open. It takes
// over backend, and closes it if it fails.
func NewDomain(transport string, device uct.Device, backend Backend, config ud.Config) (*uct.Domain, error) {
	config, err := complete(config)
	if err != nil {
		return nil, errors.Join(err, backend.Close())
	}
	return driver.NewDomain(transport, device, &domain{backend: backend, config: config}), nil
}

func (d *domain) OpenInterface(host *driver.InterfaceHost, config uct.InterfaceConfig) (driver.Interface, error) {
	link, err := d.backend.OpenLink(RoleData, host)
	if err != nil {
		return nil, err
	}
	watch, err := openSentry(d.backend)
	if err != nil {
		return nil, errors.Join(err, link.Close())
	}
	var seed [32]byte
	_, _ = crand.Read(seed[:]) // documented never to fail
	clock := &workerClock{start: time.Now()}
	i := newIface(d, host, config, link, watch, clock, rand.NewChaCha8(seed))
	clock.timer = host.NewTimer(i.wake)
	watch.start()
	return i, nil
}

// Protocol lets the transports of this package take each other's addresses and keys.
func (d *domain) Protocol() string { return "ud" }

func (d *domain) Close() error { return d.backend.Close() }

// Check implements seam.Port.
func (d *domain) Check() error {
	if backend, ok := d.backend.(OnPort); ok {
		return backend.Port().Check()
	}
	return nil
}

// Resolve implements seam.Port.
func (d *domain) Resolve(peer driver.Peer) error {
	address, err := parseAddress(peer.Interface)
	if backend, ok := d.backend.(OnPort); ok && err == nil {
		return backend.Port().Resolve(address.port)
	}
	return err
}
