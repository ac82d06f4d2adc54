package mlx5

import (
	"errors"
	"fmt"
	"strings"

	"github.com/gouct/gouct/devx"
	"github.com/gouct/gouct/internal/rdma/ibpath"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// Hardware holds the settings that the mlx5 transports share. The zero value is
// right.
//
// A device is named as "mlx5_0:1", or "mlx5_0" for its first active port. A
// suffix "/devx" or "/verbs" overrides Mode.
type Hardware struct {
	// Mode chooses between DEVX and kernel-created queues. The default is DEVX
	// where that is allowed.
	Mode devx.Mode
	// Path overrides the choice of GID, MTU, service level and timeouts.
	Path devx.PathOptions
	// CQESize is 64 or 128: larger entries carry messages of up to 64 bytes
	// rather than 32. The default is 128 for receives and 64 for sends.
	CQESize int
	// NoBlueFlame rings plain doorbells, and leaves the device to fetch each
	// entry.
	NoBlueFlame bool
	// Sim, if set, opens the device named "sim": an mlx5sim adapter's Open.
	Sim func() (devx.Driver, error)
}

// SimDevice is the name of the device that Hardware.Sim opens.
const SimDevice = "sim"

var simDevice = uct.Device{Name: SimDevice, Description: "software model of a ConnectX, in this process", Model: true}

// A port is an open device, and the port of it that was asked for.
type port struct {
	info   uct.Device
	device *devx.Device
	local  *devx.Local
}

// Devices implements uct.Transport.
func (h Hardware) Devices() ([]uct.Device, error) {
	cards, err := devx.List()
	var devices []uct.Device
	for _, card := range cards {
		devices = append(devices, h.describe(card)...)
	}
	if h.Sim != nil {
		devices = append(devices, simDevice)
	}
	return devices, err
}

func (h Hardware) describe(card devx.DeviceInfo) (ports []uct.Device) {
	if card.Err != nil {
		return []uct.Device{{Name: card.Name, Unusable: card.Err}}
	}
	device, err := devx.OpenKernel(card.Name, h.Mode)
	if err != nil {
		return []uct.Device{{Name: card.Name, Unusable: err}}
	}
	defer func() { _ = device.Close() }() // it was only looked at
	for num := 1; num <= device.Caps().Ports; num++ {
		ports = append(ports, h.portOf(device, card.Name, num).info)
	}
	return ports
}

func (h Hardware) portOf(device *devx.Device, card string, num int) port {
	p := port{info: uct.Device{Name: fmt.Sprintf("%s:%d", card, num)}, device: device}
	if p.local, p.info.Unusable = device.Local(num, h.Path); p.info.Unusable != nil {
		return p
	}
	p.info.Description = p.local.String() + "; DEVX"
	if why := device.Fallback(); why != nil {
		p.info.Description = fmt.Sprintf("%v; kernel-created queues, because: %v", p.local, why)
	}
	return p
}

func (h Hardware) open(name string) (port, error) {
	if h.CQESize != 0 && h.CQESize != 64 && h.CQESize != 128 {
		return port{}, fmt.Errorf("%w: CQESize is %d, not 64 or 128", ucs.ErrInvalid, h.CQESize)
	}
	name = strings.TrimSpace(name)
	card, num, err := h.parseName(name)
	if err != nil {
		return port{}, err
	}
	if strings.EqualFold(card, SimDevice) {
		return h.openSim(num)
	}
	cards, err := devx.List()
	if err != nil {
		return port{}, err
	}
	var reasons []error
	for _, c := range cards {
		if card != "" && !strings.EqualFold(card, c.Name) {
			continue
		}
		device, err := devx.OpenKernel(c.Name, h.Mode)
		if err == nil {
			var p port
			if p, err = h.firstActive(device, c.Name, num); err == nil {
				return p, nil
			}
		}
		reasons = append(reasons, err)
	}
	switch {
	case len(reasons) > 0:
		return port{}, errors.Join(reasons...)
	case card == "":
		return port{}, fmt.Errorf("%w: this machine has no mlx5 device", ucs.ErrUnreachable)
	}
	return port{}, fmt.Errorf("%w: this machine has no mlx5 device %q", ucs.ErrInvalid, card)
}

// parseName splits a device's name, and applies its suffix to h.
func (h *Hardware) parseName(name string) (card string, num int, err error) {
	name, mode, _ := strings.Cut(name, "/")
	switch strings.ToLower(mode) {
	case "":
	case "devx":
		h.Mode = devx.ForceDEVX
	case "verbs":
		h.Mode = devx.ForceVerbs
	default:
		return "", 0, fmt.Errorf("%w: a device's name may end in /devx or /verbs, not /%s", ucs.ErrInvalid, mode)
	}
	card, port, err := ibpath.ParsePortName(name)
	return card, int(port), err
}

// firstActive returns port num, or with zero the first that works. If it fails
// it closes the device.
func (h Hardware) firstActive(device *devx.Device, card string, num int) (port, error) {
	first, last := num, num
	if num == 0 {
		first, last = 1, max(device.Caps().Ports, 1)
	}
	var reasons []error
	for num := first; num <= last; num++ {
		p := h.portOf(device, card, num)
		if p.info.Unusable == nil {
			return p, nil
		}
		reasons = append(reasons, fmt.Errorf("%s: %w", p.info.Name, p.info.Unusable))
	}
	return port{}, errors.Join(append(reasons, device.Close())...)
}

func (h Hardware) openSim(num int) (port, error) {
	switch {
	case h.Sim == nil:
		return port{}, fmt.Errorf("%w: the device %q needs Hardware.Sim to be set", ucs.ErrInvalid, SimDevice)
	case h.Mode == devx.ForceVerbs:
		return port{}, fmt.Errorf("%w: the device %q has no kernel to create its queues", ucs.ErrInvalid, SimDevice)
	}
	driver, err := h.Sim()
	if err != nil {
		return port{}, err
	}
	device, err := devx.Open(driver)
	if err != nil {
		return port{}, err
	}
	p, err := h.firstActive(device, SimDevice, num)
	p.info = simDevice
	return p, err
}
