package ring

import (
	"encoding/binary"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/netio/rawio"
	"github.com/gouct/gouct/ucp/internal/link"
)

const (
	// drainEvery is how many rings may lie unread in the socket. Each wakes its sleeper
	// anyway, while reading one would wake the peer, to say that it can write again.
	drainEvery = 8
	// maxFiles bounds the descriptors that a peer can leave here.
	maxFiles = 64
	// fileNoteSize is the length of a message that passes a descriptor. A ring has one byte.
	fileNoteSize = 8
)

// A bell is the unix socket of a link.
//
// Both directions sleep on it, but only one goroutine can wait for a descriptor. So the
// first listens, and pokes the second whenever it has heard anything.
type bell struct {
	file     *os.File
	raw      syscall.RawConn
	fd       int
	peerGone atomic.Bool

	sleepers  [2]sleeper
	listening atomic.Bool
	armings   atomic.Uint32 // each may bring one ring

	// These belong to the goroutine that listens.
	listener link.Direction
	link     *Link
	try      func() bool
	onReady  func(uintptr) bool // bound once, so that sleeping allocates nothing

	mu    sync.Mutex // held while reading the socket
	files map[uint64]int
}

type sleeper struct {
	poked chan struct{}
	woken atomic.Bool
}

func (s *sleeper) poke() {
	select {
	case s.poked <- struct{}{}:
	default:
	}
}

// newBell takes over a connected, non-blocking socket.
func newBell(fd int) *bell {
	b := &bell{file: os.NewFile(uintptr(fd), "ucp bell"), fd: fd}
	b.raw, _ = b.file.SyscallConn() // fails only for a nil file
	b.onReady = b.heard
	for d := range b.sleepers {
		b.sleepers[d].poked = make(chan struct{}, 1)
	}
	return b
}

// ring cannot fail in a way that matters: a peer that is gone is found by listening, and a
// correct one never lets the socket fill.
func (b *bell) ring() { rawio.SendByte(b.fd) }

func (b *bell) wake(d link.Direction) {
	b.sleepers[d].woken.Store(true)
	b.sleepers[d].poke()
	if b.listening.Load() {
		_ = b.file.SetReadDeadline(link.LongAgo) // fails only once it is closed, when nobody sleeps
	}
}

func (b *bell) sleep(d link.Direction, l *Link, try func() bool) {
	me := &b.sleepers[d]
	for !try() && !me.woken.Swap(false) {
		if b.listening.CompareAndSwap(false, true) {
			if b.listen(d, l, try) {
				break
			}
			continue
		}
		if b.armAndTry(d, l, try) {
			break
		}
		<-me.poked
	}
	l.disarm(d)
}

// armAndTry arms before it tries, so that what the peer does in between rings the bell.
func (b *bell) armAndTry(d link.Direction, l *Link, try func() bool) bool {
	b.armings.Add(1)
	l.arm(d)
	return try()
}

// listen waits for the socket until try returns true, or either direction is woken.
func (b *bell) listen(d link.Direction, l *Link, try func() bool) (done bool) {
	b.listener, b.link, b.try = d, l, try
	if !b.sleepers[d].woken.Load() {
		done = b.raw.Read(b.onReady) == nil
		if !done {
			_ = b.file.SetReadDeadline(time.Time{}) // the socket is open, so that was wake
		}
	}
	b.link, b.try = nil, nil
	b.listening.Store(false)
	b.sleepers[1-d].poke()
	return done
}

func (b *bell) heard(uintptr) (done bool) {
	done = b.try()
	if !done {
		if rawio.Poll(b.fd, unix.POLLRDHUP) != 0 {
			b.peerGone.Store(true)
		}
		// The other sleeper must not drain: it could take the ring that this one waits for.
		if b.armings.Load() >= drainEvery {
			b.armings.Store(0)
			b.drain()
		}
		done = b.armAndTry(b.listener, b.link, b.try)
	}
	b.sleepers[1-b.listener].poke()
	return done
}

// drain empties the socket, and keeps the descriptors that were in it.
func (b *bell) drain() {
	b.mu.Lock()
	defer b.mu.Unlock()
	var note [fileNoteSize]byte
	for range 2 * (drainEvery + maxFiles) { // a peer that floods it keeps nobody here
		n, fd, errno := rawio.ReceiveFile(b.fd, note[:])
		if n == 0 && fd < 0 && errno != unix.ECONNRESET {
			break
		}
		number := binary.LittleEndian.Uint64(note[:])
		if _, taken := b.files[number]; fd >= 0 && (taken || len(b.files) == maxFiles) {
			closeFD(fd)
		} else if fd >= 0 {
			if b.files == nil {
				b.files = map[uint64]int{}
			}
			b.files[number] = fd
		}
	}
}

func (b *bell) sendFile(number uint64, fd int) error {
	// Unread messages must leave room for rings.
	if rawio.Poll(b.fd, unix.POLLOUT) != unix.POLLOUT {
		return os.NewSyscallError("sendmsg", unix.EAGAIN)
	}
	return sendWithFile(b.fd, binary.LittleEndian.AppendUint64(nil, number), fd)
}

var errNoFile = os.NewSyscallError("receiving a descriptor", unix.EMFILE)

func (b *bell) takeFile(number uint64) (int, error) {
	b.drain()
	// A sleeper is not woken for a ring that has been read before it looks.
	b.wake(link.In)
	b.wake(link.Out)
	b.mu.Lock()
	defer b.mu.Unlock()
	fd, ok := b.files[number]
	if !ok {
		return -1, errNoFile
	}
	delete(b.files, number)
	return fd, nil
}

func (b *bell) close() error {
	for _, fd := range b.files {
		closeFD(fd)
	}
	return b.file.Close()
}
