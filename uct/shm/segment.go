//go:build linux

package shm

import (
	"os"

	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/mem"
)

// A side is one end of a channel. The dialer is an endpoint, and sends messages
// and requests. The acceptor is an interface, and sends only replies.
type side int

const (
	dialer side = iota
	acceptor
)

func (s side) other() side { return 1 - s }

// A segment is the memory of one channel: each side's control words, and the ring
// that each side writes. The dialer's ring starts in the first page, which is
// all that a quiet channel keeps.
type segment []byte

const (
	// lineSize keeps apart words that different cores write. Some processors
	// fetch cache lines in pairs.
	lineSize    = 128
	controlSize = 2 * 3 * lineSize
	largestPage = 64 << 10
	halfSegment = (controlSize + ringBytes + largestPage - 1) &^ (largestPage - 1)
	segmentSize = 2 * halfSegment
)

// A control is one of the words that each side has.
type control int

const (
	// readPosition is how far the side has read the other's ring.
	readPosition control = 0
	// parked says what the side wants its bell rung for. The ringer clears it.
	parked control = lineSize
	// announcement is a recent position in the side's own ring: see burst.go.
	announcement control = 2 * lineSize
	// unfenced is set while the side sends without barriers.
	unfenced control = lineSize + wordSize
	// writing, of the dialer, is the digest of the region that it is writing to
	// with process_vm_writev.
	writing control = lineSize + 2*wordSize
	// gone, of the acceptor, says that it has closed, and forbids all further access to
	// its memory.
	gone control = lineSize + 3*wordSize
	// forcesBarriers lets the other side send without barriers.
	forcesBarriers control = lineSize + 4*wordSize
)

// The bits of parked.
const (
	wantsFrames = 1 << iota
	wantsRoom
)

func (s segment) word(of side, c control) *uint64 { return mem.Uint64(s[int(of)*3*lineSize+int(c):]) }

func (s segment) cursor(writer side) cursor {
	return cursor{
		data:   (*[ringBytes]byte)(s[max(controlSize, int(writer)*halfSegment):]),
		readAt: s.word(writer.other(), readPosition),
	}
}

// discard gives the pages of a drained ring back to the system.
func (s segment) discard(writer side) {
	pages := s[max(os.Getpagesize(), int(writer)*halfSegment) : int(writer+1)*halfSegment]
	_ = unix.Madvise(pages, unix.MADV_REMOVE) // if it fails, they merely stay
}
