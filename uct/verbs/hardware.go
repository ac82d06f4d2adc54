package verbs

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/gouct/gouct/ibv"
	"github.com/gouct/gouct/internal/rdma/ibpath"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/rdmaport"
)

// Hardware holds the settings that the verbs transports share. The zero value is
// right.
//
// A device is named as "rxe0:1", or "rxe0" for its first usable port. After that,
// "@10.0.0.1" overrides Path.GID.
type Hardware struct {
	// Path overrides the choice of GID, MTU, service level and timeouts.
	Path ibv.PortOptions
}

// Devices implements uct.Transport.
func (h Hardware) Devices() ([]uct.Device, error) {
	cards, err := ibv.Devices()
	var devices []uct.Device
	for _, card := range cards {
		devices = append(devices, h.describe(card.Name)...)
	}
	return devices, err
}

func (h Hardware) describe(card string) (ports []uct.Device) {
	device, err := ibv.Open(card)
	if err != nil {
		return []uct.Device{{Name: card, Unusable: err}}
	}
	defer func() { _ = device.Close() }() // it was only looked at
	for i := range device.Attr().Ports {
		name := portName(device, uint8(i+1))
		info, _, err := h.choosePort(device, uint8(i+1), "")
		if err != nil {
			info = uct.Device{Name: name, Unusable: err}
		}
		ports = append(ports, info)
	}
	return ports
}

func portName(device *ibv.Context, num uint8) string { return fmt.Sprintf("%s:%d", device.Name(), num) }

// choosePort takes 0 for the first usable port, and the suffix of rdmaport.CutAddress.
func (h Hardware) choosePort(device *ibv.Context, num uint8, suffix string) (uct.Device, *ibv.Port, error) {
	port, err := device.Port(num, h.Path)
	if err != nil {
		return uct.Device{}, nil, err
	}
	attr, err := device.QueryPort(port.Port)
	info := rdmaport.Describe(portName(device, port.Port), suffix, &attr, port)
	info.Description = fmt.Sprintf("%v; driver %s", port, device.Driver())
	return info, port, err
}

// open opens the named port, or with "" the best. The domain lacks its PD.
func (h Hardware) open(name string) (*domain, error) {
	name, suffix := rdmaport.CutAddress(name, &h.Path)
	if name == "" {
		devices, err := h.Devices()
		if err != nil {
			return nil, err
		}
		name, err = rdmaport.Best(devices)
		if name == "" {
			return nil, cmp.Or(err, fmt.Errorf("%w: %w on this machine", ucs.ErrUnreachable, ibv.ErrNoDevice))
		}
	}
	card, num, err := ibpath.ParsePortName(name)
	if err != nil {
		return nil, err
	}
	d := new(domain)
	d.device, err = ibv.Open(card)
	if err != nil {
		return nil, err
	}
	d.info, d.port.Opened, err = h.choosePort(d.device, num, suffix)
	if err != nil {
		return nil, errors.Join(err, d.device.Close())
	}
	return d, nil
}
