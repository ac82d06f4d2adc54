package bench

import (
	"encoding/binary"
	"fmt"
	"math"
	"math/bits"
	"os"

	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/uct"
)

// A role is a process's part in a test.
type role uint8

const (
	server role = iota
	client
	// loopback is its own peer.
	loopback
)

func (r role) peer() role {
	switch r {
	case server:
		return client
	case client:
		return server
	}
	return loopback
}

// A slot is the memory of one operation. A plain run has a single slot.
type slot struct {
	// local is the message that is sent, or where a get or a fetch lands. pieces
	// is the same for the layouts that take a list.
	local   []byte
	pieces  [][]byte
	last    *byte // of the last piece
	iov     []uct.IOV
	payload []byte // local, less a short message's header
	flag    *byte  // what a ping-pong watches
	// exposed is what the peer sends to or reads, at offset in its area. The
	// peer's slot is at the same offset.
	exposed []byte
	offset  uint64
	// With a list of buffers, a UCP test gathers pieces into local, and scatters landing
	// to targets. Otherwise landing is exposed, and there are no targets.
	landing []byte
	targets [][]byte
	// word is an atomic's operand, or a short message's header less its number.
	word    uint64
	compare uint64
	// arrived says that an active message was copied to exposed.
	arrived bool
}

// header returns that of the short message with the given number.
func (s *slot) header(number uint64) uint64 { return s.word | number&0xff }

func (s *slot) gather() {
	rest := s.local
	for _, piece := range s.pieces {
		rest = rest[copy(rest, piece):]
	}
}

func (s *slot) scatter(message []byte) {
	for _, piece := range s.targets {
		message = message[copy(piece, message):]
	}
}

// A slotRing is a power of two long.
type slotRing []slot

// of returns the slot of a round's operation. They are numbered from 1.
func (r slotRing) of(number uint64) *slot { return &r[(number-1)&uint64(len(r)-1)] }

// buffers are the two areas of one side, cut into slots.
type buffers struct {
	slots slotRing

	params         *Params
	role           role
	local, exposed []byte
	pitch          int    // from one slot to the next
	round          uint64 // counts prepare
	scratch        []byte // for checks
	staging        []byte // for gathering and scattering
}

const (
	cacheLine = 64
	// A checked run has as many slots as fit checkedArea, which leaves most of
	// the usual limit on locked memory to the transport.
	checkedArea = 1 << 20
	maxSlots    = 1024
)

// newBuffers plans the slots. They have no memory until attach.
func newBuffers(p *Params, r role) (*buffers, error) {
	b := &buffers{params: p, role: r}
	last := len(p.Sizes) - 1
	extent := max(1, p.Size(), max(b.stride(), b.targetStride())*last+p.Sizes[last])
	b.pitch = (extent + cacheLine - 1) &^ (cacheLine - 1)
	slots := 1
	if p.Verify {
		fit := min(max(checkedArea/b.pitch, min(p.Window(), 2)), maxSlots)
		slots = 1 << (bits.Len(uint(fit)) - 1)
	}
	b.slots = make([]slot, slots)
	var err error
	if p.Verify {
		b.scratch, err = fromHeap(2 * b.pitch)
	}
	if err == nil && (p.Layout.gathers() || p.Layout.scatters()) {
		b.staging, err = fromHeap(2 * b.areaSize())
	}
	return b, err
}

// fromHeap is make, but a shortage is an error. It takes the pages at once, so that the
// next call sees them gone.
func fromHeap(size int) ([]byte, error) {
	if err := mem.CheckRoom(size); err != nil {
		return nil, fmt.Errorf("allocate %d bytes: %w", size, err)
	}
	b := make([]byte, size)
	for at := 0; at < size; at += os.Getpagesize() {
		b[at] = 0
	}
	return b, nil
}

func (b *buffers) targetStride() int {
	if b.params.Layout.scatters() {
		return b.params.Stride
	}
	return 0
}

func (b *buffers) stride() int {
	if b.params.Layout.scattered() {
		return b.params.Stride
	}
	return 0
}

// areaSize returns the size of each of the two areas.
func (b *buffers) areaSize() int { return len(b.slots) * b.pitch }

func (b *buffers) attach(local, exposed []byte) {
	b.local, b.exposed = local, exposed
	// Pages that were never written all share one frame, which flatters a copy.
	fill(local, 0)
	fill(exposed, 0)
	size := b.params.Size()
	for i := range b.slots {
		at := i * b.pitch
		b.slots[i] = slot{
			local: local[at : at+size], pieces: b.cut(local[at:]),
			exposed: exposed[at : at+size], offset: uint64(at),
		}
		b.slots[i].landing = b.slots[i].exposed
		if b.params.Layout.gathers() {
			b.slots[i].local = b.staging[2*at:][:size]
		}
		if b.params.Layout.scatters() {
			b.slots[i].landing, b.slots[i].targets = b.staging[2*at+b.pitch:][:size], b.cutBy(exposed[at:], b.targetStride())
		}
		if b.params.Test.op == opPut {
			b.slots[i].last = lastByte(b.slots[i].pieces)
		}
	}
}

// cut returns the pieces of the message that starts memory.
func (b *buffers) cut(memory []byte) [][]byte { return b.cutBy(memory, b.stride()) }

func (b *buffers) cutBy(memory []byte, stride int) [][]byte {
	pieces := make([][]byte, len(b.params.Sizes))
	at := 0
	for i, size := range b.params.Sizes {
		pieces[i] = memory[at : at+size]
		at += max(size, stride)
	}
	return pieces
}

// flag returns the byte of an exposed slot that a ping-pong of puts or atomics
// watches. It holds the number of the last operation to arrive.
func (b *buffers) flag(exposed []byte) *byte {
	if b.params.Test.op == opPut {
		return &exposed[b.params.Size()-1]
	}
	return &exposed[0]
}

// watched returns the exposed byte that an idle target reads. The race detector
// would object to that on Go's heap.
func (b *buffers) watched(at int) *byte {
	if b.params.GoMemory {
		return new(byte)
	}
	return &b.exposed[at]
}

// prepare readies the buffers for a round of n operations.
func (b *buffers) prepare(n uint64) {
	b.round++
	if b.params.Verify {
		b.prepareChecked(int(n))
		return
	}
	s := &b.slots[0]
	if b.params.Test.op.isAtomic() {
		clear(s.exposed)
	}
	if b.params.Test.shape == pingPong && b.params.Test.op.access() != 0 {
		*b.flag(s.exposed) = 0
		if b.params.Test.op == opAdd {
			s.word = 1
		}
	}
}

// loadWord reads a word of 4 or 8 bytes.
func loadWord(b []byte) uint64 {
	var word [8]byte
	copy(word[:], b)
	return binary.LittleEndian.Uint64(word[:])
}

func storeWord(b []byte, v uint64) {
	var word [8]byte
	binary.LittleEndian.PutUint64(word[:], v)
	copy(b, word[:])
}

// longestRound returns the most operations that a round may have.
func (b *buffers) longestRound() uint64 {
	if b.params.Verify {
		return uint64(len(b.slots))
	}
	return math.MaxInt64
}
