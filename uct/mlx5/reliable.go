package mlx5

import (
	"github.com/gouct/gouct/devx"
	"github.com/gouct/gouct/internal/mlx5/mlx5hw"
	"github.com/gouct/gouct/uct/internal/rcproto"
	"github.com/gouct/gouct/uct/rc"
)

// reliable is the part of an rcproto.Device that rc_mlx5 and dc_mlx5 share: the
// shared receive queue, registered buffers and device memory.
type reliable struct {
	queues
	srq     mlx5hw.BufferQueue
	encoded []mlx5hw.Segment // each receive buffer, as a slot names it

	// A message's CQE has the kind messageKind. It names its endpoint by a queue pair in
	// byQueuePair or, on DC, by an immediate in bySeat.
	messageKind mlx5hw.Kind
	byQueuePair rcproto.Table[rcproto.Endpoint]
	bySeat      *roster
	tags        int // the receives that the device can match

	config    rc.Config
	caps      devx.Caps
	srqObject *devx.SRQ
	stage     *devx.MKey // device memory, or nil
	staged    bool
}

const (
	// maxBlocks is the longest WQE that we build: what BlueFlame takes whole.
	maxBlocks = mlx5hw.TemplateBlocks
	stageSize = 2 << 10
)

func (dev *reliable) mapSharedQueue() {
	dev.srq.Init(mlx5hw.NewSharedQueue(mlx5hw.Ring(dev.srqObject.Ring)))
}

func (dev *reliable) openStage() {
	if dev.uar.BlueFlameSize > 0 && dev.caps.DeviceMemory >= stageSize {
		// It pays only with write-combining, which BlueFlame shows to work.
		// All processes share the little that there is, and we can do without.
		if stage, err := dev.pd.AllocDeviceMemory(stageSize); err == nil {
			dev.stage = stage
			dev.own(stage)
		}
	}
}

func (dev *reliable) openPlainQueue(config devx.SRQConfig) (err error) {
	dev.srqObject, err = dev.pd.CreateRMP(config)
	if err == nil {
		dev.own(dev.srqObject)
	}
	return err
}

// limits are those of entries that spend addressSize bytes on saying where they go.
func (dev *reliable) limits(addressSize int, atomics devx.AtomicCaps) rcproto.Limits {
	const (
		segment   = mlx5hw.SegmentSize
		headerMax = 9*segment - mlx5hw.InlineHeaderSize
	)
	room := maxBlocks*mlx5hw.BlockSize - segment - addressSize // after the control segment
	limits := rcproto.Limits{
		MaxUnits:        maxBlocks,
		MaxInlineSend:   room - mlx5hw.InlineHeaderSize,
		MaxInlineWrite:  room - segment - mlx5hw.InlineHeaderSize,
		MaxInlineHeader: headerMax,
		MaxSendGather:   (room - headerMax - mlx5hw.InlineHeaderSize) / segment,
		MaxGather:       room/segment - 1,
		MaxTransfer:     dev.caps.MaxMessage,
		BigEndian32:     true,
		BigEndian64:     atomics.BigEndian64,
		RelaxedKeys:     dev.caps.RelaxedKeysOnly,
	}
	if dev.stage != nil {
		limits.MaxStaged = stageSize
	}
	limits.Atomic32, limits.Atomic64 = atomicsOf(atomics)
	return limits
}

func (dev *reliable) Register(buf []byte) (uint32, error) {
	at, err := dev.makeKey(buf, devx.LocalWrite)
	return at.Key, err
}

func (dev *reliable) Expose(buf []byte) (rcproto.Remote, error) {
	return dev.makeKey(buf, devx.RemoteRead)
}

func (dev *reliable) makeKey(buf []byte, access devx.Access) (rcproto.Remote, error) {
	key, err := dev.pd.Register(buf, access)
	if err != nil {
		return rcproto.Remote{}, err
	}
	dev.own(key)
	return rcproto.Remote{Addr: key.Addr, Key: key.Key}, nil
}

func (dev *reliable) Stage(head, payload []byte) (rcproto.Segment, bool) {
	if dev.staged {
		return rcproto.Segment{}, false
	}
	dev.staged = true
	mlx5hw.WriteDeviceMemory(dev.stage.Bytes, head, payload)
	return rcproto.Segment{Addr: dev.stage.Addr, Length: uint32(len(head) + len(payload)), Key: dev.stage.Key}, true
}

func (dev *reliable) Unstage() { dev.staged = false }
