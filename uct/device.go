package uct

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"

	"github.com/gouct/gouct/uct/internal/locality"
	"github.com/gouct/gouct/uct/internal/seam"
)

// A Device is something that a transport runs on.
type Device struct {
	Name string
	// Description says, for people, what the device is and how it is used.
	Description string
	// Model marks a software model of hardware. It is opened only by name, and
	// its timings say nothing about a card's.
	Model bool
	// Unusable is why Open would fail, or nil.
	Unusable error

	// Gbps is the speed of the link, or 0 if that is unknown.
	Gbps float64
	// NUMANode is the node that the device is attached to, if HasNUMANode.
	NUMANode    int
	HasNUMANode bool
	// Addresses are the IP addresses of an RDMA port.
	Addresses []DeviceAddress
}

// A DeviceAddress is an IP address of a device, with its subnet.
type DeviceAddress struct {
	Prefix netip.Prefix
	// Name opens the device so that it sends from this address.
	Name string
}

// RankDevices returns the usable ones among a transport's devices, in the order in
// which to try them for a peer with that IP address:
//
//  1. the device that owns the host's route to the peer;
//  2. those with an address in the peer's subnet;
//  3. the others, but for
//  4. those that have only link-local addresses.
//
// Within each group, devices on a NUMA node where this process may run come first,
// and then the faster. In the first two groups, a device's Name is that of the
// address which leads to the peer. The zero peer stands for any. Nothing is sent.
func RankDevices(devices []Device, peer netip.Addr) []Device {
	return rankDevices(devices, peer.Unmap().WithZone(""), locality.SourceFor(peer), locality.IsNear)
}

// How surely a device leads to a peer, best first.
const (
	ownsRoute = iota
	sharesSubnet
	mayBeRouted
	linkLocalOnly
)

func rankDevices(devices []Device, peer, source netip.Addr, isNear func(node int) bool) []Device {
	type candidate struct {
		Device
		reach, distance int
	}
	var candidates []candidate
	for _, d := range devices {
		if d.Unusable != nil {
			continue
		}
		c := candidate{Device: d}
		c.reach, c.Name = d.reach(peer, source)
		if d.HasNUMANode && !isNear(d.NUMANode) {
			c.distance = 1
		}
		candidates = append(candidates, c)
	}
	slices.SortStableFunc(candidates, func(a, b candidate) int {
		return cmp.Or(a.reach-b.reach, a.distance-b.distance, cmp.Compare(b.Gbps, a.Gbps))
	})
	ranked := make([]Device, len(candidates))
	for i, c := range candidates {
		ranked[i] = c.Device
	}
	return ranked
}

// reach grades the device for a peer, to which the host would send from source.
func (d *Device) reach(peer, source netip.Addr) (grade int, name string) {
	grade, name = mayBeRouted, d.Name
	routable := len(d.Addresses) == 0 // InfiniBand needs none
	for _, a := range d.Addresses {
		linkLocal := a.Prefix.Addr().IsLinkLocalUnicast()
		routable = routable || !linkLocal
		if a.Prefix.Addr() == source {
			if linkLocal { // the peer's device would not use its own such address
				return ownsRoute, d.Name
			}
			return ownsRoute, a.Name
		}
		if grade != sharesSubnet && !linkLocal && a.Prefix.Contains(peer) {
			grade, name = sharesSubnet, a.Name
		}
	}
	if !routable {
		grade = linkLocalOnly
	}
	return grade, name
}

// Check returns nil if new endpoints of the domain can work, as far as its device
// shows. An error that matches ucs.ErrDeviceChanged says that the device is gone,
// has lost the domain's address, or has gained one that reaches further: open the
// device again for new connections. Any other, such as a link that is down, may
// pass by itself. An address that has only moved in the device's table is no error.
func (d *Domain) Check() error {
	return d.onPort(seam.Port.Check)
}

// Resolve finds the way to the interface or endpoint with the given address, or
// returns why there is none. On RoCE that takes an ARP exchange, which Endpoint.Connect
// would otherwise wait for, holding up its worker: for a second, if nobody answers.
// Resolve needs no worker and holds up nothing, and a Connect soon after it is quick.
// On transports that have nothing to find, it only parses the address.
func (d *Domain) Resolve(ctx context.Context, address []byte) error {
	peer, _, err := d.parseAddress(bytes.Clone(address))
	if err != nil {
		return err
	}
	done := make(chan error, 1)
	go func() { done <- d.onPort(func(port seam.Port) error { return port.Resolve(peer) }) }()
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// onPort runs use, without the domain's lock, if the domain is on a port.
func (d *Domain) onPort(use func(seam.Port) error) error {
	if err := d.lock(); err != nil {
		return err
	}
	d.mu.Unlock()
	if port, ok := d.driver.(seam.Port); ok {
		if err := use(port); err != nil {
			return fmt.Errorf("%v: %w", d, err)
		}
	}
	return nil
}
