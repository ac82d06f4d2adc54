package ibv

import (
	"context"
	"time"
)

// drainMarkers is the room that every completion queue keeps for Drain.
const drainMarkers = 2

// Drain fails the queue pair and waits until every request has completed, so
// that all its buffers are the caller's again. It polls the pair's completion
// queues, which nothing else may do meanwhile, and passes all that it finds
// there to handle, other pairs' completions too. handle may be nil.
//
// If ctx ends first, close the pair; the queues may yet yield completions with
// [ReservedID], which mean nothing.
func (qp *QP) Drain(ctx context.Context, handle func(WC)) error {
	d := drain{qp: qp, handle: handle, needSend: qp.cfg.hasSendQueue(), needRecv: qp.cfg.hasRecvQueue()}
	if err := qp.Fail(); err != nil {
		return err
	}
	return retry(ctx, func() (bool, error) {
		if err := qp.obj.use(d.mark); err != nil {
			return false, err
		}
		// This is read before polling, since the event follows the last completion.
		srqDone := qp.leftSRQ()
		if err := d.poll(qp.cfg.SendCQ); err != nil {
			return false, err
		}
		err := d.poll(qp.cfg.RecvCQ)
		return srqDone && !d.needSend && !d.needRecv && d.markers == 0, err
	})
}

// StopReceiving fails the queue pair, and waits until it takes no more from its shared
// receive queue and has completed what it took. Unlike [QP.Drain] it polls nothing, so
// other goroutines may go on using the completion queues.
func (qp *QP) StopReceiving(ctx context.Context) error {
	if err := qp.Fail(); err != nil {
		return err
	}
	return retry(ctx, func() (bool, error) {
		err := qp.obj.use(qp.obj.ctx.readEvents)
		return qp.leftSRQ(), err
	})
}

func (qp *QP) leftSRQ() bool { return qp.cfg.SRQ == nil || qp.tookLastReceive.Load() }

// retry calls try, with growing pauses, until it is done or fails, or ctx ends.
func retry(ctx context.Context, try func() (done bool, err error)) error {
	for pause := 10 * time.Microsecond; ; pause = min(2*pause, time.Millisecond) {
		if done, err := try(); done || err != nil {
			return err
		}
		if err := ctx.Err(); err != nil {
			return err
		}
		time.Sleep(pause)
	}
}

// drain finds the end of each queue by posting a marker there. Counting would
// not do, since an unsignaled request may have finished without a trace.
type drain struct {
	qp                 *QP
	handle             func(WC)
	needSend, needRecv bool // that queue has had no room for its marker yet
	markers            int  // posted and not yet seen
}

func (d *drain) mark() error {
	qp := d.qp
	if d.needSend {
		n, err := qp.driver.postSend([]SendWR{{ID: ReservedID, Flags: Signaled}})
		if err != nil {
			return err
		}
		d.markers, d.needSend = d.markers+n, n == 0
	}
	if d.needRecv && qp.driver.postRecv([]RecvWR{{ID: ReservedID}}) == 1 {
		d.markers, d.needRecv = d.markers+1, false
		// Soft-RoCE has no receive doorbell, and looks at the queue only now.
		if err := qp.fail(); err != nil {
			return err
		}
	}
	return qp.obj.ctx.readEvents()
}

func (d *drain) poll(cq *CQ) error {
	if cq == nil {
		return nil
	}
	var wcs [16]WC
	// The bound keeps other pairs' traffic from holding this here for ever.
	for seen := 0; seen < cq.entries+drainMarkers; {
		n, err := cq.Poll(wcs[:])
		if n == 0 {
			return err
		}
		seen += n
		for _, wc := range wcs[:n] {
			switch {
			case wc.ID != ReservedID && d.handle != nil:
				d.handle(wc)
			case wc.ID == ReservedID && wc.QPN == d.qp.num:
				d.markers--
			}
		}
	}
	return nil
}
