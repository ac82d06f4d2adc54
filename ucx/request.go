package ucx

import (
	"bytes"
	"context"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/ucx/internal/wire"
)

// A request awaits a peer's answer, which names it by an id that only that peer knows.
type request struct {
	conn *Conn
	wake signal
	done atomic.Bool

	mu          sync.Mutex
	id          uint64
	question    wire.ID // the frame that asked
	buf         []byte  // where the answer's data goes
	size, moved uint64
	err         error
	wanted      []wire.Frame // the parts of our message that the receiver has asked for
	wanting     atomic.Bool
}

var requests = sync.Pool{New: func() any { return &request{wake: newSignal()} }}

// newRequest prepares for the answer to a frame that moves size bytes.
func (c *Conn) newRequest(question wire.ID, buf []byte, size int) *request {
	r := requests.Get().(*request)
	r.mu.Lock()
	r.conn, r.id, r.question = c, max(rand.Uint64(), 1), question // the generator is ChaCha8
	r.buf, r.size, r.moved, r.err = buf, uint64(size), 0, nil
	r.done.Store(false)
	r.wanting.Store(false)
	r.mu.Unlock()
	c.asking.Add(1)
	w := c.worker
	w.mu.Lock()
	w.requests[r.id] = r
	w.mu.Unlock()
	return r
}

// free takes the request's buffer back. An answer that comes later is dropped.
func (r *request) free() {
	w := r.conn.worker
	w.mu.Lock()
	delete(w.requests, r.id)
	w.mu.Unlock()
	r.conn.asking.Add(-1)
	r.mu.Lock()
	r.conn, r.id, r.buf, r.wanted = nil, 0, nil, nil
	r.mu.Unlock()
	requests.Put(r)
}

func (r *request) wait(ctx context.Context) error {
	if err := r.conn.link.await(ctx, r.conn, r.wake, r.done.Load); err != nil {
		return err
	}
	return r.err
}

// maxWanted bounds the parts of one message that a receiver may ask for at a time.
const maxWanted = 1 << 14

func (l *link) onAnswer(f *wire.Frame) error {
	w := l.worker
	w.mu.Lock()
	r := w.requests[f.Request]
	w.mu.Unlock()
	if r == nil {
		return nil
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.id != f.Request || r.done.Load() {
		return nil
	}
	n := f.Size
	switch (exchange{r.question, f.ID}) {
	case exchange{wire.TagSync, wire.TagMatched}, exchange{wire.ReadyToSend, wire.AckToSender}, exchange{wire.ReadyToReceive, wire.AckToPut}:
		if f.Status != wire.StatusOK {
			r.err = fmt.Errorf("the peer %w the message, with UCX status %d", ucs.ErrCanceled, f.Status)
			n = r.size - r.moved
		}
	case exchange{wire.ReadyToSend, wire.ReadyToReceive}:
		if f.Size > r.size || f.Offset > r.size-f.Size || len(r.wanted) == maxWanted || len(f.Data) > shortFrame {
			return wire.Malformed("a receiver asks for %d bytes at %d, of %d", f.Size, f.Offset, r.size)
		}
		part := *f
		part.Data = bytes.Clone(f.Data)
		r.wanted = append(r.wanted, part)
		r.wanting.Store(true)
		r.wake.raise()
		return nil
	case exchange{wire.Get, wire.GetReply}, exchange{wire.Atomic, wire.AtomicReply}, exchange{wire.ReadyToReceive, wire.RendezvousData}:
		if err := checkPart(f, r.moved, r.size); err != nil {
			return err
		}
		n = uint64(len(f.Data))
		if r.buf != nil {
			copy(r.buf[f.Offset:], f.Data)
		}
		l.batching.notePart(f, r.size)
		defer w.retry(errEarly)
	default:
		return wire.Malformed("a frame of type %d answers one of type %d", f.ID, r.question)
	}
	r.advance(n)
	return nil
}

type exchange struct{ question, answer wire.ID }

func (r *request) advance(n uint64) {
	r.moved += min(n, r.size-r.moved)
	if r.moved == r.size {
		r.done.Store(true)
		r.wake.raise()
	}
}

// checkPart admits the parts of a message in order only, so that none is left out.
// UCX sends them in order, but on several sockets one may overtake another.
func checkPart(f *wire.Frame, moved, size uint64) error {
	switch n := uint64(len(f.Data)); {
	case f.Offset < moved || n > size || f.Offset > size-n:
		return wire.Malformed("%d bytes at %d do not fit a message of %d that has %d", n, f.Offset, size, moved)
	case f.Offset > moved:
		return errEarly
	}
	return nil
}
