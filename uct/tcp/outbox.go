package tcp

import (
	"slices"
	"time"

	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/uct/internal/hold"
)

const (
	// outboxLimit is where an outbox stops taking frames. One more frame may
	// have begun below it.
	outboxLimit = 512 << 10
	// maxRetry is the longest wait of the backstop between tries of a full socket.
	maxRetry = 200 * time.Millisecond
)

// An outbox is the sending half of a socket: whole frames go in, and bytes
// leave in order. The worker shares it with a backstop that stands in while it is
// away. Its methods need the lock held, unless they take it.
type outbox struct {
	hold.Backstop
	sock socket
	pool *bufferPool

	buf     []byte // buf[head:] waits
	head    int
	blocked bool // the socket is full, broken or not there yet
	corked  bool // the kernel keeps the end of the last write back, for more to join
	full    bool // the limit was reached, and the outbox has not been empty since
	err     error
	retry   time.Duration // the backstop's delay, which grows while the socket stays full
}

func newOutbox(pool *bufferPool) *outbox {
	o := &outbox{sock: noSocket, pool: pool, blocked: true, retry: hold.Longest}
	o.Send = o.writeLate
	return o
}

func (o *outbox) start(sock socket) {
	o.Lock()
	defer o.Unlock()
	o.sock = sock
	o.write(false)
}

func (o *outbox) pending() int { return len(o.buf) - o.head }

// reserve returns room for n more bytes, which commit adds.
func (o *outbox) reserve(n int) []byte {
	if cap(o.buf)-len(o.buf) < n {
		o.grow(n)
	}
	return o.buf[len(o.buf):][:n]
}

func (o *outbox) grow(n int) {
	if o.buf == nil {
		o.buf = o.pool.get()
	} else if o.head > 0 {
		o.buf, o.head = o.buf[:copy(o.buf, o.buf[o.head:])], 0
	}
	o.buf = slices.Grow(o.buf, n)
}

func (o *outbox) commit(n int) {
	o.buf = o.buf[:len(o.buf)+n]
	o.full = o.full || o.pending() >= outboxLimit
}

func (o *outbox) append(b []byte) { o.commit(copy(o.reserve(len(b)), b)) }

func (o *outbox) appendControl(t frameType, body []byte) {
	putFrameHeader(o.reserve(frameHeaderSize), t, len(body))
	o.commit(frameHeaderSize)
	o.append(body)
}

func (o *outbox) writable() bool { return o.sock != noSocket && o.err == nil }

// write gives the socket as much as it takes. With more, what does not fill a
// segment waits there for the next write.
func (o *outbox) write(more bool) {
	switch {
	case !o.writable():
		return
	case o.pending() > 0:
		o.head += o.wrote(o.sock.send(o.buf[o.head:], more))
	case o.corked:
		o.sock.uncork()
	}
	o.corked = more
	o.settle()
}

// writeThrough sends what waits and then parts, with one system call, and keeps
// a copy of only what the socket did not take. parts[0] is for its own use.
func (o *outbox) writeThrough(parts [][]byte, more bool) {
	n := 0
	if !o.blocked {
		parts[0] = o.buf[o.head:]
		n, o.corked = o.wrote(o.sock.sendParts(parts, more)), more
		old := min(n, o.pending())
		o.head, n = o.head+old, n-old
	}
	fault := mem.Guard(func() {
		for _, part := range parts[1:] {
			taken := min(n, len(part))
			n -= taken
			if taken < len(part) {
				o.append(part[taken:])
			}
		}
	})
	if fault != nil { // half a frame cannot be taken back
		o.wrote(0, fault)
	}
	o.settle()
}

func (o *outbox) wrote(n int, err error) int {
	if err != nil {
		// The reader reports it, once it has delivered what came before.
		o.err = err
		o.sock.shutdown()
	} else if n > 0 {
		o.retry = hold.Longest
	}
	return n
}

// settle brings the state in line with what a write has left.
func (o *outbox) settle() {
	o.blocked = o.pending() > 0
	if o.blocked {
		o.writeLater()
		return
	}
	o.pool.put(o.buf)
	o.buf, o.head, o.full = nil, 0, false
	if o.corked {
		o.writeLater()
	} else {
		o.Clear()
	}
}

// writeLater makes sure that what waits leaves even if the worker never returns.
func (o *outbox) writeLater() {
	if o.writable() {
		o.Set(o.retry)
	}
}

func (o *outbox) writeLate() {
	o.retry = min(2*o.retry, maxRetry) // unless the write gets somewhere
	o.write(false)
	if !o.blocked {
		o.retry = hold.Longest
	}
}

// probe sends something, which a live host acknowledges, and one that has lost
// the connection resets.
func (o *outbox) probe() {
	o.Lock()
	defer o.Unlock()
	if o.pending() == 0 {
		o.appendControl(frameHeartbeat, nil)
	}
	o.write(false)
}

// close closes the socket after one last try to send what waits.
func (o *outbox) close(goodbye []byte) error {
	o.Lock()
	defer o.Unlock()
	if goodbye != nil {
		o.appendControl(frameGoodbye, goodbye)
	}
	o.write(true) // to share a segment with the end of the stream
	o.head, o.corked = len(o.buf), false
	o.settle()
	sock := o.sock
	o.sock, o.blocked, o.full = noSocket, true, true
	if sock == noSocket {
		return nil
	}
	return sock.close()
}
