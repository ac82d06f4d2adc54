package tcp

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/gouct/gouct/internal/netio/unpaced"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/driver"
	"github.com/gouct/gouct/uct/internal/softrma"
)

// AnyDevice is the device made of all network interfaces, and the default.
const AnyDevice = "any"

// Transport is the tcp transport. Its devices are the network interfaces, and
// AnyDevice. With the zero value each uct.Interface listens on a free port at
// each address of its device.
type Transport struct {
	// Addresses, if set, are where to listen instead of the device's addresses.
	Addresses []netip.Addr
	// Port, if set, is the port to listen on. Only one interface can have it.
	Port uint16
	// NoListener makes interfaces that only dial, or use Attach. It suits a side
	// that its peers cannot dial, as behind NAT.
	NoListener bool

	// Tests replace the machine's network.
	scan func() ([]netDevice, error)
	dial func(context.Context, netip.AddrPort) (net.Conn, error)
}

// Name returns "tcp".
func (Transport) Name() string { return "tcp" }

// Capabilities implements uct.Transport.
func (Transport) Capabilities() uct.Capabilities {
	return uct.Capabilities{Medium: uct.Sockets}
}

// Devices lists AnyDevice, and then the network interfaces, best first.
func (t Transport) Devices() ([]uct.Device, error) {
	all, err := t.netDevices()
	var devices []uct.Device
	for _, d := range all {
		devices = append(devices, d.describe())
	}
	return devices, err
}

func (t Transport) netDevices() ([]netDevice, error) {
	if t.scan == nil {
		t.scan = scanNetwork
	}
	all, err := t.scan()
	if err != nil {
		return nil, fmt.Errorf("list the network interfaces: %w", err)
	}
	slices.SortStableFunc(all, func(a, b netDevice) int { return int(a.class) - int(b.class) })
	union := netDevice{name: AnyDevice}
	for _, d := range all {
		union.addresses = append(union.addresses, d.addresses...)
	}
	return slices.Insert(all, 0, union), nil
}

// Open opens a network interface by name. The empty name means AnyDevice.
func (t Transport) Open(device string) (*uct.Domain, error) {
	if errUnsupported != nil {
		return nil, errUnsupported
	}
	if device == "" {
		device = AnyDevice
	}
	all, err := t.netDevices()
	if err != nil {
		return nil, err
	}
	var names []string
	for _, d := range all {
		names = append(names, d.name)
		if d.name == device {
			return t.open(d, all[0].addresses)
		}
	}
	return nil, fmt.Errorf("%w: tcp has no device %q, only %s", ucs.ErrInvalid, device, strings.Join(names, ", "))
}

func (t Transport) open(device netDevice, own []localAddress) (*uct.Domain, error) {
	described := device.describe()
	if described.Unusable != nil {
		return nil, fmt.Errorf("open tcp/%s: %w", device.name, described.Unusable)
	}
	if len(t.Addresses) > maxCandidates {
		return nil, &ucs.LimitError{What: "the number of tcp addresses", Need: len(t.Addresses), Limit: maxCandidates}
	}
	if t.dial == nil {
		t.dial = dialAddress
	}
	d := &domain{config: t, site: site{stack: networkStack(), own: own, loopbackOnly: device.class == classLoopback}}
	for _, a := range t.Addresses {
		a = a.Unmap()
		if !a.IsGlobalUnicast() && !a.IsLoopback() {
			return nil, fmt.Errorf("%w: peers cannot dial %v: name addresses of this machine, or none", ucs.ErrInvalid, a)
		}
		d.listenOn = append(d.listenOn, localAddress{prefix: netip.PrefixFrom(a, a.BitLen()), class: classPreferred})
	}
	if len(d.listenOn) == 0 {
		d.listenOn = fitting(device.places())
	}
	return driver.NewDomain(t.Name(), described, d), nil
}

func dialAddress(ctx context.Context, address netip.AddrPort) (net.Conn, error) {
	return unpaced.Dial(ctx, address.String())
}

type domain struct {
	softrma.Table
	config   Transport
	site     site
	listenOn []localAddress
}

func (*domain) Close() error { return nil }

// listen opens the listeners of one interface. Of a device's addresses one is
// enough, since others may be tentative or gone.
func (d *domain) listen() (listeners []net.Listener, candidates []candidate, err error) {
	if d.config.NoListener {
		return nil, nil, nil
	}
	for _, a := range d.listenOn {
		l, failure := unpaced.Listen(netip.AddrPortFrom(a.ip(), d.config.Port).String())
		if failure != nil {
			err = errors.Join(err, failure)
			continue
		}
		port := uint16(l.Addr().(*net.TCPAddr).Port)
		listeners = append(listeners, l)
		candidates = append(candidates, candidate{netip.AddrPortFrom(a.prefix.Addr(), port), a.class})
	}
	if err != nil && (len(listeners) == 0 || len(d.config.Addresses) > 0 || portTaken(err)) {
		for _, l := range listeners {
			_ = l.Close() // err is what matters
		}
		return nil, nil, err
	}
	return listeners, candidates, nil
}
