package ucx

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/gouct/gouct/ibv"
	"github.com/gouct/gouct/internal/fifo"
	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/ucx/internal/wire"
)

// A rail is a queue pair that is connected to one of a peer's RC lanes. It carries
// only RDMA reads and writes.
type rail struct {
	conn       *Conn
	card       *card
	transport  wire.Transport
	lane       uint8
	peerDomain uint8
	mtu        ibv.MTU
	qp         *ibv.QP
	cq         *ibv.CQ
	slots      chan struct{} // one for each piece in flight
	ctx        context.Context
	stop       context.CancelFunc
	reaping    sync.WaitGroup
	failure    error // which belongs to reap until that has ended

	mu       sync.Mutex
	inFlight fifo.Queue[piece]
	closed   bool
}

// A piece is one work request.
type piece struct {
	batch    *rdmaBatch
	borrowed *Memory // that holds its buffer, or else
	mr       *ibv.MR // a registration for the piece alone
}

const (
	railDepth, railReceives = 64, 8
	pieceSize               = 1 << 20
	// registerFrom is the shortest buffer that is worth registering for one use.
	registerFrom = 16 << 10
	// readDepth is how many reads UCX answers at a time on a ConnectX. The two sides do
	// not tell each other, and asking for more breaks the queue pair.
	readDepth = 16

	// answerGrace is how long pieces in flight may still complete once the peer has gone. A peer
	// whose card refuses an access closes its socket, and that news can overtake the card's.
	answerGrace = 100 * time.Millisecond

	sendID, receiveID = 0, 1
)

func (c *Conn) newRail(card *card, t wire.Transport) (r *rail, err error) {
	r = &rail{conn: c, card: card, transport: t, slots: make(chan struct{}, railDepth)}
	if r.cq, err = card.context.CreateCQ(ibv.CQConfig{Entries: railDepth + railReceives}); err != nil {
		return nil, err
	}
	r.qp, err = card.pd.CreateQP(ibv.QPConfig{
		Type: ibv.RC, Port: card.port, SendCQ: r.cq, SignalAll: true, Cap: ibv.QPCap{SendWR: railDepth, RecvWR: railReceives},
	})
	if err != nil {
		return nil, errors.Join(err, r.cq.Close())
	}
	r.ctx, r.stop = context.WithCancel(context.Background())
	c.own(r.close)
	return r, nil
}

func (r *rail) String() string {
	if r.transport == wire.RCMlx5 {
		return "rc_mlx5/" + r.card.name
	}
	return "rc_verbs/" + r.card.name
}

func (r *rail) endpoint() wire.Endpoint {
	return wire.Endpoint{Lane: r.lane, Address: wire.RCEndpoint(r.transport, r.qp.Num())}
}

// connect adds the rail to its connection.
func (r *rail) connect(d wire.Device, e wire.Endpoint) error {
	qpn, err := wire.ParseRCEndpoint(r.transport, e.Address)
	if err != nil {
		return err
	}
	path, err := r.card.pathTo(d)
	if err != nil {
		return fmt.Errorf("%v: %w", r, err)
	}
	r.peerDomain, r.mtu = d.Domain, path.MTU
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.closed {
		return r.conn.Err()
	}
	for range railReceives {
		err = cmp.Or(err, r.postReceive())
	}
	const firstPSN = 0
	err = cmp.Or(err, r.qp.ReadyToReceive(path, qpn, firstPSN))
	path.ReadDepth = min(path.ReadDepth, readDepth)
	if err = cmp.Or(err, r.qp.ReadyToSend(path, firstPSN)); err != nil {
		return fmt.Errorf("connecting %v: %w", r, err)
	}
	r.reaping.Go(r.reap)
	r.conn.rails = append(r.conn.rails, r)
	return nil
}

func (r *rail) postReceive() error {
	_, err := r.qp.PostRecv(ibv.RecvWR{ID: receiveID, SGL: []ibv.SGE{r.card.sink}})
	return err
}

// reap ends pieces as they complete. Any failure is the connection's.
func (r *rail) reap() {
	var completions [railDepth + railReceives]ibv.WC
	for r.failure == nil && !r.drained() {
		n, err := r.cq.Wait(r.ctx, completions[:])
		if err != nil && r.ctx.Err() != nil {
			n, _ = r.cq.Poll(completions[:])
			r.failure = r.complete(completions[:n])
			return
		}
		r.failure = cmp.Or(err, r.complete(completions[:n]))
	}
	if r.failure != nil {
		go r.conn.abort(fmt.Errorf("%v: %w", r, r.failure)) // which waits for this goroutine
	}
}

// drained reports whether the rail has closed, and has nothing left in flight.
func (r *rail) drained() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.closed && r.inFlight.Len() == 0
}

// errFailedByCard stands for a flush that no other failure explains.
var errFailedByCard = fmt.Errorf("%w: the card has failed the queue pair, as it does when the peer asks for memory that is not open to it", ucs.ErrPeerFailed)

// complete stops at the first failure.
func (r *rail) complete(completions []ibv.WC) (err error) {
	for i := 0; i < len(completions) && err == nil; i++ {
		switch err = completions[i].Err(); {
		case completions[i].Status == ibv.StatusFlushed:
			err = errFailedByCard
		case err != nil:
		case completions[i].ID == receiveID:
			err = r.postReceive()
		default:
			r.mu.Lock()
			p := r.inFlight.Pop()
			r.mu.Unlock()
			r.finish(p, nil)
		}
	}
	return err
}

func (r *rail) finish(p piece, err error) {
	if p.borrowed != nil {
		r.conn.worker.regions.giveBack(p.borrowed)
	} else {
		err = cmp.Or(err, p.mr.Close())
	}
	<-r.slots
	p.batch.finish(err)
}

func (r *rail) close() {
	r.mu.Lock()
	again, unanswered := r.closed, r.inFlight.Len() > 0
	r.closed = true
	r.mu.Unlock()
	if again {
		return
	}
	var grace time.Duration
	if unanswered && errors.Is(r.conn.Err(), ucs.ErrPeerFailed) {
		grace = answerGrace - time.Since(r.conn.releasedAt) // which all the rails share
	}
	time.AfterFunc(grace, r.stop)
	r.reaping.Wait()
	_, _ = r.qp.Close(), r.cq.Close() // they fail only with the device, which then touches nothing
	cause := r.conn.Err()
	if errors.Is(r.failure, ucs.ErrRemoteAccess) {
		cause = fmt.Errorf("%v: %w", r, r.failure)
	}
	for r.inFlight.Len() > 0 {
		r.finish(r.inFlight.Pop(), cause)
	}
}

func closeRails(rails []*rail) {
	for _, r := range rails {
		r.close()
	}
}

// An rdmaBatch counts the pieces of one call.
type rdmaBatch struct {
	pieces sync.WaitGroup
	mu     sync.Mutex
	err    error
}

func (b *rdmaBatch) finish(err error) {
	b.mu.Lock()
	// A refusal on one rail ends the connection, so it is the cause of the other rails' errors.
	if b.err == nil || errors.Is(err, ucs.ErrRemoteAccess) {
		b.err = err
	}
	b.mu.Unlock()
	b.pieces.Done()
}

// wait returns once the cards have let go of the buffers, which the queue pairs'
// timeouts bound. The batch can then be used again.
func (b *rdmaBatch) wait() error {
	b.pieces.Wait()
	err := b.err
	b.err = nil
	return err
}

// reaches reports whether any rail can use a key, together with gpu unless that is nil.
func (c *Conn) reaches(key wire.Key, gpu *Memory) bool {
	return slices.ContainsFunc(c.rails, func(r *rail) bool {
		_, ok := r.keyIn(key, gpu)
		return ok
	})
}

// keyIn returns the rail's part of a key, if it can use that and its card reaches gpu.
func (r *rail) keyIn(key wire.Key, gpu *Memory) (rkey uint32, ok bool) {
	if gpu != nil && gpu.registrations[r.card] == nil {
		return 0, false
	}
	return key.For(r.peerDomain)
}

// errUnregistered means that a buffer must go by TCP: it is in no Memory, and is too
// short to be worth registering, or the locked-memory limit does not allow that.
var errUnregistered = errors.New("the buffer is not registered")

// startRDMA posts buf in pieces, on each rail in turn. Some rail must reach the key. If gpu
// is not nil, buf only names bytes of that Memory, which the caller holds open.
func (c *Conn) startRDMA(ctx context.Context, b *rdmaBatch, d Direction, buf []byte, gpu *Memory, address uint64, key wire.Key) error {
	if err := c.awaitConnected(ctx); err != nil {
		return err
	}
	for part := range slices.Chunk(buf, pieceSize) {
		var r *rail
		remote := ibv.Remote{Addr: address}
		for ok := false; !ok; {
			r = c.rails[c.nextRail.Add(1)%uint64(len(c.rails))]
			remote.Key, ok = r.keyIn(key, gpu)
		}
		if err := c.usable(ctx); err != nil {
			return err
		}
		if err := r.post(ctx, b, d, part, gpu, remote, len(buf) >= registerFrom); err != nil {
			return err
		}
		address += uint64(len(part))
	}
	return nil
}

func (r *rail) post(ctx context.Context, b *rdmaBatch, d Direction, buf []byte, gpu *Memory, remote ibv.Remote, mayRegister bool) error {
	c := r.conn
	op, rights, moved := ibv.OpWrite, ibv.Access(0), &c.counters.written
	if d == Get {
		op, rights, moved = ibv.OpRead, ibv.LocalWrite, &c.counters.read
	}
	select {
	case r.slots <- struct{}{}:
	case <-ctx.Done():
		return ctx.Err()
	}
	p := piece{batch: b}
	if gpu == nil {
		p.borrowed = c.worker.regions.borrow(buf, d == Get)
	} else if c.worker.regions.hold(gpu) {
		p.borrowed = gpu
	}
	if p.borrowed == nil && mayRegister {
		var err error
		if p.mr, err = r.card.pd.Register(buf, rights); err != nil {
			b.pieces.Wait() // earlier pieces may hold the locked memory
			p.mr, _ = r.card.pd.Register(buf, rights)
		}
	}
	mr := p.mr
	if p.borrowed != nil {
		mr = p.borrowed.registrations[r.card]
	} else if mr == nil {
		<-r.slots
		return errUnregistered
	}
	local := mr.SGE(buf)
	if gpu != nil { // the card knows it only by the address that peers use
		local.Addr = gpu.address + (mem.Addr(buf) - gpu.gpu.Address)
	}
	b.pieces.Add(1)
	r.mu.Lock()
	defer r.mu.Unlock()
	var err error
	if r.closed {
		err = c.Err()
	} else {
		_, err = r.qp.PostSend(ibv.SendWR{ID: sendID, Op: op, SGL: []ibv.SGE{local}, Remote: remote})
	}
	if err != nil {
		r.finish(p, err)
		return err
	}
	r.inFlight.Push(p)
	moved.Add(uint64(len(buf)))
	return nil
}
