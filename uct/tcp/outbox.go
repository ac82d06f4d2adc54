package tcp

import (
	"slices"
	"sync"
	"time"
)

const (
	// outboxLimit is where an outbox stops taking frames. One more frame may
	// have begun below it.
	outboxLimit = 512 << 10
	// lateWrite is when a timer writes what the worker has left. The runtime
	// rounds a sleep up to a millisecond.
	lateWrite = 500 * time.Microsecond
	// maxRetry is the longest wait of that timer between tries of a full socket.
	maxRetry = 200 * time.Millisecond
)

var epoch = time.Now()

// now reads the monotonic clock alone, which costs half of time.Now.
func now() time.Duration { return time.Since(epoch) }

// An outbox is the sending half of a socket: whole frames go in, and bytes
// leave in order. The worker shares it with timers that stand in while it is
// away. Its methods need mu held, unless they take it.
type outbox struct {
	mu   sync.Mutex
	sock socket
	pool *bufferPool

	buf     []byte // buf[head:] waits
	head    int
	blocked bool // the socket is full, broken or not there yet
	corked  bool // the kernel keeps the end of the last write back, for more to join
	full    bool // the limit was reached, and the outbox has not been empty since
	err     error

	lastWrite time.Duration
	late      *time.Timer
	lateSet   bool
	heartbeat *time.Timer
	interval  time.Duration
}

func newOutbox(pool *bufferPool) *outbox {
	return &outbox{sock: noSocket, pool: pool, blocked: true}
}

func (o *outbox) start(sock socket) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.sock, o.lastWrite = sock, now()
	o.write(false)
}

// setHeartbeat gives the peer the heartbeats that it asked for, after the one that
// is due already.
func (o *outbox) setHeartbeat(interval time.Duration) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.interval = interval; interval > 0 && o.heartbeat == nil {
		o.heartbeat = time.AfterFunc(o.untilBeat(), o.beat)
	}
}

// lead adds a frame that waits for the next write.
func (o *outbox) lead(t frameType, body []byte) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.appendControl(t, body)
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
	for _, part := range parts[1:] {
		taken := min(n, len(part))
		if n -= taken; taken < len(part) {
			o.append(part[taken:])
		}
	}
	o.settle()
}

func (o *outbox) wrote(n int, err error) int {
	if err != nil {
		// The reader reports it, once it has delivered what came before.
		o.err = err
		o.sock.shutdown()
	} else if n > 0 {
		o.lastWrite = now()
	}
	return n
}

// settle brings the state in line with what a write has left.
func (o *outbox) settle() {
	if o.blocked = o.pending() > 0; o.blocked {
		o.writeLater()
		return
	}
	o.pool.put(o.buf)
	o.buf, o.head, o.full = nil, 0, false
	if o.corked {
		o.writeLater()
	} else if o.lateSet {
		o.lateSet = false
		o.late.Stop()
	}
}

// writeLater makes sure that what waits leaves even if the worker never returns.
func (o *outbox) writeLater() {
	if o.lateSet || !o.writable() {
		return
	}
	delay := lateWrite
	if o.blocked {
		// The socket holds plenty, so a late refill costs little.
		delay = min(max(delay, (now()-o.lastWrite)/4), maxRetry)
	}
	if o.lateSet = true; o.late == nil {
		o.late = time.AfterFunc(delay, o.writeLate)
	} else {
		o.late.Reset(delay)
	}
}

func (o *outbox) writeLate() {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.lateSet = false
	o.write(false)
}

// untilBeat lines up the heartbeats of all outboxes, so that an idle process
// wakes once for all of them.
func (o *outbox) untilBeat() time.Duration {
	interval := max(o.interval, minInterval)
	return interval - now()%interval
}

func (o *outbox) beat() {
	o.mu.Lock()
	defer o.mu.Unlock()
	if !o.writable() {
		return
	}
	if o.pending() > 0 || now()-o.lastWrite > o.interval/2 {
		o.probe()
	}
	if o.interval > 0 {
		o.heartbeat.Reset(o.untilBeat())
	}
}

// probe sends something, which draws a reset from a host that has lost the
// connection.
func (o *outbox) probe() {
	if o.pending() == 0 {
		o.appendControl(frameHeartbeat, nil)
	}
	o.write(false)
}

// close closes the socket after one last try to send what waits.
func (o *outbox) close(goodbye []byte) error {
	o.mu.Lock()
	defer o.mu.Unlock()
	if goodbye != nil {
		o.appendControl(frameGoodbye, goodbye)
	}
	o.write(true) // to share a segment with the end of the stream
	o.head, o.corked = len(o.buf), false
	o.settle()
	if o.heartbeat != nil {
		o.heartbeat.Stop()
	}
	sock := o.sock
	if o.sock, o.blocked, o.full = noSocket, true, true; sock == noSocket {
		return nil
	}
	return sock.close()
}
