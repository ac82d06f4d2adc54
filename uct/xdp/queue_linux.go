package xdp

import (
	"errors"
	"fmt"
	"math/bits"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// receiveRing is how many frames one link may hold on one queue.
	receiveRing = 256
	// reserveFrames are left for a queue when every link holds its most. In
	// zero-copy mode they also carry the traffic that is passed to the kernel.
	reserveFrames = 256
	sendRing      = 256
)

func receiveFrames(slots int) int { return slots*receiveRing + reserveFrames }

// A socket is an AF_XDP socket, or zero.
type socket struct {
	fd   int
	made bool
}

func (s *socket) create() (err error) {
	s.fd, err = unix.Socket(unix.AF_XDP, unix.SOCK_RAW|unix.SOCK_CLOEXEC, 0)
	if errors.Is(err, unix.EAFNOSUPPORT) {
		return fmt.Errorf("the kernel has no AF_XDP (CONFIG_XDP_SOCKETS): %w", errors.ErrUnsupported)
	}
	s.made = err == nil
	return os.NewSyscallError("create an AF_XDP socket", err)
}

// bindPatience is how long the kernel may take to release a queue. After a
// process has died, it waits some milliseconds for each of its sockets in turn.
const bindPatience = 10 * time.Second

func (s *socket) bind(address unix.SockaddrXDP) error {
	for start := time.Now(); ; time.Sleep(time.Millisecond) {
		err := unix.Bind(s.fd, &address)
		if err == nil {
			return nil
		}
		if !errors.Is(err, unix.EBUSY) {
			return fmt.Errorf("bind an AF_XDP socket to queue %d: %w", address.QueueID, err)
		}
		if time.Since(start) > bindPatience {
			return fmt.Errorf("another AF_XDP socket has queue %d: %w", address.QueueID, err)
		}
	}
}

func (s *socket) close() error {
	if !s.made {
		return nil
	}
	return os.NewSyscallError("close", unix.Close(s.fd))
}

// A queue is one of the interface's. The kernel allows it one fill ring and one
// completion ring, so all links share its frames. Its own socket only sends.
type queue struct {
	socket
	frames    []byte // its share of the device's
	frameSize uint64
	zeroCopy  bool
	inlets    []inlet // by slot

	fillMu sync.Mutex
	fill   ring[uint64]

	sendMu sync.Mutex
	tx     ring[unix.XDPDesc]
	sent   ring[uint64]
	free   []uint64
}

// An inlet is where one slot's frames arrive on one queue. It stays open between
// links, since frames that the kernel put in a closing socket would be lost.
type inlet struct {
	socket
	queue *queue
	rx    ring[unix.XDPDesc]
	taken uint32 // frames before rx.head that are not back in the fill ring
}

// open opens the device's queue of the given index. It may leave sockets
// to close when it fails.
func (q *queue) open(d *device, index int) error {
	share := len(d.frames) / len(d.queues)
	q.frames, q.frameSize = d.frames[index*share:][:share], uint64(d.frameSize)
	if err := q.create(); err != nil {
		return err
	}
	// For every queue that could use a frame, the kernel keeps a record of it. So each
	// registers only its own.
	if err := registerFrames(q.fd, q.frames, d.frameSize); err != nil {
		return lockError(len(d.frames), err)
	}
	// Left to choose, the kernel tries zero-copy first.
	address := unix.SockaddrXDP{Ifindex: uint32(d.Index), QueueID: uint32(index), Flags: unix.XDP_USE_NEED_WAKEUP}
	if !d.program.native {
		address.Flags |= unix.XDP_COPY
	}
	if err := q.openRings(d.slots); err != nil {
		return err
	}
	if err := q.bind(address); err != nil {
		return err
	}
	options, err := unix.GetsockoptInt(q.fd, unix.SOL_XDP, unix.XDP_OPTIONS)
	if err != nil {
		return os.NewSyscallError("get the AF_XDP options", err)
	}
	q.zeroCopy = options&unix.XDP_OPTIONS_ZEROCOPY != 0

	address.Flags, address.SharedUmemFD = unix.XDP_SHARED_UMEM, uint32(q.fd)
	q.inlets = make([]inlet, d.slots)
	for slot := range q.inlets {
		in := &q.inlets[slot]
		if err := in.open(q, address); err != nil {
			return err
		}
		if err := d.program.sockets.Put(uint32(index*d.slots+slot), uint32(in.fd)); err != nil {
			return bpfError("enter a socket in the map", err)
		}
	}
	return nil
}

func lockError(need int, err error) error {
	var limit unix.Rlimit
	if errors.Is(err, unix.ENOBUFS) && unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) == nil {
		return fmt.Errorf("the frames need %d KiB of locked memory, and this user's limit is %d KiB; "+
			"raise `ulimit -l`, grant CAP_IPC_LOCK, or lower MaxInterfaces or the number of queues (ethtool -L): %w", need>>10, limit.Cur>>10, err)
	}
	return fmt.Errorf("register %d KiB of frames: %w", need>>10, err)
}

func (q *queue) openRings(slots int) error {
	receive := receiveFrames(slots)
	err := errors.Join(
		// The kernel publishes what it has taken late, so leave ample room.
		q.fill.open(q.fd, unix.XDP_UMEM_FILL_RING, 1<<bits.Len(uint(receive))),
		q.sent.open(q.fd, unix.XDP_UMEM_COMPLETION_RING, sendRing),
		q.tx.open(q.fd, unix.XDP_TX_RING, sendRing))
	if err != nil {
		return err
	}
	for n := range receive + sendRing {
		if at := uint64(n) * q.frameSize; n < receive {
			*q.fill.next() = at
		} else {
			q.free = append(q.free, at)
		}
	}
	q.fill.publish()
	return nil
}

func (in *inlet) open(q *queue, address unix.SockaddrXDP) error {
	in.queue = q
	if err := in.create(); err != nil {
		return err
	}
	if err := in.rx.open(in.fd, unix.XDP_RX_RING, receiveRing); err != nil {
		return err
	}
	return in.bind(address)
}

// take returns the next frame, which stays the link's until giveBack.
func (in *inlet) take() []byte {
	d := in.rx.next()
	in.taken++
	return in.queue.frames[d.Addr:][:d.Len]
}

func (in *inlet) giveBack() {
	q := in.queue
	q.fillMu.Lock()
	for ; in.taken > 0; in.taken-- {
		*q.fill.next() = in.rx.at(in.rx.head-in.taken).Addr &^ (q.frameSize - 1)
	}
	q.fill.publish()
	q.fillMu.Unlock()
	in.rx.release()
}

// wakeDriver tells a zero-copy driver that ran out of frames that there are more.
func (q *queue) wakeDriver() {
	if q.fill.needsWakeup() && !q.fill.drained() {
		_ = kick(unix.SYS_RECVFROM, q.inlets[0].fd) // sending finds out if the device has gone
	}
}

// send queues one frame, or returns false if all are on their way.
func (q *queue) send(t *template, qpn uint32, packet []byte) bool {
	q.sendMu.Lock()
	ok := len(q.free) > 0 || q.reclaim()
	if ok {
		last := len(q.free) - 1
		at := q.free[last]
		q.free = q.free[:last]
		*q.tx.next() = unix.XDPDesc{Addr: at, Len: uint32(t.encode(q.frames[at:][:q.frameSize], qpn, packet))}
		q.tx.publish()
	}
	q.sendMu.Unlock()
	return ok
}

// reclaim takes back the frames that have left, and reports whether any had.
func (q *queue) reclaim() bool {
	n := q.sent.unread()
	for range n {
		q.free = append(q.free, *q.sent.next())
	}
	q.sent.release()
	return n > 0
}

// copyBurst is how many frames one call sends in copy mode.
const copyBurst = 32

// start has the kernel send the queued frames, and reports whether it needs
// another call. It returns an error only if the interface has gone.
func (q *queue) start() (again bool, err error) {
	if !q.tx.needsWakeup() {
		return false, nil
	}
	for range sendRing / copyBurst {
		switch errno := kick(unix.SYS_SENDTO, q.fd); errno {
		case 0:
			// Frames that are used again at once are still in the cache.
			q.sendMu.Lock()
			q.reclaim()
			q.sendMu.Unlock()
			return false, nil
		case unix.EAGAIN, unix.EBUSY: // a burst has ended, or the driver is full or has dropped a frame
		case unix.ENXIO:
			return false, fmt.Errorf("the network interface has gone: %w", errno)
		default: // it is down, perhaps not for long
			return true, nil
		}
	}
	return true, nil
}

// closers returns a function to close each of the queue's sockets.
func (q *queue) closers() []func() error {
	all := []func() error{func() error { return errors.Join(q.fill.close(), q.sent.close(), q.tx.close(), q.close()) }}
	for slot := range q.inlets {
		in := &q.inlets[slot]
		all = append(all, func() error { return errors.Join(in.rx.close(), in.close()) })
	}
	return all
}
