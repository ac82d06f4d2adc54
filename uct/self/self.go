// Package self is the transport between the workers of one process. It needs no
// device, descriptor or permission, so it also suits tests of code built on uct.
//
// Active messages wait in the receiving interface's inbox, which holds 256 KiB.
// Puts, gets and atomics act on the target's memory inside the call, whether or
// not the target makes progress.
package self

import (
	"fmt"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/driver"
	"github.com/gouct/gouct/uct/internal/softrma"
)

// Transport is the self transport. It has no settings.
type Transport struct{}

var device = uct.Device{Name: "memory", Description: "the memory of this process"}

// Name returns "self".
func (Transport) Name() string { return "self" }

// Capabilities implements uct.Transport.
func (Transport) Capabilities() uct.Capabilities {
	return uct.Capabilities{Medium: uct.InProcess}
}

// Devices returns the one device, "memory".
func (Transport) Devices() ([]uct.Device, error) { return []uct.Device{device}, nil }

// Open opens a domain.
func (t Transport) Open(name string) (*uct.Domain, error) {
	if name != "" && name != device.Name {
		return nil, fmt.Errorf("%w: self has the device %q, not %q", ucs.ErrInvalid, device.Name, name)
	}
	return driver.NewDomain(t.Name(), device, new(domain)), nil
}

type domain struct{ softrma.Table }

func (d *domain) OpenInterface(host *driver.InterfaceHost, config uct.InterfaceConfig) (driver.Interface, error) {
	i := &iface{host: host, table: &d.Table, keepalive: config.Keepalive >= 0}
	i.port = openPort(i)
	return i, nil
}

func (*domain) Close() error { return nil }
