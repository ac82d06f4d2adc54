package verbs

import (
	"errors"
	"fmt"

	"github.com/gouct/gouct/ibv"
	"github.com/gouct/gouct/internal/rdma/ibpath"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// Hardware holds the settings that the verbs transports share. The zero value is
// right.
//
// A device is named as "rxe0:1", or "rxe0" for its first usable port.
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
		port, err := device.Port(uint8(i+1), h.Path)
		if err != nil {
			ports = append(ports, uct.Device{Name: portName(device, uint8(i+1)), Unusable: err})
		} else {
			ports = append(ports, describePort(device, port))
		}
	}
	return ports
}

func portName(device *ibv.Context, num uint8) string { return fmt.Sprintf("%s:%d", device.Name(), num) }

func describePort(device *ibv.Context, port *ibv.Port) uct.Device {
	return uct.Device{Name: portName(device, port.Port), Description: fmt.Sprintf("%v; driver %s", port, device.Driver())}
}

// open opens the named port, or with "" the first usable one.
func (h Hardware) open(name string) (*ibv.Context, *ibv.Port, error) {
	card, num, err := ibpath.ParsePortName(name)
	if err != nil {
		return nil, nil, err
	}
	if card == "" {
		return h.openFirst()
	}
	device, err := ibv.Open(card)
	if err != nil {
		return nil, nil, err
	}
	port, err := device.Port(num, h.Path)
	if err != nil {
		return nil, nil, errors.Join(err, device.Close())
	}
	return device, port, nil
}

// openFirst does not leave the choice to ibv, since Path may suit only one port.
func (h Hardware) openFirst() (*ibv.Context, *ibv.Port, error) {
	cards, err := ibv.Devices()
	if err == nil && len(cards) == 0 {
		err = fmt.Errorf("%w: %w on this machine", ucs.ErrUnreachable, ibv.ErrNoDevice)
	}
	for _, card := range cards {
		device, port, reason := h.open(card.Name)
		if reason == nil {
			return device, port, nil
		}
		err = errors.Join(err, reason)
	}
	return nil, nil, err
}
