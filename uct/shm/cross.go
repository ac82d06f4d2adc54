//go:build linux

package shm

import (
	"bytes"
	"errors"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/softrma"
	"github.com/gouct/gouct/uct"
)

// crossMemory copies to and from a peer's private memory by system call.
//
// The calls take a PID, which may be another process's by the time they run. So
// the peer's token is read after each read and before each write. A write also
// starts with a byte at an address that only the peer is likely to have mapped,
// where in any other process it stops.
type crossMemory struct {
	pid               int // zero if the calls do not work
	token             []byte
	tokenAt, canaryAt uint64
}

const (
	// minCrossWrite is the size from which two system calls beat the ring.
	minCrossWrite = 16 << 10
	// maxCrossCopy bounds one call, and so how long closing a region waits for it.
	maxCrossCopy = 4 << 20
)

// newCrossMemory tries the calls on the process that sent welcome.
func newCrossMemory(pid int, welcome note, l ledger) crossMemory {
	x := crossMemory{pid, l.token(), welcome.LedgerAt, welcome.BellAt + canaryOffset}
	if pid == 0 || !x.isPeer() {
		return crossMemory{}
	}
	return x
}

// A batch is the local side of one call: a place for the canary, and then the user's.
type batch struct {
	local  [1 + softrma.MaxIOV]unix.Iovec
	count  int
	length int // of the user's buffers
}

func (b *batch) add(buf []byte) {
	b.local[b.count] = unix.Iovec{Base: &buf[0], Len: uint64(len(buf))}
	b.count++
}

// inBatches calls move with each run of at most maxCrossCopy bytes of iov, for as
// long as it succeeds.
func inBatches(iov []uct.IOV, address uint64, move func(b batch, address uint64) bool) bool {
	b := batch{count: 1}
	for _, v := range iov {
		for rest := v.Buf; len(rest) > 0; {
			if b.length == maxCrossCopy {
				if !move(b, address) {
					return false
				}
				b, address = batch{count: 1}, address+maxCrossCopy
			}
			n := min(len(rest), maxCrossCopy-b.length)
			b.add(rest[:n])
			b.length, rest = b.length+n, rest[n:]
		}
	}
	return move(b, address)
}

// settle reports whether a call moved all that it should.
func (x *crossMemory) settle(moved, want int, err error) bool {
	if errors.Is(err, unix.EPERM) || errors.Is(err, unix.ENOSYS) {
		x.pid = 0
	}
	return err == nil && moved == want
}

// isPeer reports whether the PID is still the peer's.
func (x *crossMemory) isPeer() bool {
	var token [tokenSize]byte
	local, remote := []unix.Iovec{{Base: &token[0], Len: tokenSize}}, []unix.RemoteIovec{{Base: uintptr(x.tokenAt), Len: tokenSize}}
	n, err := unix.ProcessVMReadv(x.pid, local, remote, 0)
	return x.settle(n, tokenSize, err) && bytes.Equal(token[:], x.token)
}

func (x *crossMemory) read(iov []uct.IOV, address uint64) bool {
	return inBatches(iov, address, func(b batch, address uint64) bool {
		n, err := unix.ProcessVMReadv(x.pid, b.local[1:b.count], []unix.RemoteIovec{{Base: uintptr(address), Len: b.length}}, 0)
		return x.settle(n, b.length, err)
	}) && x.isPeer()
}

var canary byte

// crossGet reports whether it read all of iov while the region was open.
func (ep *endpoint) crossGet(iov []uct.IOV, key *uct.RemoteKey, offset uint64) bool {
	p := ep.peer
	return ep.mayCross(key) && p.cross.read(iov, regionOf(key).key.address()+offset) && p.ledger.vouchesFor(key)
}

// crossPut reports whether it wrote all of iov. It announces each write before it
// looks in the ledger, and the owner of a region does the reverse to close it.
func (ep *endpoint) crossPut(iov []uct.IOV, key *uct.RemoteKey, offset uint64) bool {
	if uct.TotalLen(iov) < minCrossWrite || !ep.mayCross(key) {
		return false
	}
	region, x := regionOf(key), &ep.peer.cross
	atomic.StoreUint64(ep.own(writing), region.digest)
	defer atomic.StoreUint64(ep.own(writing), 0)
	return inBatches(iov, region.key.address()+offset, func(b batch, address uint64) bool {
		if !ep.peer.ledger.vouchesFor(key) || atomic.LoadUint64(ep.connection.segment.word(acceptor, gone)) != 0 || !x.isPeer() {
			return false
		}
		b.local[0] = unix.Iovec{Base: &canary, Len: 1}
		remote := []unix.RemoteIovec{{Base: uintptr(x.canaryAt), Len: 1}, {Base: uintptr(address), Len: b.length}}
		n, err := unix.ProcessVMWritev(x.pid, b.local[:b.count], remote, 0)
		return x.settle(n, 1+b.length, err)
	})
}

// mayCross reports whether a system call can serve key now. None overtakes what
// went through the ring.
func (ep *endpoint) mayCross(key *uct.RemoteKey) bool {
	return ep.peer.cross.pid != 0 && ep.link.Idle() && !regionOf(key).key.mappable() && ep.peer.ledger.vouchesFor(key)
}
