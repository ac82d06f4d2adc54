package ucx

import (
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gouct/gouct/internal/buffers"
	"github.com/gouct/gouct/internal/fifo"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/ucx/internal/wire"
)

const (
	readSize = 256 << 10
	// peekSize is the read that follows a long put, since another is likely, whose
	// data should go straight to its place.
	peekSize = 256
	// maxIncoming bounds a frame from a peer that has not yet seen our address, or
	// ignores the limit in it.
	maxIncoming = 4 << 20
)

// An inbox is the reading half of a link.
type inbox struct {
	mu         sync.Mutex
	buffer     *buffers.Buffer // only while it holds something
	start, end int
	frame      wire.Frame
	peek       bool
	flushed    bool // by the last frame

	target
	stalled      atomic.Uint32 // a stall
	stalledSince atomic.Pointer[time.Time]
}

// receive handles what has arrived, and reports whether there was anything.
func (l *link) receive() (moved bool) {
	in := &l.in
	if l.err() != nil {
		return false
	}
	var err error
	if in.stall() != flowing {
		moved, err = l.parse()
	}
	if err == nil && in.stall() == flowing {
		var n int
		n, err = l.read()
		if n > 0 && l.err() == nil { // a link that has failed meanwhile must acknowledge nothing
			moved = true
			_, err = l.parse()
		}
	}
	if err == nil {
		var replied bool
		replied, err = l.reply()
		moved = moved || replied
	}
	if err != nil {
		l.fail(err)
	}
	if in.start == in.end {
		in.releaseBuffer()
	}
	return moved
}

func (l *link) read() (n int, err error) {
	in := &l.in
	if in.landing.left > 0 {
		return l.land(nil)
	}
	need := readSize
	if unread := in.unread(); len(unread) >= wire.HeaderLen {
		_, length := wire.ParseHeader(unread)
		need = max(need, wire.HeaderLen+length)
	}
	if in.buffer == nil || len(in.buffer.Bytes) < need {
		old, unread := in.buffer, in.unread()
		in.buffer = buffers.Get(need)
		in.start, in.end = 0, copy(in.buffer.Bytes, unread)
		old.Release()
	} else if in.start > 0 {
		in.start, in.end = 0, copy(in.buffer.Bytes, in.unread())
	}
	space := in.buffer.Bytes[in.end:]
	if in.peek {
		space = space[:min(len(space), peekSize)]
	}
	if n, err = l.socket.Read(nil, space); err != nil {
		return 0, peerFailed(err)
	}
	in.end += n
	in.peek = in.peek && n < peekSize
	return n, nil
}

func (in *inbox) unread() []byte {
	if in.buffer == nil {
		return nil
	}
	return in.buffer.Bytes[in.start:in.end]
}

func (in *inbox) releaseBuffer() {
	in.buffer.Release()
	in.buffer, in.start, in.end = nil, 0, 0
}

func (in *inbox) release() {
	in.releaseBuffer()
	in.replies = fifo.Queue[reply]{}
}

// parse handles the whole frames in the buffer, and reports whether it took any.
func (l *link) parse() (took bool, err error) {
	in := &l.in
	for {
		unread := in.unread()
		if in.landing.left > 0 && len(unread) > 0 {
			n, err := l.land(unread)
			if err != nil {
				return took, err
			}
			in.start += n
			continue
		}
		if len(unread) < wire.HeaderLen {
			return took, nil
		}
		id, length := wire.ParseHeader(unread)
		if length > maxIncoming {
			return took, wire.Malformed("a frame of %d bytes, where %d is the most; lower the peer's UCX_TCP_RX_SEG_SIZE", length, maxIncoming)
		}
		if len(unread) < wire.HeaderLen+length {
			return took, nil
		}
		if err := in.frame.Parse(id, unread[wire.HeaderLen:][:length]); err != nil {
			return took, err
		}
		l.allowFrames(length)
		l.batching.forget()
		switch err := l.handle(&in.frame).(type) { //nolint:errorlint // a stall is never wrapped
		case nil:
			in.start += wire.HeaderLen + length
			took, in.flushed = true, id == wire.TCPPut && in.frame.Size == 0
			l.setStall(flowing)
		case stall:
			// A new stall is tried once more, in case its end came before it was known.
			if !l.setStall(err) {
				return took, nil
			}
		default:
			return took, err
		}
	}
}

// allowFrames notes that the peer takes frames of some length.
func (l *link) allowFrames(length int) {
	if n := int64(min(length, longFrame)); n > l.maxFrame.Load() {
		l.maxFrame.Store(n)
	}
}

func (l *link) handle(f *wire.Frame) error {
	switch f.ID {
	case wire.Tag, wire.TagFirst, wire.TagSync, wire.TagSyncFirst:
		return l.onTag(f)
	case wire.TagMiddle:
		return l.onTagMiddle(f)
	case wire.Active, wire.ActiveReply, wire.ActiveFirst:
		return l.onActive(f)
	case wire.ActiveMiddle:
		return l.onActiveMiddle(f)
	case wire.ReadyToSend:
		if f.IsActive {
			return l.onActive(f)
		}
		return l.onTag(f)
	case wire.Stream:
		return l.onStream(f)
	case wire.TagMatched, wire.ReadyToReceive, wire.AckToSender, wire.RendezvousData, wire.AckToPut, wire.GetReply, wire.AtomicReply:
		return l.onAnswer(f)
	case wire.TCPPut, wire.Put, wire.Get, wire.Atomic:
		return l.onAccess(f)
	case wire.TCPPutAck:
		return l.onPutAck(f)
	case wire.Wireup:
		return l.onWireup(f.Data)
	case wire.TCPEvent:
		if r := (wire.Reader{Rest: f.Data}); wire.Event(r.Uint32()) == wire.Finished {
			return l.in.farewell()
		}
	}
	return nil // a keepalive, a greeting on an open socket, or a Done, for which a flush stands in
}

// farewell returns the error for a peer that will send no more. Unless it has just
// flushed, it may have dropped data that it had yet to send.
func (in *inbox) farewell() error {
	if in.flushed {
		return ErrPeerClosed
	}
	return fmt.Errorf("%w: it closed its endpoint by force", ucs.ErrPeerFailed)
}

// connNamed returns the connection that a frame names.
func (l *link) connNamed(id uint64) (*Conn, error) {
	c := l.conn.Load()
	if c == nil || c.id != id {
		w := l.worker
		w.mu.Lock()
		c = w.conns[id]
		w.mu.Unlock()
	}
	switch {
	case c == nil:
		return nil, fmt.Errorf("%w: it sent to an endpoint that is closed", ucs.ErrPeerFailed)
	case !c.ready.Load():
		return nil, errEarly
	}
	return c, nil
}
