// Package rdmaport is what the RDMA transports share about a port: its name and
// description, and how an open domain follows its changes.
package rdmaport

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"syscall"

	"github.com/gouct/gouct/internal/rdma/ibpath"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// A Port is the port of an open domain. It is safe for concurrent use.
type Port struct {
	// Opened has the choices made when the domain was opened. Its address is the
	// domain's for good, but its indices may be out of date: see Current.
	Opened *ibpath.Local
	// Query returns the port's present state.
	Query func() (ibpath.PortAttr, error)
	// FindNextHop has the kernel resolve a RoCE path, which it then remembers.
	FindNextHop func(ibpath.Path) error
}

// Current returns the choices for a new connection.
//
// It asks the kernel each time, because no event would do: DEVX reports none for
// the GID table, which is the kernel's own, and a new MTU has none at all.
func (p *Port) Current() (*ibpath.Local, error) {
	attr, err := p.query()
	if err != nil {
		return nil, err
	}
	return p.Opened.Refresh(&attr)
}

func (p *Port) query() (ibpath.PortAttr, error) {
	attr, err := p.Query()
	if errors.Is(err, syscall.EIO) {
		err = fmt.Errorf("%w: it was removed or reset: %w", ucs.ErrDeviceChanged, err)
	}
	return attr, err
}

// PathTo returns the present path to a remote port.
func (p *Port) PathTo(remote ibpath.Address) (ibpath.Path, error) {
	local, err := p.Current()
	if err != nil {
		return ibpath.Path{}, err
	}
	return local.PathTo(remote)
}

// Check is uct.Domain.Check.
func (p *Port) Check() error {
	attr, err := p.query()
	if err != nil {
		return err
	}
	if _, err := p.Opened.Refresh(&attr); err != nil {
		return err
	}
	return p.Opened.Outdone(&attr)
}

// Resolve is uct.Domain.Resolve.
func (p *Port) Resolve(remote ibpath.Address) error {
	path, err := p.PathTo(remote)
	if err != nil || remote.Type == ibpath.GIDInfiniBand {
		return err
	}
	if err := p.FindNextHop(path); err != nil {
		return fmt.Errorf("%w: from %v: %w", ucs.ErrUnreachable, p.Opened.GID.GID, err)
	}
	return nil
}

// CutAddress takes from a device's name the "@" and address that may end it, and
// makes the options select that address.
func CutAddress(name string, opts *ibpath.Options) (rest, suffix string) {
	rest, address, found := strings.Cut(strings.TrimSpace(name), "@")
	if !found {
		return rest, ""
	}
	opts.GID = address
	return rest, "@" + address
}

// Describe returns the device of a usable port, without its Description. The suffix
// is CutAddress's.
func Describe(name, suffix string, attr *ibpath.PortAttr, local *ibpath.Local) uct.Device {
	d := uct.Device{Name: name + suffix, Gbps: attr.Gbps, NUMANode: max(attr.NUMANode, 0), HasNUMANode: attr.NUMANode >= 0}
	for _, prefix := range attr.IPoIB {
		if !prefix.Addr().IsLinkLocalUnicast() { // which would say nothing about the port's reach
			d.Addresses = append(d.Addresses, uct.DeviceAddress{Prefix: prefix, Name: d.Name})
		}
	}
	for i, e := range local.Alternatives(attr) {
		ip := e.GID.IP()
		a := uct.DeviceAddress{Prefix: netip.PrefixFrom(ip, ip.BitLen()), Name: d.Name}
		if e.PrefixLen != 0 {
			a.Prefix = netip.PrefixFrom(ip, int(e.PrefixLen))
		}
		if i > 0 {
			a.Name = name + "@" + ip.String()
		}
		d.Addresses = append(d.Addresses, a)
	}
	return d
}

// Best returns the name of the port to open when none was named: the first that
// uct.RankDevices gives, and never a model. Without any such device it returns
// neither a name nor an error.
func Best(devices []uct.Device) (string, error) {
	var reasons []error
	for _, d := range uct.RankDevices(devices, netip.Addr{}) {
		if !d.Model {
			return d.Name, nil
		}
	}
	for _, d := range devices {
		if d.Unusable != nil {
			reasons = append(reasons, fmt.Errorf("%s: %w", d.Name, d.Unusable))
		}
	}
	return "", errors.Join(reasons...)
}
