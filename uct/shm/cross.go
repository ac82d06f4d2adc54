//go:build linux

package shm

import (
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/cpu/atomics"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/driver"
	"github.com/gouct/gouct/uct/internal/softrma"
)

// crossMemory copies to and from a peer's private memory by system call.
//
// The calls take a PID, which may be another process's by the time they run. So
// each read also fetches the peer's token. Each write is made only while the
// peer's socket is open, and starts with a byte at an address that only the peer
// is likely to have mapped, where in any other process it stops.
type crossMemory struct {
	pid               int // zero if the calls do not work
	token, fetched    [tokenSize]byte
	tokenAt, canaryAt uint64
}

const (
	// minCrossWrite is the size from which a system call beats the ring.
	minCrossWrite = 128 << 10
	// maxCrossCopy bounds one call, and so how long the garbage collector or the
	// closing of a region waits for it.
	maxCrossCopy = 1 << 20
)

var canary [1]byte

// newCrossMemory tries the calls on the process that sent welcome.
func newCrossMemory(pid int, welcome note, l ledger) crossMemory {
	x := crossMemory{pid: pid, token: [tokenSize]byte(l.token()), tokenAt: welcome.LedgerAt, canaryAt: welcome.BellAt + canaryOffset}
	if pid == 0 || !x.read(nil, 0) {
		return crossMemory{}
	}
	return x
}

// A batch is what one call moves: the token or the canary, and then the user's data.
type batch struct {
	local   [1 + softrma.MaxIOV]unix.Iovec
	buffers int // of the user's
	address uint64
	length  int
}

// inBatches calls move with each run of at most maxCrossCopy bytes of iov, for as
// long as it succeeds.
func inBatches(iov []uct.IOV, address uint64, move func(batch) bool) bool {
	b := batch{address: address}
	for _, v := range iov {
		for rest := v.Buf; len(rest) > 0; {
			if b.length == maxCrossCopy {
				if !move(b) {
					return false
				}
				b = batch{address: b.address + maxCrossCopy}
			}
			n := min(len(rest), maxCrossCopy-b.length)
			b.buffers++
			b.local[b.buffers] = unix.Iovec{Base: &rest[0], Len: uint64(n)}
			b.length, rest = b.length+n, rest[n:]
		}
	}
	return move(b)
}

// call reports whether it moved first, which is at firstAt in the peer, and all of b.
// It is a raw call, being only a copy: otherwise the runtime would hand the
// processor to another thread each time.
func (x *crossMemory) call(trap uintptr, first []byte, firstAt uint64, b *batch) bool {
	b.local[0] = unix.Iovec{Base: &first[0], Len: uint64(len(first))}
	remote := [...]unix.RemoteIovec{{Base: uintptr(firstAt), Len: len(first)}, {Base: uintptr(b.address), Len: b.length}}
	moved, _, errno := unix.RawSyscall6(trap, uintptr(x.pid),
		uintptr(unsafe.Pointer(&b.local)), uintptr(1+b.buffers), uintptr(unsafe.Pointer(&remote)), uintptr(len(remote)), 0)
	if errno == unix.EPERM || errno == unix.ENOSYS {
		x.pid = 0
	}
	return errno == 0 && int(moved) == len(first)+b.length
}

func (x *crossMemory) read(iov []uct.IOV, address uint64) bool {
	return inBatches(iov, address, func(b batch) bool {
		return x.call(unix.SYS_PROCESS_VM_READV, x.fetched[:], x.tokenAt, &b) && x.fetched == x.token
	})
}

// crossGet reports whether it read all of iov while the region was open.
func (ep *endpoint) crossGet(iov []uct.IOV, key *uct.RemoteKey, offset uint64) bool {
	p := ep.peer
	return ep.mayCross(key) && p.cross.read(iov, packedOf(key).address()+offset) && p.ledger.vouchesFor(key)
}

// crossPut reports whether it wrote all of iov. It announces its writes before it
// looks in the ledger, and the owner of a region does the reverse to close it.
func (ep *endpoint) crossPut(iov []uct.IOV, key *uct.RemoteKey, offset uint64) bool {
	if uct.TotalLen(iov) < minCrossWrite || !ep.mayCross(key) {
		return false
	}
	x, conn := &ep.peer.cross, ep.connection
	atomics.StoreFenced(ep.own(writing), driver.KeyOf(key).Binding.Digest)
	defer atomics.StoreFenced(ep.own(writing), 0)
	return inBatches(iov, packedOf(key).address()+offset, func(b batch) bool {
		return ep.peer.ledger.vouchesFor(key) && !ep.dismissed() && !hungUp(conn.fd) &&
			x.call(unix.SYS_PROCESS_VM_WRITEV, canary[:], x.canaryAt, &b)
	})
}

// mayCross reports whether a system call can serve key now. None overtakes what
// went through the ring.
func (ep *endpoint) mayCross(key *uct.RemoteKey) bool {
	return ep.peer.cross.pid != 0 && ep.link.Idle() && !packedOf(key).mappable() && ep.peer.ledger.vouchesFor(key)
}
