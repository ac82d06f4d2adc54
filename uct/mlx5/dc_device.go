package mlx5

import (
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/gouct/gouct/devx"
	"github.com/gouct/gouct/internal/mlx5/mlx5hw"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/driver"
	"github.com/gouct/gouct/uct/internal/rcproto"
)

// A dcDevice is the rcproto.Device of a dc_mlx5 interface.
type dcDevice struct {
	reliable
	target *dcTarget   // of the endpoints that have none of their own
	origin *devx.Local // the port, as it stood when the target was made
	roster roster
	pool   initiatorPool
}

// A dcTarget is a DC target, and the key that each request to it must carry. That is random,
// so that no old address reaches it.
type dcTarget struct {
	*devx.DCT
	key uint64
}

func (t DC) newInterface(d *domain, host *driver.InterfaceHost, config uct.InterfaceConfig) (driver.Interface, error) {
	dev := &dcDevice{reliable: reliable{config: t.RC, caps: d.device.Caps()}}
	dev.messageKind, dev.bySeat = mlx5hw.KindReceivedImm, &dev.roster
	dev.pool.dev, dev.pool.limit = dev, t.Initiators
	if err := dev.open(t, d, host); err != nil {
		return nil, errors.Join(err, dev.Close())
	}
	return rcproto.NewInterface(host, config, t.RC, dev)
}

func (dev *dcDevice) open(t DC, d *domain, host *driver.InterfaceHost) (err error) {
	slots := dev.config.ReceiveBuffers + 1 // one stays free, as the list's tail
	if err := dev.queues.open(d, host, dev.config.SendCQ, slots); err != nil {
		return err
	}
	if err := dev.openPlainQueue(devx.SRQConfig{Entries: slots}); err != nil {
		return err
	}
	dev.mapSharedQueue()
	if !t.NoDeviceMemory {
		dev.openStage()
	}
	dev.origin, err = d.live.Current()
	if err != nil {
		return err
	}
	dev.target, err = dev.newTarget()
	return err
}

func (dev *dcDevice) newTarget() (*dcTarget, error) {
	var random [8]byte
	_, _ = rand.Read(random[:]) // never fails
	key := binary.LittleEndian.Uint64(random[:])
	object, err := dev.pd.CreateDCT(devx.DCTConfig{
		Local: dev.origin, SRQ: dev.srqObject, CQ: dev.recvCQ.object, Key: key,
		Scatter: dev.caps.ScatterToCQE && dev.recvCQ.object.Stride == 128,
	})
	if err != nil {
		return nil, err
	}
	return &dcTarget{object, key}, nil
}

func (dev *dcDevice) Limits() rcproto.Limits {
	limits := dev.limits(globalAddressSize, dev.caps.DC.Atomics)
	limits.Dynamic, limits.Reorders = true, !dev.caps.DC.InOrder
	return limits
}

func (dev *dcDevice) NewQueuePair(ep *rcproto.Endpoint) (rcproto.QueuePair, error) {
	if now := ep.Local(); now.GID.Index != dev.origin.GID.Index || now.PkeyIndex != dev.origin.PkeyIndex {
		return nil, fmt.Errorf("%w: the address or partition of the DC target has moved in the port's table", ucs.ErrDeviceChanged)
	}
	if err := dev.pool.growFor(dev.roster.count+1, ep.Host()); err != nil {
		return nil, err
	}
	q := &dcPair{ep: ep, dev: dev, target: dev.target}
	if err := dev.roster.add(q); err != nil {
		return nil, err
	}
	if !ep.Host().Config().OwnTarget {
		return q, nil
	}
	err := ep.Host().Command(func() (err error) {
		q.target, err = dev.newTarget()
		return err
	})
	if err != nil {
		return nil, errors.Join(err, q.Close())
	}
	return q, nil
}

func (dev *dcDevice) Poll(iface *rcproto.Interface) (n int) {
	if cqe := dev.recvCQ.Peek(); cqe != nil {
		n = dev.pollReceives(iface, cqe)
	}
	if cqe := dev.sendCQ.Peek(); cqe != nil {
		n += dev.pollSends(cqe)
	}
	return n
}

func (dev *dcDevice) pollSends(cqe *mlx5hw.CQE) (n int) {
	for ; cqe != nil && n < pollBatch; cqe, n = dev.sendCQ.Peek(), n+1 {
		dev.sendCQ.Consume()
		if in := dev.pool.byNumber.Get(cqe.QPN()); in != nil {
			in.completed(cqe)
		}
	}
	dev.sendCQ.Publish()
	return n
}

// Close takes the target first, since peers may still be sending to its buffers.
func (dev *dcDevice) Close() error {
	var err error
	if dev.target != nil {
		err = dev.target.Close()
	}
	return errors.Join(err, dev.queues.Close())
}
