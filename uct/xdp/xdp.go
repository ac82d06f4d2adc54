// Package xdp is the transport ud_xdp: reliable datagrams on any Ethernet
// interface, past the kernel's network stack.
//
// It sends and receives RoCE v2 frames through AF_XDP sockets, so it also talks
// to ud_verbs and ud_mlx5 on RDMA hosts. While a domain is open, the interface
// carries an XDP program that steers this transport's packets to it and passes
// all others to the kernel. The kernel removes the program when the process
// ends, however it does.
//
// It needs Linux 5.18, and CAP_NET_RAW, CAP_NET_ADMIN and CAP_BPF. An interface
// serves one process at a time, and is used only when it is named.
package xdp

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/udproto"
	"github.com/gouct/gouct/uct/ud"
)

// Transport is ud_xdp. Its devices are network interfaces. The zero value is
// right. Domains that one process opens on one interface must agree on all but
// Config.
type Transport struct {
	ud.Config
	// Address is the IP address to use, among the interface's. By default a
	// routable one wins, and IPv4 over IPv6.
	Address string
	// TrafficClass is the IP header's DSCP and ECN byte.
	TrafficClass uint8
	// MaxInterfaces is how many uct.Interfaces the process may have open on the
	// device. Each locks 512 KiB a receive queue, or twice that with an MTU above
	// 1,750. Zero means 4, and the limit is 128.
	MaxInterfaces int
	// Mode is where the kernel runs the program.
	Mode Mode
}

// A Mode is a place in the kernel for an XDP program.
type Mode uint8

// The modes.
const (
	// ModeFastest is ModeNative where that works, except on veth and on a bond.
	ModeFastest Mode = iota
	// ModeNative is in the driver, which may restart its queues to attach it.
	ModeNative
	// ModeGeneric is above any driver.
	ModeGeneric
)

const (
	defaultMaxInterfaces = 4
	maxInterfaces        = 128
)

// Name returns "ud_xdp".
func (Transport) Name() string { return "ud_xdp" }

// Capabilities implements uct.Transport.
func (Transport) Capabilities() uct.Capabilities {
	return uct.Capabilities{Medium: uct.Fabric, ChangesHost: true}
}

// Devices lists the Ethernet interfaces.
func (t Transport) Devices() ([]uct.Device, error) { return listDevices(t.settings()) }

// Open opens the named interface, in the calling thread's network namespace.
func (t Transport) Open(device string) (*uct.Domain, error) {
	device = strings.TrimSpace(device)
	switch {
	case device == "":
		return nil, fmt.Errorf("%w: ud_xdp attaches a program to its interface, so it needs the interface's name", ucs.ErrInvalid)
	case t.MaxInterfaces < 0 || t.MaxInterfaces > maxInterfaces:
		return nil, fmt.Errorf("%w: MaxInterfaces is %d, but the range is 0 to %d", ucs.ErrInvalid, t.MaxInterfaces, maxInterfaces)
	case t.Mode > ModeGeneric:
		return nil, fmt.Errorf("%w: there is no Mode %d", ucs.ErrInvalid, t.Mode)
	}
	backend, description, err := openDevice(device, t.settings())
	if err != nil {
		return nil, fmt.Errorf("open ud_xdp/%s: %w", device, err)
	}
	return udproto.NewDomain(t.Name(), uct.Device{Name: device, Description: description}, backend, t.Config)
}

// settings are what the domains of one device share.
type settings struct {
	address      string
	trafficClass uint8
	slots        int
	mode         Mode
}

func (t Transport) settings() settings {
	return settings{strings.TrimSpace(t.Address), t.TrafficClass, cmp.Or(t.MaxInterfaces, defaultMaxInterfaces), t.Mode}
}
