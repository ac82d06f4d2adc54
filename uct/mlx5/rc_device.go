package mlx5

import (
	"errors"
	"fmt"

	"github.com/gouct/gouct/devx"
	"github.com/gouct/gouct/internal/mlx5/mlx5hw"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/driver"
	"github.com/gouct/gouct/uct/internal/rcproto"
	"github.com/gouct/gouct/uct/rc"
)

// An rcDevice is the rcproto.Device of an rc_mlx5 interface.
type rcDevice struct {
	queues
	pairs   rcproto.Table[queuePair]
	srq     mlx5hw.SharedQueue
	buffers []int            // the receive buffer in each slot of srq
	encoded []mlx5hw.Segment // each receive buffer, as a slot names it

	config    rc.Config
	caps      devx.Caps
	srqObject *devx.SRQ
	stage     *devx.MKey // device memory, or nil
	staged    bool
	tags      int              // the receives that the device can match
	commands  mlx5hw.SendQueue // changes the list of them

	// drained reports, by serial number, the failed queue pairs that take no
	// more from srq.
	drained *devx.Events
	serials map[uint64]*queuePair // one for each connected devx.QP
	serial  uint64
}

const (
	// maxBlocks is the longest WQE that we build: what BlueFlame takes whole.
	maxBlocks = 4
	stageSize = 2 << 10
)

func (t Transport) newInterface(d *domain, host *driver.InterfaceHost, config uct.InterfaceConfig) (driver.Interface, error) {
	dev, err := t.newDevice(d, host)
	if err != nil {
		return nil, err
	}
	return rcproto.NewInterface(host, config, t.RC, dev)
}

func (t Transport) newDevice(d *domain, host *driver.InterfaceHost) (*rcDevice, error) {
	dev := &rcDevice{config: t.RC, caps: d.device.Caps(), serials: map[uint64]*queuePair{}}
	if err := dev.open(t, d, host); err != nil {
		return nil, errors.Join(err, dev.Close())
	}
	return dev, nil
}

func (dev *rcDevice) open(t Transport, d *domain, host *driver.InterfaceHost) (err error) {
	if !dev.caps.RC || dev.caps.MaxSendWQE < maxBlocks*mlx5hw.BlockSize {
		return fmt.Errorf("the device has no RC queue pairs with entries of %d bytes: %w", maxBlocks*mlx5hw.BlockSize, errors.ErrUnsupported)
	}
	slots := dev.config.ReceiveBuffers + 1 // one stays free, as the list's tail
	completions, openQueue := slots, dev.openPlainQueue
	if t.TagOffload {
		completions, openQueue = slots+tagCompletions, dev.openTagQueue
	}
	if err := dev.queues.open(d, host, dev.config.SendCQ, completions); err != nil {
		return err
	}
	if err := openQueue(devx.SRQConfig{Entries: slots}); err != nil {
		return err
	}
	dev.srq = *mlx5hw.NewSharedQueue(mlx5hw.Ring(dev.srqObject.Ring))
	dev.buffers = make([]int, dev.srqObject.Entries)

	dev.drained, err = d.device.OpenEvents()
	if err != nil {
		return err
	}
	dev.own(dev.drained)

	if !t.NoDeviceMemory && dev.uar.BlueFlameSize > 0 && dev.caps.DeviceMemory >= stageSize {
		// It pays only with write-combining, which BlueFlame shows to work.
		// All processes share the little that there is, and we can do without.
		if stage, err := d.pd.AllocDeviceMemory(stageSize); err == nil {
			dev.stage = stage
			dev.own(stage)
		}
	}
	return nil
}

func (dev *rcDevice) openPlainQueue(config devx.SRQConfig) (err error) {
	dev.srqObject, err = dev.pd.CreateRMP(config)
	if err == nil {
		dev.own(dev.srqObject)
	}
	return err
}

func (dev *rcDevice) Limits() rcproto.Limits {
	const (
		segment   = mlx5hw.SegmentSize
		room      = maxBlocks*mlx5hw.BlockSize - segment // after the control segment
		headerMax = 9*segment - mlx5hw.InlineHeaderSize
	)
	limits := rcproto.Limits{
		MaxUnits:        maxBlocks,
		MaxInlineSend:   room - mlx5hw.InlineHeaderSize,
		MaxInlineWrite:  room - segment - mlx5hw.InlineHeaderSize,
		MaxInlineHeader: headerMax,
		MaxSendGather:   (room - headerMax - mlx5hw.InlineHeaderSize) / segment,
		MaxGather:       room/segment - 1,
		MaxTags:         dev.tags,
		MaxTransfer:     dev.caps.MaxMessage,
		BigEndian32:     true,
		BigEndian64:     dev.caps.Atomics.BigEndian64,
		CanReorder:      dev.caps.ForcesOrder,
		Reorders:        !dev.caps.InOrder,
		RelaxedKeys:     dev.caps.RelaxedKeysOnly,
	}
	if dev.stage != nil {
		limits.MaxStaged = stageSize
	}
	limits.Atomic32, limits.Atomic64 = atomicsOf(dev.caps.Atomics)
	return limits
}

func (dev *rcDevice) Register(buf []byte) (uint32, error) {
	at, err := dev.makeKey(buf, devx.LocalWrite)
	return at.Key, err
}

func (dev *rcDevice) Expose(buf []byte) (rcproto.Remote, error) {
	return dev.makeKey(buf, devx.RemoteRead)
}

func (dev *rcDevice) makeKey(buf []byte, access devx.Access) (rcproto.Remote, error) {
	key, err := dev.pd.Register(buf, access)
	if err != nil {
		return rcproto.Remote{}, err
	}
	dev.own(key)
	return rcproto.Remote{Addr: key.Addr, Key: key.Key}, nil
}

func (dev *rcDevice) PostReceives(iface *rcproto.Interface, buffers []int) {
	if dev.encoded == nil {
		dev.encoded = make([]mlx5hw.Segment, dev.config.ReceiveBuffers)
		for i := range dev.encoded {
			buffer := iface.ReceiveBuffer(i)
			dev.encoded[i].SetData(buffer.Addr, buffer.Length, buffer.Key)
		}
	}
	dev.srq.PostEach(buffers, dev.encoded, dev.buffers)
	dev.srq.Ring()
}

func (dev *rcDevice) Stage(head, payload []byte) (rcproto.Segment, bool) {
	if dev.staged {
		return rcproto.Segment{}, false
	}
	dev.staged = true
	mlx5hw.WriteDeviceMemory(dev.stage.Bytes, head, payload)
	return rcproto.Segment{Addr: dev.stage.Addr, Length: uint32(len(head) + len(payload)), Key: dev.stage.Key}, true
}

func (dev *rcDevice) Unstage() { dev.staged = false }
