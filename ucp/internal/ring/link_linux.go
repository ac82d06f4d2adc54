package ring

import (
	"errors"
	"io"
	"os"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/cpu/atomics"
	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/ucp/internal/link"
)

// A side is one end of a link. It writes to the half of the segment with its number.
type side int

const (
	dialerSide side = iota
	listenerSide
)

// The segment is a page of control words, and then the two rings. Each word has a pair
// of cache lines to itself, because processors fetch lines in pairs.
const (
	headWord = iota
	milestoneWord
	readerAsleepWord
	writerAwaitsWord
	barredWord // set once the side allows no more access to its memory
	closedWord // set once it has finished with the channel
	wordsPerSide

	segmentSize = pageSize + 2*ringSize
)

// A channel is what two processes set up for a connection, and may use again for
// their next.
type channel struct {
	id      token
	side    side
	segment *mem.Block
	bell    *bell
}

func (c *channel) word(of side, index int) *uint64 {
	return mem.Uint64(c.segment.Bytes()[(int(of)*wordsPerSide+index)*2*lineSize:])
}

func (c *channel) half(of side) half {
	data := c.segment.Bytes()[pageSize+int(of)*ringSize:][:ringSize]
	return half{data, c.word(of, headWord), c.word(of, milestoneWord), c.word(of, readerAsleepWord), c.word(of, writerAwaitsWord)}
}

func (c *channel) closedBy(of side) bool { return atomic.LoadUint64(c.word(of, closedWord)) != 0 }

// reset empties a channel that both sides have closed.
func (c *channel) reset() {
	for _, of := range [...]side{dialerSide, listenerSide} {
		for index := range wordsPerSide {
			atomic.StoreUint64(c.word(of, index), 0)
		}
		h := c.half(of)
		atomic.StoreUint64(h.header(0), 0)
	}
}

func (c *channel) close() error { return errors.Join(c.bell.close(), c.segment.Close()) }

// A Link is one end of a connection over shared memory.
type Link struct {
	*channel
	in     reader
	out    writer
	spares *spares // where the channel goes after an orderly close, if anywhere
	place  string  // under which it is kept there
	tidied uint64  // the tail at the last Check
}

var _ link.Shared = (*Link)(nil)

func newLink(c *channel, spares *spares, place string) *Link {
	ring := c.bell.ring
	return &Link{
		channel: c, spares: spares, place: place,
		in:  reader{half: c.half(1 - c.side), wake: ring},
		out: writer{half: c.half(c.side), wake: ring, answers: c.word(1-c.side, headWord)},
	}
}

func (l *Link) Traits() link.Traits { return link.Traits{SameHost: true, Polling: link.PollMemory} }

func (l *Link) Readable() bool { return l.in.readable() }

func (l *Link) Next() *uint64 { return l.in.header(l.in.position) }

func (l *Link) Peek() (head, body []byte) {
	if len(l.in.rest) == 0 {
		_ = l.in.open() // Read meets the same error
	}
	return l.in.rest, l.in.then
}

func (l *Link) Skip() int {
	n := len(l.in.rest) + len(l.in.then)
	l.in.finish()
	return n
}

func (l *Link) Read(p []byte) (int, error) {
	// This is loaded first: what the peer wrote before it ended must still be read.
	gone := l.bell.peerGone.Load()
	n, err := l.in.read(p)
	if n == 0 && err == nil && gone {
		return 0, io.EOF
	}
	return n, err
}

var errBrokenPipe = os.NewSyscallError("write", syscall.EPIPE)

func (l *Link) Room(want int) (int, error) {
	if l.bell.peerGone.Load() || l.closedBy(1-l.side) {
		return 0, errBrokenPipe
	}
	return l.out.room(want), nil
}

func (l *Link) Write(head, body []byte) error {
	l.out.write(head, body)
	return nil
}

func (l *Link) Pending() (int, error) { return 0, nil }

// Undelivered counts nothing while the peer lives, since it maps the ring.
func (l *Link) Undelivered() (n int) {
	if !l.bell.peerGone.Load() {
		return 0
	}
	// The records' padding does not count. Whatever the peer has left in a header, this ends.
	w := &l.out
	w.refresh()
	for at := w.free; at < w.tail; {
		header := atomic.LoadUint64(w.header(at))
		start, length := extent(header, at)
		if header&skipFlag != 0 {
			at += max(length&^(lineSize-1), lineSize)
		} else {
			at = roundUp(start + length)
			n += int(length + leadOf(header))
		}
	}
	return n
}

// Check gives back the pages of a ring that has been empty since the last time.
func (l *Link) Check() (again bool, err error) {
	w := &l.out
	w.refresh()
	if w.spread && w.used() == 0 && w.hole == 0 && w.tail == l.tidied {
		// A page that is given back reads as zero, as the header at the tail must.
		page, start := uint64(os.Getpagesize()), mem.Addr(w.data)
		from, to := (start+2*pageSize+page-1)&^(page-1), (start+ringSize)&^(page-1)
		_ = unix.Madvise(w.data[from-start:to-start], unix.MADV_REMOVE) // the pages only stay if it fails
		w.spread = false
	}
	l.tidied = w.tail
	return w.spread, nil
}

func (l *Link) Sleep(d link.Direction, try func() bool) { l.bell.sleep(d, l, try) }

func (l *Link) Wake(d link.Direction) { l.bell.wake(d) }

// arm asks the peer to ring the bell when a direction can move on.
func (l *Link) arm(d link.Direction) {
	if d == link.In {
		atomics.StoreFenced(l.in.readerAsleep, 1)
	} else {
		atomics.StoreFenced(l.out.writerAwaits, atomic.LoadUint64(l.out.head)+ringSize/2)
	}
}

// disarm spares the peer a ring that is no longer needed.
func (l *Link) disarm(d link.Direction) {
	word := l.in.readerAsleep
	if d == link.Out {
		word = l.out.writerAwaits
	}
	if atomic.LoadUint64(word) != 0 {
		atomic.StoreUint64(word, 0)
	}
}

// Bar tells the peer, at once, to begin no more access to this side's memory.
func (l *Link) Bar() { atomics.StoreFenced(l.word(l.side, barredWord), 1) }

// Barred reports whether the peer has called Bar.
func (l *Link) Barred() bool { return atomic.LoadUint64(l.word(1-l.side, barredWord)) != 0 }

// SendFile passes a descriptor under a number, for the peer's TakeFile.
func (l *Link) SendFile(number uint64, fd int) error { return l.bell.sendFile(number, fd) }

// TakeFile returns the descriptor that the peer has passed under a number, which the
// caller must close.
func (l *Link) TakeFile(number uint64) (*os.File, error) {
	fd, err := l.bell.takeFile(number)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), "ucp memory"), nil
}

func (l *Link) Close(orderly bool) error {
	atomics.StoreFenced(l.word(l.side, closedWord), 1)
	if orderly && !l.out.spread && !l.bell.peerGone.Load() && l.spares.keep(l.place, l.channel) {
		return nil
	}
	return l.close()
}
