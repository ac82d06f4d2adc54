package verbs

import (
	"errors"
	"fmt"

	"github.com/gouct/gouct/ibv"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/driver"
	"github.com/gouct/gouct/uct/internal/rcproto"
	"github.com/gouct/gouct/uct/rc"
)

// Transport is rc_verbs: reliable connections with active messages, put, get,
// and 64-bit add and compare-and-swap. The zero value is right.
type Transport struct {
	Hardware
	// RC sizes the queues and the flow control window.
	RC rc.Config
}

// Name returns "rc_verbs".
func (Transport) Name() string { return "rc_verbs" }

// Capabilities implements uct.Transport.
func (Transport) Capabilities() uct.Capabilities {
	return uct.Capabilities{Medium: uct.Fabric}
}

// Open implements uct.Transport.
func (t Transport) Open(device string) (_ *uct.Domain, err error) {
	t.RC, err = rcproto.Complete(t.RC)
	if err != nil {
		return nil, err
	}
	return t.openDomain(t.Name(), device, t.newInterface)
}

const (
	// These two make a request's variable part 128 bytes.
	maxInline = 124
	maxGather = 8

	// receiveBit marks the ID of a receive, whose other bits are its buffer. A
	// send's ID is the count of its queue pair's posts, itself included.
	receiveBit = 1 << 63
)

// An rcDevice is the rcproto.Device of an rc_verbs interface.
type rcDevice struct {
	queue
	config      rc.Config
	maxTransfer int
	srq         *ibv.SRQ
	iface       *rcproto.Interface
	pairs       rcproto.Table[queuePair]
	open        map[*queuePair]struct{}
	outbox      outbox
	ledger      *ledger // nil unless the device loses receives
}

func (t Transport) newInterface(d *domain, host *driver.InterfaceHost, config uct.InterfaceConfig) (driver.Interface, error) {
	dev := &rcDevice{config: t.RC, open: map[*queuePair]struct{}{}}
	err := dev.build(d, host)
	if err != nil {
		return nil, errors.Join(err, dev.Close())
	}
	dev.iface, err = rcproto.NewInterface(host, config, t.RC, dev)
	if err != nil {
		return nil, err
	}
	return dev.iface, nil
}

func (dev *rcDevice) build(d *domain, host *driver.InterfaceHost) error {
	attr, err := d.port.Query()
	if err != nil {
		return err
	}
	dev.maxTransfer = int(attr.MaxMessage)
	if err := dev.queue.open(d, host, dev.config.SendCQ+dev.config.ReceiveBuffers); err != nil {
		return err
	}
	if dev.srq, err = d.pd.CreateSRQ(ibv.SRQConfig{MaxWR: dev.config.ReceiveBuffers}); err != nil {
		return err
	}
	dev.own(dev.srq)
	if dev.isSoftRoCE() {
		dev.ledger = newLedger(dev.config.ReceiveBuffers)
	}
	return nil
}

func (dev *rcDevice) isSoftRoCE() bool { return dev.device.Driver() == "rxe" }

func (dev *rcDevice) Limits() rcproto.Limits {
	attr := dev.device.Attr()
	gather := min(maxGather, attr.MaxSGE, attr.MaxReadSGE)
	limits := rcproto.Limits{
		MaxUnits: 1, MaxInlineSend: maxInline, MaxInlineWrite: maxInline,
		MaxSendGather: gather, MaxGather: gather, MaxTransfer: dev.maxTransfer,
		// When Soft-RoCE must resend a fenced request, it waits for the reads and
		// atomics behind that too, and so for ever.
		NoFence: dev.isSoftRoCE(),
		// It answers a resent send or write with the number of the last atomic that
		// it ran, and takes that answer for the atomic's, with no value.
		LoneFetch:         dev.isSoftRoCE(),
		PostsDelayRetries: dev.isSoftRoCE(),
		// Verbs do not tell whether a card's fabric has adaptive routing.
		Reorders: !dev.isSoftRoCE(),
	}
	if attr.Atomics {
		limits.Atomic64 = 1<<uct.AtomicAdd | 1<<uct.AtomicCompareSwap
	}
	return limits
}

func (dev *rcDevice) Register(buf []byte) (uint32, error) {
	mr, err := dev.register(buf, ibv.LocalWrite)
	if err != nil {
		return 0, err
	}
	return mr.LKey(), nil
}

func (dev *rcDevice) Expose(buf []byte) (rcproto.Remote, error) {
	mr, err := dev.register(buf, ibv.RemoteRead)
	if err != nil {
		return rcproto.Remote{}, err
	}
	return rcproto.Remote(mr.Remote(0)), nil
}

func (dev *rcDevice) PostReceives(iface *rcproto.Interface, buffers []int) {
	for _, buffer := range buffers {
		sgl := [1]ibv.SGE{sge(iface.ReceiveBuffer(buffer))}
		if _, err := dev.srq.PostRecv(ibv.RecvWR{ID: receiveBit | uint64(buffer), SGL: sgl[:]}); err != nil {
			dev.failAll(fmt.Errorf("post a receive: %w", err))
		} else if dev.ledger != nil {
			dev.ledger.post(buffer)
		}
	}
}

func sge(s rcproto.Segment) ibv.SGE { return ibv.SGE{Addr: s.Addr, Length: s.Length, LKey: s.Key} }

func (dev *rcDevice) failAll(err error) {
	for q := range dev.open {
		q.fail(fmt.Errorf("%w: %w", ucs.ErrDevice, err))
	}
}

func (dev *rcDevice) Poll(*rcproto.Interface) int {
	wcs, err := dev.poll()
	if err != nil {
		dev.failAll(err)
	}
	for i := range wcs {
		dev.completed(&wcs[i])
	}
	if dev.ledger != nil && dev.ledger.due() {
		dev.reclaim()
	}
	return len(wcs)
}

func (dev *rcDevice) completed(wc *ibv.WC) {
	q := dev.pairs.Get(wc.QPN)
	switch {
	case wc.ID&receiveBit != 0:
		dev.received(q, wc)
	case q != nil && wc.Status == ibv.StatusSuccess:
		q.ep.Retire(int(wc.ID - q.retired))
		q.retired = wc.ID
	}
	if q != nil && wc.Status != ibv.StatusSuccess && !q.ep.Stopped() {
		q.fail(completionError(wc.Status))
	}
}

// received takes a nil q for a queue pair that is gone.
func (dev *rcDevice) received(q *queuePair, wc *ibv.WC) {
	buffer := int(wc.ID &^ receiveBit)
	var from *rcproto.Endpoint
	if q != nil {
		from = q.ep
	}
	if dev.ledger != nil {
		if order := dev.ledger.complete(buffer); q != nil {
			q.past = order
		}
	}
	// A write with an immediate takes a receive too, but is no message of ours.
	if wc.Status == ibv.StatusSuccess && wc.Op == ibv.OpRecv {
		dev.iface.Arrived(from, buffer, int(wc.Len))
	} else {
		dev.iface.Unused(buffer)
	}
}

func (dev *rcDevice) reclaim() {
	dev.ledger.audit(func(order uint64) bool {
		for q := range dev.open {
			if q.past < order {
				return true
			}
		}
		return false
	}, dev.iface.Unused)
}

// completionError describes the first failed completion of a queue pair.
func completionError(status ibv.Status) error {
	switch status {
	case ibv.StatusFlushed: // we did not stop it, so the device did
		return fmt.Errorf("%w: the device stopped the connection, perhaps for an invalid request from the peer", ucs.ErrPeerFailed)
	case ibv.StatusLocalLength:
		return fmt.Errorf("%w: the peer sent a message that is too long", ucs.ErrProtocol)
	}
	return fmt.Errorf("%w: %w", status.Unwrap(), status)
}
