package ucx

import (
	"encoding/binary"
	"errors"
	"fmt"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/cpu/atomics"
	"github.com/gouct/gouct/internal/fifo"
	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/ucx/internal/wire"
)

// A target carries out the puts, gets and atomics that arrive on a link. The protocol
// has no frame for a refusal, so an access that is not allowed ends the link.
type target struct {
	landing  access // a TCPPut, whose data is still arriving
	serial   uint32 // of that put
	acked    uint32
	ackDue   bool
	replies  fifo.Queue[reply]
	replying atomic.Bool
	served   bool // since the link's goroutine last looked

	owed       int    // answers since the checkpoint
	checkpoint uint64 // in the outbox
}

// An access is the part of a peer's put or get that remains.
type access struct {
	memory       *Memory
	offset, left int
	writes       bool
}

// A reply is a get that is being answered.
type reply struct {
	access
	request uint64
	sent    int
}

// maxOwed bounds, when doubled, the answers that wait for a peer to read them.
const maxOwed = 1 << 15

// owe admits a frame that needs an answer.
func (l *link) owe() error {
	t := &l.in.target
	if t.owed == maxOwed {
		if l.out.broken.Load() {
			return peerFailed(errUnheard)
		}
		if l.out.written.Load() < t.checkpoint || t.replies.Len() >= maxOwed {
			return errUnheard
		}
		t.owed, t.checkpoint = 0, l.out.staged.Load()
	}
	t.owed++
	return nil
}

// answer stages a frame. It leaves with the others when the reading is done.
func (l *link) answer(f *wire.Frame) {
	l.out.mu.Lock()
	defer l.out.mu.Unlock()
	l.out.stage(f, false)
}

func (l *link) onAccess(f *wire.Frame) error {
	t := &l.in.target
	var c *Conn
	if f.ID != wire.TCPPut {
		var err error
		if c, err = l.connNamed(f.Endpoint); err != nil {
			return err
		}
	}
	if err := l.owe(); err != nil {
		return err
	}
	t.served = true
	regions := &l.worker.regions
	switch f.ID {
	case wire.TCPPut:
		if f.Size == 0 {
			t.acked, t.ackDue = f.Serial, true
			return nil
		}
		a, err := regions.find(f.Address, f.Size, RemoteWrite)
		t.landing, t.serial, l.in.peek = a, f.Serial, f.Size >= longFrame/2
		return err
	case wire.Get:
		a, err := regions.find(f.Address, f.Size, RemoteRead)
		if err == nil {
			t.replies.Push(reply{access: a, request: f.Request})
			t.replying.Store(true)
		}
		return err
	case wire.Put:
		a, err := regions.find(f.Address, uint64(len(f.Data)), RemoteWrite)
		if err != nil {
			return err
		}
		if _, err := a.write(f.Data); err != nil {
			return err
		}
	case wire.Atomic:
		old, err := regions.atomic(f)
		if err != nil {
			return err
		}
		if f.Request != 0 {
			var word [8]byte
			binary.LittleEndian.PutUint64(word[:], old)
			l.answer(&wire.Frame{ID: wire.AtomicReply, Request: f.Request, Data: word[:f.Width]})
			return nil
		}
	}
	l.answer(&wire.Frame{ID: wire.Done, Endpoint: c.peerID})
	return nil
}

// touch gives use the next bytes of an access, at most limit, and advances by what
// it returns. They are nil if the memory is hollow.
func (a *access) touch(limit int, use func([]byte) (int, error)) (n int, err error) {
	m := a.memory
	m.mu.RLock()
	defer m.mu.RUnlock()
	if m.closed {
		return 0, fmt.Errorf("%w: the memory was closed", ucs.ErrRemoteAccess)
	}
	if m.gpu != nil {
		return a.touchGPU(limit, use)
	}
	var b []byte
	if m.bytes != nil {
		b = m.bytes[a.offset:][:min(limit, a.left)]
	}
	if fault := mem.Guard(func() { n, err = use(b) }); fault != nil {
		return 0, fmt.Errorf("%w: %w", ucs.ErrRemoteAccess, fault)
	}
	a.offset += n
	a.left -= n
	return n, err
}

// write takes as much of data as the access has left.
func (a *access) write(data []byte) (int, error) {
	return a.touch(len(data), func(b []byte) (int, error) {
		copy(b, data)
		return min(len(data), a.left), nil
	})
}

// land moves data of the current TCPPut into place: from buffered if there is any,
// and otherwise from the socket.
func (l *link) land(buffered []byte) (n int, err error) {
	t := &l.in.target
	if buffered != nil {
		n, err = t.landing.write(buffered)
	} else {
		n, err = t.landing.touch(turn, l.readInto)
	}
	t.served = true
	if t.landing.left == 0 {
		t.landing, t.acked, t.ackDue = access{}, t.serial, true
	}
	return n, err
}

func (l *link) readInto(b []byte) (int, error) {
	if b == nil {
		b = make([]byte, min(l.in.landing.left, longFrame))
	}
	n, err := l.socket.Read(nil, b)
	if errors.Is(err, unix.EFAULT) {
		return 0, fmt.Errorf("%w: %w", ucs.ErrRemoteAccess, mem.ErrFault)
	} else if err != nil {
		return 0, peerFailed(err)
	}
	return n, nil
}

// reply stages the acknowledgement of puts, and the next data of gets. The data is
// copied, so that a peer which does not read cannot hold a Memory open.
func (l *link) reply() (staged bool, err error) {
	t, o := &l.in.target, &l.out
	if !t.ackDue && t.replies.Len() == 0 {
		return false, nil
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	if t.ackDue {
		o.stage(&wire.Frame{ID: wire.TCPPutAck, Serial: t.acked}, false)
		t.ackDue = false
	}
	if o.backlog() >= lendFrom {
		return false, nil
	}
	for err == nil && o.err == nil && t.replies.Len() > 0 && o.backlog() < arenaSize-longFrame-lendFrom {
		r := t.replies.At(0)
		perFrame := l.maxData(wire.GetReply)
		limit := perFrame
		if r.memory.gpu != nil { // from which each copy is slow, so take what fits the arena
			limit = max(limit, (arenaSize-lendFrom-o.backlog())/(perFrame+2*wire.MaxFields)*perFrame)
		}
		_, err = r.touch(limit, func(b []byte) (int, error) {
			for rest, more := b, true; more; more = len(rest) > 0 {
				n := min(len(rest), perFrame)
				o.stage(&wire.Frame{ID: wire.GetReply, Request: r.request, Offset: uint64(r.sent), Data: rest[:n]}, false)
				r.sent, rest = r.sent+n, rest[n:]
			}
			return len(b), nil
		})
		if r.left == 0 {
			t.replies.Pop()
		}
		staged, t.served = true, true
	}
	t.replying.Store(t.replies.Len() > 0)
	return staged, err
}

// atomic applies a frame's operation, and returns what the word held.
func (t *regionTable) atomic(f *wire.Frame) (old uint64, err error) {
	op, width := atomics.Op(f.Op), int(f.Width) // UCX numbers them as we do
	operands := wire.Reader{Rest: f.Data}
	var value, compare [8]byte
	if op == atomics.CompareSwap {
		copy(compare[:], operands.Bytes(width))
	}
	copy(value[:], operands.Bytes(width))
	if op > atomics.CompareSwap || width != 4 && width != 8 || operands.Short || f.Address%uint64(width) != 0 {
		return 0, wire.Malformed("atomic operation %d on %d bytes at %#x", op, width, f.Address)
	}
	a, err := t.find(f.Address, uint64(width), RemoteAtomic)
	if err != nil {
		return 0, err
	}
	le := binary.LittleEndian
	_, err = a.touch(width, func(word []byte) (int, error) {
		if width == 8 {
			old = atomics.Apply64(op, mem.Uint64(word), le.Uint64(value[:]), le.Uint64(compare[:]))
		} else {
			old = uint64(atomics.Apply32(op, mem.Uint32(word), le.Uint32(value[:]), le.Uint32(compare[:])))
		}
		return width, nil
	})
	return old, err
}
