package mlx5

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/gouct/gouct/devx"
	"github.com/gouct/gouct/internal/mlx5/mlx5hw"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/rcproto"
	"github.com/gouct/gouct/uct/rc"
)

// DC is dc_mlx5: the operations of rc_mlx5, for thousands of peers. An endpoint has no
// queue pair of its own. An interface receives through one DC target, and its endpoints
// take turns on a few send queues, the initiators.
//
// It needs DEVX, and the same MTU at both ends. The zero value is right.
type DC struct {
	Hardware
	// RC sizes the queues and the flow control window. Its SendQueue is the length of
	// each initiator.
	RC rc.Config
	// Initiators is how many endpoints can have operations on the wire at once. Those
	// of the others wait their turn. The default is 32.
	Initiators int
	// NoDeviceMemory is as for Transport.
	NoDeviceMemory bool
}

const (
	defaultInitiators = 32
	maxInitiators     = 1024
)

// Name returns "dc_mlx5".
func (DC) Name() string { return "dc_mlx5" }

// Capabilities implements uct.Transport.
func (DC) Capabilities() uct.Capabilities {
	return uct.Capabilities{Medium: uct.Fabric}
}

// Devices implements uct.Transport. A device without DC is listed as unusable.
func (t DC) Devices() ([]uct.Device, error) {
	t.lacks = lacksDC
	return t.Hardware.Devices()
}

// Open implements uct.Transport. An empty name never chooses the model. For a device
// without DC, the error matches errors.ErrUnsupported.
func (t DC) Open(device string) (_ *uct.Domain, err error) {
	t.RC, err = rcproto.Complete(t.RC)
	if err != nil {
		return nil, err
	}
	t.lacks, t.Initiators = lacksDC, cmp.Or(t.Initiators, defaultInitiators)
	if t.Initiators < 1 || t.Initiators > maxInitiators {
		return nil, fmt.Errorf("%w: DC.Initiators is %d, outside 1 to %d", ucs.ErrInvalid, t.Initiators, maxInitiators)
	}
	return t.openDomain(t.Name(), device, t.newInterface)
}

func lacksDC(device *devx.Device) error {
	if err := device.CheckDC(); err != nil {
		return err
	}
	if device.Caps().DC.MaxSendWQE < maxBlocks*mlx5hw.BlockSize {
		return fmt.Errorf("the device's DC has no entries of %d bytes: %w", maxBlocks*mlx5hw.BlockSize, errors.ErrUnsupported)
	}
	return nil
}
