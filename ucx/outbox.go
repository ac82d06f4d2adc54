package ucx

import (
	"bytes"
	"context"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/gouct/gouct/internal/buffers"
	"github.com/gouct/gouct/internal/fifo"
	"github.com/gouct/gouct/internal/netio/rawio"
	"github.com/gouct/gouct/ucx/internal/wire"
)

const (
	arenaSize = 256 << 10
	// lendFrom is the shortest data that goes to the kernel from the caller's buffer.
	lendFrom = 4 << 10
	// turn is how much a call stages before it waits for that to leave, and so how
	// much it can keep another call's frame waiting.
	turn = 1 << 20
	// maxBacklog bounds what calls that gave up can leave behind.
	maxBacklog = 4 * turn
)

// An outbox holds the bytes that a link has yet to write.
type outbox struct {
	mu     sync.Mutex
	pieces [][]byte
	arena  *buffers.Buffer // holds what was copied
	sealed int             // how much of the arena is in pieces
	err    error
	broken atomic.Bool // err is set

	staged  atomic.Uint64 // bytes, ever
	written counter
	puts    uint64  // TCPPut frames, ever
	acked   counter // of those
	// confirmedBy is the put whose acknowledgement covers all of the program's data.
	confirmedBy uint64
}

// A counter rises, and wakes the goroutines that wait for a value. The outbox's
// lock guards its queue.
type counter struct {
	atomic.Uint64
	waiters fifo.Queue[counterWaiter] // by rising value
}

type counterWaiter struct {
	value uint64
	wake  signal
}

func (c *counter) advance(value uint64) {
	c.Store(value)
	for c.waiters.Len() > 0 && c.waiters.At(0).value <= value {
		c.waiters.Pop().wake.raise()
	}
}

func (o *outbox) backlog() int {
	written := o.written.Load()
	return int(o.staged.Load() - written)
}

// room returns the arena's bytes, with capacity for n more.
func (o *outbox) room(n int) []byte {
	if o.arena == nil || cap(o.arena.Bytes)-len(o.arena.Bytes) < n {
		o.seal() // the collector takes a full arena once its pieces have left
		o.arena, o.sealed = buffers.Get(max(n, arenaSize)), 0
		o.arena.Bytes = o.arena.Bytes[:0]
	}
	return o.arena.Bytes
}

// grow stages what was appended to the result of room.
func (o *outbox) grow(b []byte) {
	o.staged.Add(uint64(len(b) - len(o.arena.Bytes)))
	o.arena.Bytes = b
}

func (o *outbox) seal() {
	if o.arena != nil && o.sealed < len(o.arena.Bytes) {
		o.pieces = append(o.pieces, o.arena.Bytes[o.sealed:])
		o.sealed = len(o.arena.Bytes)
	}
}

// stage adds a frame. lend is for the program's data, which must stay as it is until
// it is written or keep is called.
func (o *outbox) stage(f *wire.Frame, lend bool) {
	if o.err != nil {
		return
	}
	if f.ID == wire.TCPPut {
		o.puts++
		f.Serial = uint32(o.puts)
	}
	if lend {
		o.confirmedBy = o.puts + 1
	}
	fields := wire.HeaderLen + wire.MaxFields + len(f.Header)
	if !lend || len(f.Data) < lendFrom {
		o.grow(f.Append(o.room(fields + len(f.Data))))
		return
	}
	o.grow(f.AppendFront(o.room(fields)))
	o.seal()
	o.pieces = append(o.pieces, f.Data)
	o.staged.Add(uint64(len(f.Data)))
	o.grow(f.AppendBack(o.arena.Bytes))
}

// keep copies what is still to be written, so that all lenders have their data back.
func (o *outbox) keep() {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.seal()
	if len(o.pieces) > 0 {
		all := bytes.Join(o.pieces, nil)
		clear(o.pieces)
		o.pieces = append(o.pieces[:0], all)
	}
}

// write gives the socket what it takes, and returns how much.
func (o *outbox) write(s rawio.Socket) (total int) {
	o.seal()
	for len(o.pieces) > 0 {
		n, err := s.WriteParts(o.pieces, false)
		if err != nil {
			o.discard(peerFailed(err))
		}
		if n == 0 {
			break
		}
		total += n
		whole := 0
		for ; whole < len(o.pieces) && n >= len(o.pieces[whole]); whole++ {
			n -= len(o.pieces[whole])
		}
		o.pieces = slices.Delete(o.pieces, 0, whole)
		if n > 0 {
			o.pieces[0] = o.pieces[0][n:]
			break
		}
	}
	if len(o.pieces) == 0 {
		o.arena.Release()
		o.arena = nil
	}
	o.written.advance(o.written.Load() + uint64(total))
	return total
}

func (o *outbox) discard(cause error) {
	o.err, o.pieces, o.arena = cause, nil, nil
	o.broken.Store(true)
}

// push writes what the socket takes, and reports whether that was anything.
func (l *link) push() bool {
	if l.out.backlog() == 0 {
		return false
	}
	l.out.mu.Lock()
	defer l.out.mu.Unlock()
	return l.pushLocked()
}

func (l *link) pushLocked() bool {
	o := &l.out
	if o.err != nil {
		return false
	}
	n := o.write(l.socket)
	// A failure to write leaves the link open, for what the peer sent before it went.
	if o.err != nil || n > 0 && l.in.stall() == errUnheard {
		l.wake.raise()
	}
	return n > 0
}

// unsent reports whether there are bytes that a socket with room would take.
func (l *link) unsent() bool {
	return !l.out.broken.Load() && (l.out.backlog() > 0 || l.in.replying.Load())
}

// post sends a short frame that nobody waits for.
func (l *link) post(f *wire.Frame) {
	l.out.mu.Lock()
	l.out.stage(f, false)
	l.sendPosted()
}

// postBytes is post for frames that are encoded already.
func (l *link) postBytes(b []byte) {
	o := &l.out
	o.mu.Lock()
	if o.err == nil {
		o.grow(append(o.room(len(b)), b...))
	}
	l.sendPosted()
}

// sendPosted unlocks the outbox.
func (l *link) sendPosted() {
	l.pushLocked()
	l.out.mu.Unlock()
	if l.unsent() {
		l.watch()
	}
}

// drain waits until all that is staged has been written. It unlocks the outbox.
// Whatever it returns, lent data is free again.
func (l *link) drain(ctx context.Context, c *Conn) error {
	o := &l.out
	l.pushLocked()
	if o.err != nil {
		o.mu.Unlock()
		return l.await(ctx, c, nil, func() bool { return false }) // for the reader to find out why
	}
	err := l.reach(ctx, c, &o.written, o.staged.Load())
	if err != nil {
		o.keep()
	}
	return err
}

// reach waits for a counter of the outbox, which it unlocks.
func (l *link) reach(ctx context.Context, c *Conn, counter *counter, value uint64) error {
	if counter.Load() >= value {
		l.out.mu.Unlock()
		return nil
	}
	wake := signals.Get().(signal)
	defer signals.Put(wake)
	counter.waiters.Push(counterWaiter{value, wake})
	l.out.mu.Unlock()
	return l.await(ctx, c, wake, func() bool { return counter.Load() >= value })
}

// flush returns once the peer has handled all that was staged. UCX acknowledges
// an empty put for that purpose.
func (l *link) flush(ctx context.Context, c *Conn) error {
	o := &l.out
	o.mu.Lock()
	if o.err != nil {
		return l.drain(ctx, c)
	}
	o.stage(&wire.Frame{ID: wire.TCPPut}, false)
	l.pushLocked()
	return l.reach(ctx, c, &o.acked, o.puts)
}

// confirmed reports whether the peer is known to have all of the program's data.
func (o *outbox) confirmed() bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.acked.Load() >= o.confirmedBy
}

// finish tells the peer that we will send no more, and have dropped nothing.
func (l *link) finish() {
	l.out.mu.Lock()
	l.out.stage(&wire.Frame{ID: wire.TCPPut}, false)
	l.out.stage(&wire.Frame{ID: wire.TCPEvent, Data: wire.Finished.Append(nil)[wire.HeaderLen:]}, false)
	l.sendPosted()
}

func (l *link) onPutAck(f *wire.Frame) error {
	o := &l.out
	o.mu.Lock()
	defer o.mu.Unlock()
	acked := o.acked.Load()
	acked += uint64(f.Serial - uint32(acked))
	if acked > o.puts {
		return wire.Malformed("an acknowledgement of a put that was not sent")
	}
	o.acked.advance(acked)
	return nil
}

// lock locks the outbox of the connection's link, once that has room for a call's frames.
func (c *Conn) lock(ctx context.Context) error {
	l := c.link
	for {
		if err := c.usable(ctx); err != nil {
			return err
		}
		l.out.mu.Lock()
		if l.out.backlog() < maxBacklog && l.out.err == nil {
			return nil
		}
		if err := l.drain(ctx, c); err != nil {
			return err
		}
	}
}

// send writes a frame, and all that was staged before it.
func (c *Conn) send(ctx context.Context, f *wire.Frame) error {
	if err := c.lock(ctx); err != nil {
		return err
	}
	c.link.out.stage(f, true)
	return c.link.drain(ctx, c)
}

// stageParts stages data in frames of at most limit bytes of it. Each frame's
// offset and address follow from the last's.
func (o *outbox) stageParts(f *wire.Frame, data []byte, limit int) {
	for part := range slices.Chunk(data, limit) {
		f.Data = part
		if f.ID == wire.TCPPut {
			f.Size = uint64(len(part))
		}
		o.stage(f, true)
		f.Offset += uint64(len(part))
		f.Address += uint64(len(part))
	}
}

// sendParts writes data of any length, a turn at a time, and returns how much of it
// is on its way.
func (c *Conn) sendParts(ctx context.Context, f *wire.Frame, data []byte) (n int, err error) {
	for part := range slices.Chunk(data, turn) {
		if err := c.lock(ctx); err != nil {
			return n, err
		}
		c.link.out.stageParts(f, part, c.link.maxData(f.ID))
		n += len(part)
		if err := c.link.drain(ctx, c); err != nil {
			return n, err
		}
	}
	return n, nil
}

// maxData returns how much data a frame may carry.
func (l *link) maxData(id wire.ID) int {
	if id == wire.TCPPut {
		return turn // it goes to its address, not to a buffer
	}
	// A frame of exactly 1 KiB crashes a UCX whose limit that is, so stay below the limit.
	return int(l.maxFrame.Load()) - 1 - wire.FieldsLen(id)
}
