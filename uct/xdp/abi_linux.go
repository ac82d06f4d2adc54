package xdp

import (
	"os"
	"structs"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/mem"
)

// This file has all of the package's unsafe: rings that the kernel shares, and
// the socket calls that x/sys lacks.

// A ring is one of an AF_XDP socket's four. This side either produces or
// consumes, and head is its own index, which it publishes when it likes.
type ring[E uint64 | unix.XDPDesc] struct {
	head               uint32
	producer, consumer *uint32
	flags              *uint32
	entries            []E
	mapping            []byte
}

// open makes and maps a ring of size entries, a power of two.
func (r *ring[E]) open(fd, option int, size int) error {
	if err := unix.SetsockoptInt(fd, unix.SOL_XDP, option, size); err != nil {
		return os.NewSyscallError("create an AF_XDP ring", err)
	}
	var all unix.XDPMmapOffsets
	length := uint32(unsafe.Sizeof(all))
	_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(fd), unix.SOL_XDP, unix.XDP_MMAP_OFFSETS,
		uintptr(unsafe.Pointer(&all)), uintptr(unsafe.Pointer(&length)), 0)
	if errno != 0 {
		return os.NewSyscallError("locate an AF_XDP ring", errno)
	}
	at, page := all.Rx, int64(unix.XDP_PGOFF_RX_RING)
	switch option {
	case unix.XDP_TX_RING:
		at, page = all.Tx, unix.XDP_PGOFF_TX_RING
	case unix.XDP_UMEM_FILL_RING:
		at, page = all.Fr, unix.XDP_UMEM_PGOFF_FILL_RING
	case unix.XDP_UMEM_COMPLETION_RING:
		at, page = all.Cr, unix.XDP_UMEM_PGOFF_COMPLETION_RING
	}
	var entry E
	b, err := unix.Mmap(fd, page, int(at.Desc)+size*int(unsafe.Sizeof(entry)), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_POPULATE)
	if err != nil {
		return os.NewSyscallError("map an AF_XDP ring", err)
	}
	r.mapping, r.entries = b, unsafe.Slice((*E)(unsafe.Pointer(&b[at.Desc])), size)
	r.producer, r.consumer, r.flags = mem.Uint32(b[at.Producer:]), mem.Uint32(b[at.Consumer:]), mem.Uint32(b[at.Flags:])
	return nil
}

func (r *ring[E]) at(index uint32) *E { return &r.entries[index&uint32(len(r.entries)-1)] }

// next returns the entry at head, and moves on.
func (r *ring[E]) next() *E {
	r.head++
	return r.at(r.head - 1)
}

// For a ring that the kernel produces.

func (r *ring[E]) unread() int { return int(atomic.LoadUint32(r.producer) - r.head) }
func (r *ring[E]) release()    { atomic.StoreUint32(r.consumer, r.head) }

// For a ring that the kernel consumes.

func (r *ring[E]) publish() { atomic.StoreUint32(r.producer, r.head) }
func (r *ring[E]) needsWakeup() bool {
	return atomic.LoadUint32(r.flags)&unix.XDP_RING_NEED_WAKEUP != 0
}

func (r *ring[E]) drained() bool {
	return atomic.LoadUint32(r.consumer) == atomic.LoadUint32(r.producer)
}

func (r *ring[E]) close() error {
	if r.mapping == nil {
		return nil
	}
	return os.NewSyscallError("munmap", unix.Munmap(r.mapping))
}

// registerFrames gives the kernel the memory that all of a queue's sockets use.
func registerFrames(fd int, frames []byte, frameSize int) error {
	reg := unix.XDPUmemReg{Addr: mem.Addr(frames), Len: uint64(len(frames)), Size: uint32(frameSize)}
	_, _, errno := unix.Syscall6(unix.SYS_SETSOCKOPT, uintptr(fd), unix.SOL_XDP, unix.XDP_UMEM_REG,
		uintptr(unsafe.Pointer(&reg)), unsafe.Sizeof(reg), 0)
	if errno != 0 {
		return errno
	}
	return nil
}

// kick makes an empty sendto or recvfrom, which has the kernel look at the rings.
// It does not block, so the scheduler need not know.
func kick(call uintptr, fd int) unix.Errno {
	_, _, errno := unix.RawSyscall6(call, uintptr(fd), 0, 0, unix.MSG_DONTWAIT, 0, 0)
	return errno
}

// receiveChannels asks the driver, through any socket, how many queues receive.
func receiveChannels(fd int, name string) (int, error) {
	// struct ethtool_channels, from linux/ethtool.h.
	channels := struct {
		_                     structs.HostLayout
		command               uint32
		_                     [4]uint32 // the maxima
		receive, _, _, shared uint32
	}{command: unix.ETHTOOL_GCHANNELS}
	// struct ifreq, from linux/if.h.
	request := struct {
		_    structs.HostLayout
		name [unix.IFNAMSIZ]byte
		data unsafe.Pointer
		_    [16]byte
	}{data: unsafe.Pointer(&channels)}
	copy(request.name[:unix.IFNAMSIZ-1], name)
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), unix.SIOCETHTOOL, uintptr(unsafe.Pointer(&request))); errno != 0 {
		return 0, errno
	}
	return int(channels.receive + channels.shared), nil
}
