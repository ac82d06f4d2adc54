package link

import (
	"errors"
	"net"
	"os"
	"sync"
	"time"

	"github.com/gouct/gouct/internal/buffers"
)

// A Socket is a link over a net.Conn.
type Socket interface {
	Link
	// AwaitBytes is Sleep for the direction In, until the link is Readable. It reads ahead itself, so no
	// other call of that direction may run meanwhile. That is cheaper than a try, because every
	// return from a system call up through its callers is mispredicted. With leave, bytes that end
	// the sleep are left unread, for a ReadSplit.
	AwaitBytes(leave bool)
	// Mute comes before polling. Until the next Sleep or AwaitBytes, arrivals then do not wake the thread
	// that waits in Go's netpoller, which would cost more than the poll saves.
	Mute()
	// ExpectShortReads says that even bulk will be read in short pieces, and copied anyway.
	ExpectShortReads()
	// KeepAlive makes the link fail if the peer's host stops answering the probes that
	// are sent to it at this interval. A negative interval turns them off.
	KeepAlive(interval time.Duration)
	// RoundTrip returns the shortest that the kernel has seen, or zero if it does not know.
	RoundTrip() time.Duration
}

// A Descriptor is a link that has nothing to read, beyond what Readable reports, until a
// file descriptor has.
type Descriptor interface{ FD() int }

// LongAgo is a deadline that has passed.
var LongAgo = time.Unix(1, 0)

// portableBuffer is the most that a portable link holds in each direction.
const portableBuffer = 64 << 10

// A portable link runs over any net.Conn, through its blocking methods. It reads only
// in Sleep. It writes on a goroutine, because many connections, those of crypto/tls
// among them, are broken by a write that times out.
type portable struct {
	conn     net.Conn
	readBuf  []byte
	outReady chan struct{}

	mu       sync.Mutex
	unread   []byte
	readErr  error
	unsent   buffers.Queue
	writing  bool
	writeErr error
}

func newPortable(conn net.Conn) *portable {
	return &portable{conn: conn, readBuf: make([]byte, 512), outReady: make(chan struct{}, 1)}
}

func (p *portable) Traits() Traits           { return Traits{ResetLosesData: true, Polling: PollNever} }
func (p *portable) KeepAlive(time.Duration)  {} // left to whoever made the connection
func (p *portable) Mute()                    {}
func (p *portable) ExpectShortReads()        {}
func (p *portable) RoundTrip() time.Duration { return 0 }
func (p *portable) Check() (bool, error)     { return false, nil }
func (p *portable) Close(bool) error         { return p.conn.Close() }

func (p *portable) Readable() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return len(p.unread) > 0 || p.readErr != nil
}

func (p *portable) AwaitBytes(bool) { p.Sleep(In, p.Readable) }

func (p *portable) Read(b []byte) (n int, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.unread) == 0 {
		return 0, p.readErr
	}
	n = copy(b, p.unread)
	p.unread = p.unread[n:]
	return n, nil
}

func (p *portable) Room(int) (int, error) {
	pending, err := p.Pending()
	return portableBuffer - pending, err
}

func (p *portable) Write(head, body []byte) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.writing {
		p.writing = true
		go p.writeAll()
	}
	p.unsent.Append(head)
	p.unsent.Append(body)
	return nil
}

func (p *portable) writeAll() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for p.unsent.Len() > 0 && p.writeErr == nil {
		front := p.unsent.Front()
		p.mu.Unlock()
		n, err := p.conn.Write(front)
		p.mu.Lock()
		p.unsent.Discard(n)
		p.writeErr = err
		p.Wake(Out)
	}
	p.writing = false
}

func (p *portable) Pending() (int, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.unsent.Len(), p.writeErr
}

func (p *portable) Undelivered() int {
	pending, _ := p.Pending()
	return pending
}

func (p *portable) Sleep(d Direction, try func() bool) {
	if d == Out {
		if !try() {
			<-p.outReady
			try()
		}
		return
	}
	for !try() && p.fill() {
	}
}

// fill blocks until there is more to read, or returns false at a Wake.
func (p *portable) fill() bool {
	n, err := p.conn.Read(p.readBuf)
	woken := errors.Is(err, os.ErrDeadlineExceeded)
	if woken {
		err = p.conn.SetReadDeadline(time.Time{})
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.unread, p.readErr = p.readBuf[:n], err
	if n == len(p.readBuf) && n < portableBuffer {
		p.readBuf = make([]byte, 2*n)
	}
	return !woken
}

func (p *portable) Wake(d Direction) {
	if d == In {
		_ = p.conn.SetReadDeadline(LongAgo) // fails only once it is closed, when nobody sleeps
		return
	}
	select {
	case p.outReady <- struct{}{}:
	default:
	}
}
