package mlx5

import (
	"cmp"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/gouct/gouct/devx"
	"github.com/gouct/gouct/internal/rdma/ibpath"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/rdmaport"
)

// Hardware holds the settings that the mlx5 transports share. The zero value is
// right.
//
// A device is named as "mlx5_0:1", or "mlx5_0" for its first active port. After
// that, "@10.0.0.1" overrides Path.GID, and then "/devx" or "/verbs" overrides Mode.
type Hardware struct {
	// Mode chooses between DEVX and kernel-created queues. The default is DEVX
	// where that is allowed.
	Mode devx.Mode
	// Path overrides the choice of GID, MTU, service level and timeouts.
	Path devx.PathOptions
	// ECE chooses the vendor's options for reliable connections, and should be the
	// same at both ends. Zero leaves them to the firmware.
	ECE devx.ECE
	// CQESize is 64 or 128: larger entries carry messages of up to 64 bytes
	// rather than 32. The default is 128 for receives and 64 for sends.
	CQESize int
	// NoBlueFlame rings plain doorbells, and leaves the device to fetch each
	// entry.
	NoBlueFlame bool
	// Sim, if set, opens the device named "sim": an mlx5sim adapter's Open.
	Sim func() (devx.Driver, error)
	// MoreSims open the devices named "sim1", "sim2" and so on.
	MoreSims []func() (devx.Driver, error)

	// lacks, if set, says why a device does not suit the transport.
	lacks func(*devx.Device) error
}

// SimDevice is the name of the device that Hardware.Sim opens.
const SimDevice = "sim"

// A card is a device that may be opened: the kernel's, or a model.
type card struct {
	name  string
	model bool
	open  func() (*devx.Device, error)
}

// A port is an open device, and the port of it that was asked for.
type port struct {
	info   uct.Device
	device *devx.Device
	local  *devx.Local
}

func (h Hardware) kernelCards() (cards []card, err error) {
	found, err := devx.List()
	for _, c := range found {
		cards = append(cards, card{name: c.Name, open: func() (*devx.Device, error) {
			if c.Err != nil {
				return nil, c.Err
			}
			return devx.OpenKernel(c.Name, h.Mode)
		}})
	}
	return cards, err
}

func (h Hardware) modelCards() (cards []card) {
	for i, open := range append([]func() (devx.Driver, error){h.Sim}, h.MoreSims...) {
		if open == nil {
			continue
		}
		name := SimDevice
		if i > 0 {
			name += strconv.Itoa(i)
		}
		cards = append(cards, card{name, true, func() (*devx.Device, error) {
			if h.Mode == devx.ForceVerbs {
				return nil, fmt.Errorf("%w: the device %q has no kernel to create its queues", ucs.ErrInvalid, name)
			}
			driver, err := open()
			if err != nil {
				return nil, err
			}
			return devx.Open(driver)
		}})
	}
	return cards
}

// Devices implements uct.Transport.
func (h Hardware) Devices() ([]uct.Device, error) {
	cards, err := h.kernelCards()
	return h.describe(append(cards, h.modelCards()...)), err
}

func (h Hardware) describe(cards []card) (ports []uct.Device) {
	for _, c := range cards {
		device, err := c.open()
		if err != nil {
			ports = append(ports, uct.Device{Name: c.name, Model: c.model, Unusable: err})
			continue
		}
		for num := 1; num <= device.Caps().Ports; num++ {
			ports = append(ports, h.portOf(device, c, num, "").info)
		}
		_ = device.Close() // it was only looked at
	}
	return ports
}

// portOf takes the suffix of rdmaport.CutAddress.
func (h Hardware) portOf(device *devx.Device, c card, num int, suffix string) port {
	name := fmt.Sprintf("%s:%d", c.name, num)
	if c.model && num == 1 {
		name = c.name
	}
	p := port{device: device}
	attr, err := device.Port(num)
	if err == nil && h.lacks != nil {
		err = h.lacks(device)
	}
	if err == nil {
		p.local, err = ibpath.NewLocal(&attr, device.Caps().MaxReadDepth, h.Path)
	}
	if err != nil {
		p.info = uct.Device{Name: name, Model: c.model, Unusable: err}
		return p
	}
	p.info = rdmaport.Describe(name, suffix, &attr, p.local)
	switch why := device.Fallback(); {
	case c.model:
		p.info.Model, p.info.Description = true, "software model of a ConnectX, in this process"
	case why != nil:
		p.info.Description = fmt.Sprintf("%v; kernel-created queues, because: %v", p.local, why)
	default:
		p.info.Description = p.local.String() + "; DEVX"
	}
	return p
}

func (h Hardware) open(name string) (_ port, err error) {
	if h.CQESize != 0 && h.CQESize != 64 && h.CQESize != 128 {
		return port{}, fmt.Errorf("%w: CQESize is %d, not 64 or 128", ucs.ErrInvalid, h.CQESize)
	}
	name, err = h.cutMode(strings.TrimSpace(name))
	if err != nil {
		return port{}, err
	}
	name, suffix := rdmaport.CutAddress(name, &h.Path)
	cards, listErr := h.kernelCards()
	if name == "" {
		name, err = rdmaport.Best(h.describe(cards))
		if name == "" {
			return port{}, cmp.Or(err, listErr, fmt.Errorf("%w: this machine has no mlx5 device", ucs.ErrUnreachable))
		}
	}
	name, num, err := ibpath.ParsePortName(name)
	if err != nil {
		return port{}, err
	}
	for _, c := range append(h.modelCards(), cards...) {
		if strings.EqualFold(name, c.name) {
			return h.firstActive(c, int(num), suffix)
		}
	}
	if strings.EqualFold(name, SimDevice) {
		return port{}, fmt.Errorf("%w: the device %q needs Hardware.Sim to be set", ucs.ErrInvalid, SimDevice)
	}
	return port{}, cmp.Or(listErr, fmt.Errorf("%w: this machine has no mlx5 device %q", ucs.ErrInvalid, name))
}

// cutMode takes the mode from the end of a device's name, and applies it to h.
func (h *Hardware) cutMode(name string) (rest string, err error) {
	rest, mode, _ := strings.Cut(name, "/")
	switch strings.ToLower(mode) {
	case "":
	case "devx":
		h.Mode = devx.ForceDEVX
	case "verbs":
		h.Mode = devx.ForceVerbs
	default:
		return "", fmt.Errorf("%w: a device's name may end in /devx or /verbs, not /%s", ucs.ErrInvalid, mode)
	}
	return rest, nil
}

// firstActive opens port num, or with zero the first that works.
func (h Hardware) firstActive(c card, num int, suffix string) (port, error) {
	device, err := c.open()
	if err != nil {
		return port{}, err
	}
	first, last := num, num
	if num == 0 {
		first, last = 1, max(device.Caps().Ports, 1)
	}
	var reasons []error
	for num := first; num <= last; num++ {
		p := h.portOf(device, c, num, suffix)
		if p.info.Unusable == nil {
			return p, nil
		}
		reasons = append(reasons, fmt.Errorf("%s: %w", p.info.Name, p.info.Unusable))
	}
	return port{}, errors.Join(append(reasons, device.Close())...)
}
