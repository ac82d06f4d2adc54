package link

import (
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"os"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/buffers"
	"github.com/gouct/gouct/internal/netio/liveness"
	"github.com/gouct/gouct/internal/netio/local"
	"github.com/gouct/gouct/internal/netio/rawio"
)

const (
	// stagingSize is how much one system call reads ahead for short frames. Reads of
	// directSize or more go straight to their destination.
	stagingSize = 64 << 10
	directSize  = 16 << 10
	// lookAhead is how much such a read takes beyond its end: the next frame's header.
	lookAhead = 64
	// maxBurst bounds the staging buffer of a distant peer.
	maxBurst = 8 << 20
	// mutedMark is less than half of Linux's default receive buffer, which a higher one would grow.
	mutedMark = 48 << 10
	// maxJoined is the longest write whose parts are worth copying together, for a cheaper system call.
	maxJoined = 512
	// maxWrite bounds the time that one system call takes. It leaves the longest frame in one piece.
	maxWrite = 1<<20 + 1<<10
	// packetOverhead is more than the kernel charges a send buffer for one packet's records.
	packetOverhead = 2 << 10
)

// A socket is a link that makes its own system calls on a TCP or unix socket.
//
// It asks the kernel how much room the send buffer has, and writes no more than that.
// So a frame is written whole or not at all, and a write that times out leaves nothing
// behind in the process.
type socket struct {
	conn net.Conn
	raw  syscall.RawConn
	fd   int

	staging    *buffers.Buffer
	ahead      [lookAhead]byte // serves in its place around long frames
	staged     []byte
	more       bool  // the last system call filled its buffers
	ended      error // why no more will come
	direct     int   // how many more system calls read straight into the caller's buffer
	shortReads bool
	muted      bool
	leaves     bool // AwaitBytes is not to read what wakes it
	looked     bool // it has found nothing, and slept

	room     int
	last     int        // how many bytes come before the end, or zero if that is not known
	gathered *gathering // nil if there is nothing
	// unsent is what the kernel refused after all, as it may when memory is short.
	unsent buffers.Queue

	roundTrip time.Duration // as RoundTrip has found it
	wrote     atomic.Bool   // since the writer last slept
	looks     int           // for room, since it last wrote

	liveness  liveness.Monitor
	keepalive time.Duration // its interval, or zero

	try     [2]func() bool
	onReady [2]func(uintptr) bool // bound once, so that Sleep allocates nothing
	onBytes func(uintptr) bool    // likewise for AwaitBytes
}

// Over returns the link that runs over conn, and owns it.
func Over(conn net.Conn) Socket {
	var raw syscall.RawConn
	// A type that embeds one of these may have a Read of its own, and so is left alone.
	switch conn := conn.(type) {
	case *net.TCPConn:
		raw, _ = conn.SyscallConn() // a closed one fails below as well
	case *net.UnixConn:
		raw, _ = conn.SyscallConn()
	case *local.StandIn:
		return &standIn{Over(conn.UnixConn), conn}
	}
	s := &socket{conn: conn, raw: raw}
	if raw == nil || raw.Control(func(fd uintptr) { s.fd = int(fd) }) != nil || s.measureRoom() != nil {
		return newPortable(conn)
	}
	s.onReady[In] = func(uintptr) bool { return s.try[In]() }
	s.onReady[Out] = func(uintptr) bool { return s.try[Out]() }
	s.onBytes = func(uintptr) bool {
		if s.looked && s.leaves {
			s.more = true
		} else if !s.Readable() {
			s.receive(nil)
			s.unstage(nil) // a sleeper holds no buffer
		}
		s.looked = true
		return s.Readable()
	}
	return s
}

func (s *socket) FD() int { return s.fd }

func (s *socket) Traits() Traits { return Traits{ResetLosesData: true, Polling: PollKernel} }

func (s *socket) Readable() bool { return s.more || len(s.staged) > 0 || s.ended != nil }

func (s *socket) Read(p []byte) (n int, err error) {
	if len(p) >= directSize {
		s.direct = 2 // for this payload, and for the next header, since long frames come in runs
	}
	switch {
	case len(s.staged) > 0:
	case s.ended != nil:
		return 0, s.ended
	case s.direct > 0 && len(p) > lookAhead:
		n = s.receive(p)
	default:
		s.receive(nil)
	}
	return n + s.unstage(p[n:]), s.ended
}

// receive reads into p, and beyond it into the staging buffer, which is empty. It returns how
// much p has got.
func (s *socket) receive(p []byte) int {
	ahead, burst := s.ahead[:], s.burst()
	// A poller shares the socket's cache lines with the sender, so a second call costs it more than a copy.
	if s.direct == 0 || burst > 0 || s.muted && len(p) == 0 {
		s.staging = buffers.Get(max(stagingSize, burst))
		ahead = s.staging.Bytes
	}
	n, errno := rawio.Receive(s.fd, nil, p, ahead)
	return s.noteReceived(n, errno, len(p), ahead)
}

// noteReceived takes the result of reading into size bytes of the caller's and then into ahead.
// It returns how many the caller has got.
func (s *socket) noteReceived(n int, errno syscall.Errno, size int, ahead []byte) int {
	s.more, s.staged = n == size+len(ahead), ahead[:max(n-size, 0)]
	switch {
	case n > 0:
		s.direct = max(s.direct-1, 0)
	case errno == 0:
		s.ended = io.EOF
	case errno != unix.EAGAIN:
		s.ended = os.NewSyscallError("read", errno)
	}
	return min(n, size)
}

func (s *socket) ReadSplit(head, body []byte) (int, error) {
	if len(s.staged) > 0 || s.ended != nil {
		return s.unstage(head), s.ended
	}
	s.direct = 2
	n, errno := rawio.Receive(s.fd, head, body, s.ahead[:])
	return s.noteReceived(n, errno, len(head)+len(body), s.ahead[:]), s.ended
}

func (s *socket) Unread(head, body []byte) {
	joined := buffers.Get(len(head) + len(body) + len(s.staged))
	defer s.staging.Release()
	s.staging, s.staged = joined, append(append(append(joined.Bytes[:0], head...), body...), s.staged...)
}

func (s *socket) ExpectShortReads() { s.shortReads = true }

// burst returns how much to read ahead so that the kernel's queue is emptied, or zero if that
// does not matter. Once in a round trip, Linux grows the receive buffer by what has been read
// less what is still queued. Where data comes in bursts, it does so at the first read of one.
func (s *socket) burst() int {
	if !s.shortReads || s.more || !s.distant() {
		return 0
	}
	queued, _ := unix.IoctlGetInt(s.fd, unix.SIOCINQ) // both kinds of socket have it
	return min(queued, maxBurst)
}

func (s *socket) distant() bool { return s.roundTrip >= topUps*time.Millisecond/2 }

func (s *socket) Mute() { s.setMuted(true) }

func (s *socket) setMuted(muted bool) {
	if s.muted == muted {
		return
	}
	s.muted = muted
	mark := 1
	if muted {
		mark = mutedMark
	}
	rawio.Socket(s.fd).WakeAt(mark)
}

func (s *socket) AwaitBytes(leave bool) {
	s.setMuted(false)
	s.leaves, s.looked = leave, false
	if s.raw.Read(s.onBytes) != nil { // the only error is a deadline, since the socket is open
		_ = s.conn.SetReadDeadline(time.Time{})
	}
}

func (s *socket) unstage(p []byte) int {
	n := copy(p, s.staged)
	s.staged = s.staged[n:]
	if len(s.staged) == 0 {
		s.staging.Release()
		s.staging, s.staged = nil, nil
	}
	return n
}

func (s *socket) measureRoom() error {
	free, errno := rawio.SendBufferFree(s.fd)
	if errno != 0 {
		return os.NewSyscallError("getsockopt", errno)
	}
	s.room = free - free/8 - packetOverhead
	return nil
}

func (s *socket) Room(want int) (int, error) {
	want = min(want, maxWrite)
	if s.room >= want && s.unsent.Len() == 0 {
		return min(s.room, maxWrite), nil
	}
	if pending, err := s.Pending(); pending > 0 || err != nil {
		return 0, err
	}
	if err := s.measureRoom(); err != nil {
		return 0, err
	}
	if s.room < min(want, 2*directSize) {
		// Only a socket that has been found full tells when it has room again, or has
		// its buffer grown by the kernel.
		if rawio.Poll(s.fd, unix.POLLOUT) == 0 {
			return 0, nil
		}
		if err := s.measureRoom(); err != nil {
			return 0, err
		}
		s.room = max(s.room, packetOverhead)
	}
	return min(s.room, maxWrite), nil
}

func (s *socket) Write(head, body []byte) error {
	if s.gathered != nil {
		s.last = 0
		return errors.Join(s.Gather(head, body), s.Flush())
	}
	s.room -= len(head) + len(body) + packetOverhead
	s.wrote.Store(true)
	n := 0
	if s.unsent.Len() == 0 {
		var errno syscall.Errno
		switch {
		case s.last > 0 && len(head) == s.last && len(body) == 0:
			n, errno = rawio.SendLast(s.fd, head)
		case len(body) > 0 && len(head)+len(body) <= maxJoined:
			var joined [maxJoined]byte
			n, errno = rawio.Send(s.fd, append(append(joined[:0], head...), body...), nil)
		default:
			n, errno = rawio.Send(s.fd, head, body)
		}
		if errno != 0 && errno != unix.EAGAIN {
			return os.NewSyscallError("write", errno)
		}
	}
	s.last = max(s.last-len(head)-len(body), 0)
	if n < len(head)+len(body) {
		s.keepUnsent(n, head, body)
	}
	return nil
}

func (s *socket) EndAfter(n int) { s.last = n }

// keepUnsent copies what lies beyond the bytes that the kernel has taken.
func (s *socket) keepUnsent(taken int, parts ...[]byte) {
	for _, part := range parts {
		n := min(taken, len(part))
		s.unsent.Append(part[n:])
		taken -= n
	}
}

func (s *socket) Pending() (int, error) {
	if err := s.Flush(); err != nil {
		return 0, err
	}
	for s.unsent.Len() > 0 {
		n, errno := rawio.Send(s.fd, s.unsent.Front(), nil)
		if errno == unix.EAGAIN {
			break
		}
		if errno != 0 {
			return 0, os.NewSyscallError("write", errno)
		}
		s.unsent.Discard(n)
	}
	return s.unsent.Len(), nil
}

func (s *socket) Undelivered() int {
	queued, _ := unix.IoctlGetInt(s.fd, unix.SIOCOUTQ) // both kinds of socket have it
	if s.gathered != nil {
		queued += s.gathered.size
	}
	return queued + s.unsent.Len()
}

func (s *socket) KeepAlive(interval time.Duration) {
	if conn, ok := s.conn.(*net.TCPConn); ok {
		s.keepalive = max(interval, 0)
		s.liveness.KeepAlive(conn, interval)
	}
}

func (s *socket) RoundTrip() time.Duration {
	info, err := unix.GetsockoptTCPInfo(s.fd, unix.IPPROTO_TCP, unix.TCP_INFO)
	if err != nil || info.Min_rtt == math.MaxUint32 {
		return 0
	}
	s.roundTrip = time.Duration(info.Min_rtt) * time.Microsecond
	return s.roundTrip
}

func (s *socket) Check() (again bool, err error) {
	if s.keepalive > 0 && s.liveness.Gone(s.fd, s.keepalive) {
		return false, fmt.Errorf("its host has not answered for %v: %w", liveness.Checks*s.keepalive, unix.ETIMEDOUT)
	}
	return s.liveness.Busy(), nil
}

func (s *socket) Sleep(d Direction, try func() bool) {
	s.try[d] = try
	defer func() { s.try[d] = nil }() // which may refer to all of a handshake
	// The only error is a deadline, since the socket is open.
	if d == In {
		s.setMuted(false)
		if s.raw.Read(s.onReady[In]) != nil {
			_ = s.conn.SetReadDeadline(time.Time{})
		}
		return
	}
	timed := s.timeTopUp()
	if s.raw.Write(s.onReady[Out]) != nil || timed {
		_ = s.conn.SetWriteDeadline(time.Time{})
	}
}

// topUps is how often in a round trip a writer to a distant peer looks for room.
const topUps = 8

// timeTopUp may limit a writer's sleep, and reports whether it has.
//
// Over a long distance, the send buffer is all that is in flight. The kernel wakes a writer
// only once a third of that is empty, which costs a sixth of the rate. The looks stop when
// a round trip has brought no room, and are not made more often than Go's timers can.
func (s *socket) timeTopUp() bool {
	if s.wrote.Swap(false) {
		s.looks = 0
	}
	s.looks++
	if s.looks > topUps || !s.distant() {
		return false
	}
	// If this undoes a Wake, the sleep still ends soon.
	return s.conn.SetWriteDeadline(time.Now().Add(s.roundTrip/topUps)) == nil
}

func (s *socket) Wake(d Direction) {
	// These fail only once the socket is closed, when nobody sleeps.
	if d == In {
		_ = s.conn.SetReadDeadline(LongAgo)
	} else {
		_ = s.conn.SetWriteDeadline(LongAgo)
	}
}

func (s *socket) Close(bool) error { return s.conn.Close() }
