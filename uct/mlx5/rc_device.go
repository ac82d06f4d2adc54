package mlx5

import (
	"errors"
	"fmt"

	"github.com/gouct/gouct/devx"
	"github.com/gouct/gouct/internal/mlx5/mlx5hw"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/driver"
	"github.com/gouct/gouct/uct/internal/rcproto"
)

// An rcDevice is the rcproto.Device of an rc_mlx5 interface.
type rcDevice struct {
	reliable
	pairs    rcproto.Table[queuePair]
	commands mlx5hw.SendQueue // changes the tag list
	strides  *strideQueue     // nil without Transport.MultiPacket

	// drained reports, by serial number, the failed queue pairs that take no
	// more from srq.
	drained *devx.Events
	serials map[uint64]*queuePair // one for each connected devx.QP
	serial  uint64
}

func (t Transport) newInterface(d *domain, host *driver.InterfaceHost, config uct.InterfaceConfig) (driver.Interface, error) {
	dev, err := t.newDevice(d, host)
	if err != nil {
		return nil, err
	}
	return rcproto.NewInterface(host, config, t.RC, dev)
}

func (t Transport) newDevice(d *domain, host *driver.InterfaceHost) (*rcDevice, error) {
	dev := &rcDevice{reliable: reliable{config: t.RC, caps: d.device.Caps(), messageKind: mlx5hw.KindReceived}, serials: map[uint64]*queuePair{}}
	if err := dev.open(t, d, host); err != nil {
		return nil, errors.Join(err, dev.Close())
	}
	return dev, nil
}

func (dev *rcDevice) open(t Transport, d *domain, host *driver.InterfaceHost) (err error) {
	if !dev.caps.RC || dev.caps.MaxSendWQE < maxBlocks*mlx5hw.BlockSize {
		return fmt.Errorf("the device has no RC queue pairs with entries of %d bytes: %w", maxBlocks*mlx5hw.BlockSize, errors.ErrUnsupported)
	}
	queue := devx.SRQConfig{Entries: dev.config.ReceiveBuffers + 1} // one stays free, as the list's tail
	completions, openQueue := queue.Entries, dev.openPlainQueue
	if t.TagOffload {
		completions, openQueue = completions+tagCompletions, dev.openTagQueue
	}
	if t.MultiPacket {
		queue = devx.SRQConfig{Entries: dev.config.ReceiveBuffers/stridesPerSlot + 1, Buffers: stridesPerSlot, PacketSize: strideSize}
	}
	if err := dev.queues.open(d, host, dev.config.SendCQ, completions); err != nil {
		return err
	}
	if err := openQueue(queue); err != nil {
		return err
	}
	dev.mapSharedQueue()
	if t.MultiPacket {
		dev.strides = &strideQueue{slots: make([]strideSlot, dev.srqObject.Entries), begun: map[uint32]struct{}{}}
	}

	dev.drained, err = d.device.OpenEvents()
	if err != nil {
		return err
	}
	dev.own(dev.drained)

	if !t.NoDeviceMemory {
		dev.openStage()
	}
	return nil
}

func (dev *rcDevice) Limits() rcproto.Limits {
	limits := dev.limits(0, dev.caps.Atomics)
	limits.MaxTags, limits.CanReorder, limits.Reorders = dev.tags, dev.caps.ForcesOrder, !dev.caps.InOrder
	if dev.strides != nil {
		limits.PacketSize = strideSize
	}
	return limits
}
