package mlx5

import (
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/gouct/gouct/devx"
	"github.com/gouct/gouct/internal/fifo"
	"github.com/gouct/gouct/internal/mlx5/mlx5hw"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct/internal/driver"
	"github.com/gouct/gouct/uct/internal/rcproto"
)

// An initiatorPool shares an interface's DC initiators among its endpoints.
//
// An initiator carries the work of one endpoint at a time, its owner, and changes hands
// only when all of that has completed. So an endpoint's operations stay in order, and an
// error, which stops the initiator and discards all its work, concerns the owner alone.
//
// An endpoint that finds every initiator busy joins a line. While there is a line, each
// owner's turn ends with its next completion: what it posts from then on waits, and it
// joins the line when its initiator is empty. No turn is thus much longer than one send
// queue. Without a line, an owner keeps even an idle initiator until another takes it.
type initiatorPool struct {
	dev      *dcDevice
	limit    int
	all      []*initiator
	byNumber rcproto.Table[initiator]
	next     int // where the search for an idle one starts

	line   fifo.Queue[*dcPair] // one without drafts has closed meanwhile
	drafts mlx5hw.SendQueue    // builds the newest draft
	spare  *draft
}

// A draft is an entry that waits for an initiator. rc.Config.SendCQ limits their number.
type draft struct {
	blocks [maxBlocks]mlx5hw.Block
	next   *draft
}

// An initiator is a send queue of the pool's.
type initiator struct {
	sender
	pool     *initiatorPool
	object   *devx.QP
	owner    *dcPair // or nil
	open     bool    // the owner may post
	stopping bool    // the owner is closing
}

func (in *initiator) isIdle() bool { return in.tail == in.sq.Head() && !in.stopping && !in.broken }

// growFor adds an initiator if there are fewer than endpoints, up to the limit.
func (p *initiatorPool) growFor(endpoints int, host *driver.EndpointHost) error {
	if len(p.all) >= min(endpoints, p.limit) {
		return nil
	}
	in := &initiator{pool: p}
	if err := host.Command(in.create); err != nil {
		return err
	}
	p.all = append(p.all, in)
	in.start()
	return nil
}

// shrinkFor destroys an initiator if there are more than endpoints.
func (p *initiatorPool) shrinkFor(endpoints int, host *driver.EndpointHost) error {
	if len(p.all) <= endpoints {
		return nil
	}
	i := slices.IndexFunc(p.all, func(in *initiator) bool { return in.owner == nil })
	in := p.all[i]
	p.all = slices.Delete(p.all, i, i+1)
	return in.destroy(host)
}

func (in *initiator) destroy(host *driver.EndpointHost) error {
	object := in.object
	in.object = nil
	in.pool.byNumber.Set(object.Number(), nil)
	err := host.Command(object.Close)
	if err != nil {
		in.pool.dev.own(object) // for another try
	}
	return err
}

func (in *initiator) create() (err error) {
	dev := in.pool.dev
	in.object, err = dev.pd.CreateDCI(devx.QPConfig{
		Local: dev.origin, UAR: dev.uar, SendCQ: dev.sendCQ.object, RecvCQ: dev.recvCQ.object,
		SendBlocks: dev.config.SendQueue, SRQ: dev.srqObject,
	})
	return err
}

// start puts an initiator to use that is new, or as good as new.
func (in *initiator) start() {
	p := in.pool
	in.attach(mlx5hw.Ring(in.object.Send), in.object.Number(), p.dev.register, p.dev.Limits())
	in.stopping = false
	p.byNumber.Set(in.object.Number(), in)
	in.serveLine()
}

// queueFor returns the queue in which q builds its next entry.
func (p *initiatorPool) queueFor(q *dcPair) *mlx5hw.SendQueue {
	if q.initiator == nil && q.first == nil {
		q.ep.Resume()
		if in := p.findIdle(); in != nil {
			in.release()
			in.giveTo(q)
		} else {
			p.line.Push(q)
		}
	}
	if in := q.initiator; in != nil && in.open {
		return &in.sq.SendQueue
	}
	d := p.spare
	if d == nil {
		d = new(draft)
	}
	p.spare, d.next = d.next, nil
	if q.first == nil {
		q.first = d
	} else {
		q.last.next = d
	}
	q.last = d
	p.drafts.Draft(d.blocks[:])
	return &p.drafts
}

// findIdle prefers an initiator without an owner, so that few endpoints keep one each.
func (p *initiatorPool) findIdle() (found *initiator) {
	if p.line.Len() > 0 {
		return nil
	}
	crowded := p.dev.roster.count > len(p.all)
	for range p.all {
		p.next = (p.next + 1) % len(p.all)
		if in := p.all[p.next]; in.isIdle() && (in.owner == nil || crowded) {
			return in
		} else if in.isIdle() {
			found = in
		}
	}
	return found
}

func (p *initiatorPool) discardDrafts(q *dcPair) {
	if q.first != nil {
		q.last.next, p.spare = p.spare, q.first
		q.first, q.last = nil, nil
	}
}

// giveTo starts q's turn, with its drafts.
func (in *initiator) giveTo(q *dcPair) {
	in.owner, in.open, q.initiator = q, true, in
	in.sq.SetAddress(&q.vector)
	in.serve(q.ep, mlx5hw.OpSendImm, q.peer, dcFlags(0))
	if q.first == nil {
		return
	}
	for d := q.first; d != nil; d = d.next {
		in.sq.Repost(d.blocks[:])
	}
	if q.first == q.last {
		in.sq.Ring()
	} else {
		in.sq.RingBatch()
	}
	in.pool.discardDrafts(q)
}

// endTurn makes drafts of the owner's further posts.
func (in *initiator) endTurn() {
	if in.open {
		in.open = false
		in.useFastPath(false)
	}
}

// release takes the initiator from its owner, who joins the line if it has drafts.
func (in *initiator) release() {
	q := in.owner
	if q == nil {
		return
	}
	in.endTurn()
	if q.first != nil {
		in.pool.line.Push(q)
	} else {
		q.ep.Rest()
	}
	q.initiator, in.owner, in.ep, in.host, in.general = nil, nil, nil, nil, nil
}

// serveLine gives an initiator without an owner to the first in line.
func (in *initiator) serveLine() {
	for line := &in.pool.line; line.Len() > 0; {
		if q := line.Pop(); q.first != nil && !q.ep.Stopped() {
			in.giveTo(q)
			return
		}
	}
}

var errPeerClosed = fmt.Errorf("%w: it has closed its endpoint", ucs.ErrPeerFailed)

func (in *initiator) completed(cqe *mlx5hw.CQE) {
	q := in.owner
	if in.broken || q == nil {
		return
	}
	units, err := in.retire(cqe)
	if err == nil && cqe.Opcode() == mlx5hw.OpRead && atomic.LoadUint32(q.seat.echo()) != q.peer {
		err = errPeerClosed
	}
	if err != nil {
		in.broken = true
		if !q.ep.Stopped() {
			q.ep.Fail(err)
		}
		return
	}
	q.ep.Retire(units)
	if in.pool.line.Len() > 0 {
		in.endTurn()
	}
	if !in.open && in.isIdle() {
		in.release()
		in.serveLine()
	}
}

// stop ends q's work on the device. Its initiator may still have completions in the CQ,
// so nobody gets it before leave.
func (p *initiatorPool) stop(q *dcPair) error {
	p.discardDrafts(q)
	in := q.initiator
	if in == nil || in.isIdle() {
		return nil
	}
	in.stopping = true
	if in.host.Command(in.object.Reset) == nil {
		return nil
	}
	// One that cannot be reset is replaced.
	in.broken = true
	if err := in.destroy(in.host); err != nil {
		return err
	}
	return in.host.Command(in.create)
}

// leave passes the initiator of q, which has stopped, on to the others.
func (p *initiatorPool) leave(q *dcPair) {
	in := q.initiator
	if in == nil {
		return
	}
	in.release()
	switch {
	case in.object == nil:
		p.lose(in)
	case in.stopping:
		in.start()
	default:
		in.serveLine()
	}
}

// lose drops an initiator that could not be replaced. The next new endpoint tries again.
// If it was the last, nothing would ever be sent, so every endpoint fails.
func (p *initiatorPool) lose(in *initiator) {
	p.all = slices.DeleteFunc(p.all, func(other *initiator) bool { return other == in })
	if len(p.all) > 0 {
		return
	}
	err := fmt.Errorf("%w: the last DC initiator could be neither reset nor replaced", ucs.ErrDevice)
	for _, page := range p.dev.roster.pages {
		for _, q := range page.pairs {
			if q != nil {
				q.ep.Fail(err)
			}
		}
	}
}
