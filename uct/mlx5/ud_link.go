package mlx5

import (
	"cmp"
	"time"

	"github.com/gouct/gouct/devx"
	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/internal/mlx5/mlx5hw"
	"github.com/gouct/gouct/internal/rdma/ibpath"
	"github.com/gouct/gouct/uct/internal/udproto"
)

// A udLink is a udproto.Link on a UD queue pair.
//
// Sends are counted rather than blocks: the queue has room for the largest
// entry in each, and each has a buffer, used if its packet is not inline.
type udLink struct {
	sq           mlx5hw.SendQueue
	posted, done uint32 // count sends
	depth        uint32 // the most sends between the two
	unrung       int
	lastVector   *mlx5hw.AddressVector

	rq      *mlx5hw.RecvQueue
	spent   int    // receive slots to post again
	next    uint32 // counts the receives posted
	packets [][]byte
	buffers udproto.Buffers
	key     uint32
	qp      *devx.QP
	failure error
	queues
}

const (
	// udBlocks is the size of the largest entry, which BlueFlame still takes.
	udBlocks = 4
	// udInline is what that holds after a control segment and a global address.
	udInline = (udBlocks-1)*mlx5hw.BlockSize - mlx5hw.InlineHeaderSize
	// udBlockOffset is where inline data starts after a compact address.
	udBlockOffset = 2*mlx5hw.SegmentSize + mlx5hw.InlineHeaderSize
	// udSignal is how many sends share a completion. Every depth is a multiple.
	udSignal = 16
	udBurst  = 32
)

// open leaves what it has made to queues.Close, even if it fails.
func (l *udLink) open(d *domain, waiter udproto.Waiter, sizes udproto.Sizes) (err error) {
	// After a failure every send completes, signaled or not.
	if err := l.queues.open(d, waiter, sizes.Sends, sizes.Receives); err != nil {
		return err
	}
	l.buffers, err = udproto.MapBuffers(sizes)
	if err != nil {
		return err
	}
	l.own(&l.buffers)
	key, err := d.pd.Register(l.buffers.All(), devx.LocalWrite)
	if err != nil {
		return err
	}
	l.own(key)
	local, err := d.live.Current()
	if err != nil {
		return err
	}
	l.qp, err = d.pd.CreateUD(devx.QPConfig{
		Local: local, UAR: l.uar, SendCQ: l.sendCQ.object, RecvCQ: l.recvCQ.object,
		SendBlocks: sizes.Sends * udBlocks, RecvEntries: sizes.Receives,
	}, udproto.QKey)
	if err != nil {
		return err
	}
	l.own(l.qp)
	l.key, l.depth, l.spent, l.next = key.Key, uint32(sizes.Sends), sizes.Receives, l.qp.Recv.Start
	l.sq.Init(mlx5hw.Ring(l.qp.Send), l.qp.Number(), l.register)
	l.rq = mlx5hw.NewRecvQueue(mlx5hw.Ring(l.qp.Recv))
	l.refill()
	return nil
}

func (l *udLink) Address() (ibpath.Address, uint32) { return l.local.Address, l.qp.Number() }

func (l *udLink) data(b []byte) mlx5hw.Data {
	return mlx5hw.Data{Addr: mem.Addr(b), Length: uint32(len(b)), Key: l.key}
}

func (l *udLink) post(vector *mlx5hw.AddressVector, packet []byte) bool {
	if l.posted-l.done == l.depth && !l.reap() {
		return false
	}
	var flags mlx5hw.Flags
	l.posted++
	if l.posted%udSignal == 0 {
		flags = mlx5hw.Signaled
	}
	l.unrung++
	l.lastVector = vector
	if vector.Compact() && len(packet) <= mlx5hw.BlockSize-udBlockOffset {
		b := l.sq.Claim(mlx5hw.OpSend, udBlockOffset+len(packet), flags)
		b[1] = vector[0]
		b[2].SetInlineLength(len(packet))
		b.Fill(udBlockOffset, packet)
		return true
	}
	w := l.sq.Begin()
	w.Address(vector)
	if len(packet) <= udInline {
		w.Inline(packet)
	} else {
		buffer := l.buffers.Send(l.posted)
		w.Data(l.data(buffer[:copy(buffer, packet)]))
	}
	w.Commit(mlx5hw.OpSend, flags, 0)
	return true
}

func (l *udLink) Ring() {
	if l.unrung == 1 {
		l.sq.Ring()
	} else if l.unrung > 1 {
		l.sq.RingBatch()
	}
	l.unrung = 0
}

// reap takes the send completions, and reports whether there were any.
func (l *udLink) reap() bool {
	before := l.done
	for cqe := l.sendCQ.Peek(); cqe != nil; cqe = l.sendCQ.Peek() {
		if cqe.Kind() == mlx5hw.KindSent && l.failure == nil {
			l.done += udSignal
		} else if l.failure == nil {
			l.failure = completionError(cqe, DumpWQE(l.sq.Bytes(cqe.Counter()), true))
		}
		l.sendCQ.Consume()
		l.sendCQ.Publish()
	}
	return l.done != before
}

func (l *udLink) refill() {
	for ; l.spent > 0; l.spent-- {
		l.rq.Post(l.data(l.buffers.Receive(l.next)))
		l.next++
	}
	l.rq.Ring()
}

func (l *udLink) Receive() ([][]byte, error) {
	if l.spent > 0 {
		l.refill()
	}
	cqe := l.recvCQ.Peek()
	if cqe == nil {
		l.reap()
		return nil, l.failure
	}
	l.packets = l.packets[:0]
	for ; cqe != nil && l.spent < udBurst; cqe = l.recvCQ.Peek() {
		if cqe.Kind() == mlx5hw.KindReceived {
			l.packets = append(l.packets, l.buffers.Packet(uint32(cqe.Counter()), cqe.Length()))
			l.spent++
		} else if l.failure == nil {
			l.failure = completionError(cqe, "")
		}
		l.recvCQ.Consume()
	}
	l.recvCQ.Publish()
	return l.packets, l.failure
}

func (l *udLink) Arm() bool {
	armed := l.failure == nil && l.queues.Arm()
	l.failure = cmp.Or(l.failure, l.fault)
	return armed
}

// Close first fills the last run of sends up to its signaled one, with packets
// too short to mean anything, and waits for that.
func (l *udLink) Close() error {
	for l.failure == nil && l.posted%udSignal != 0 && l.post(l.lastVector, []byte{0}) {
	}
	l.Ring()
	for start := time.Now(); l.done != l.posted && l.failure == nil && time.Since(start) < udproto.DrainPatience; l.reap() {
		time.Sleep(10 * time.Microsecond)
	}
	return l.queues.Close()
}
