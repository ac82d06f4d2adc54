package mlx5sim

import (
	"encoding/binary"
	"math/bits"
	"sync/atomic"

	"github.com/gouct/gouct/internal/mem"
)

const (
	logPageSize = 12
	pageSize    = 1 << logPageSize
)

// be is the byte order of everything that the device reads and writes.
var be = binary.BigEndian

// bus is an address space that the device can reach.
type bus interface {
	// At returns at most n bytes from addr on, and none if addr is not mapped.
	At(addr uint64, n int) []byte
}

// processMemory is this process's own address space.
type processMemory struct{}

func (processMemory) At(addr uint64, n int) []byte { return mem.At(addr, n) }

// deviceMemory is the adapter's own memory.
type deviceMemory []byte

func (m deviceMemory) At(addr uint64, n int) []byte {
	if addr >= uint64(len(m)) {
		return nil
	}
	return m[addr:min(addr+uint64(n), uint64(len(m)))]
}

// region is a run of bytes on a bus, laid over a list of pages or, with logPage
// 0, contiguous.
type region struct {
	bus     bus
	pages   []uint64
	logPage uint8
	offset  uint64 // of the first byte, from the start of the first page
	size    uint64
}

// pageList decodes n big-endian page addresses, whose low bits are permissions.
func pageList(b []byte, n int) []uint64 {
	pages := make([]uint64, n)
	for i := range pages {
		pages[i] = be.Uint64(b[8*i:])
	}
	return pages
}

func (r *region) contains(off, n uint64) bool { return off <= r.size && n <= r.size-off }

func (r region) slice(off, size uint64) region {
	r.offset += off
	r.size = size
	return r
}

// at returns the contiguous part of the n bytes at off.
func (r *region) at(off uint64, n int) []byte {
	off += r.offset
	if r.logPage == 0 {
		return r.bus.At(off, n)
	}
	page, within := off>>r.logPage, off&(1<<r.logPage-1)
	if page >= uint64(len(r.pages)) || r.pages[page] < pageSize {
		return nil
	}
	return r.bus.At(r.pages[page]&^(pageSize-1)+within, int(min(uint64(n), 1<<r.logPage-within)))
}

// each visits the n bytes at off piece by piece, and reports whether all of
// them are mapped.
func (r *region) each(off uint64, n int, visit func(piece []byte)) bool {
	for n > 0 {
		piece := r.at(off, n)
		if len(piece) == 0 {
			return false
		}
		visit(piece)
		off, n = off+uint64(len(piece)), n-len(piece)
	}
	return true
}

func (r *region) read(dst []byte, off uint64) bool {
	return r.each(off, len(dst), func(piece []byte) { dst = dst[dmaCopy(dst, piece):] })
}

func (r *region) write(off uint64, src []byte) bool {
	return r.each(off, len(src), func(piece []byte) { src = src[dmaCopy(piece, src):] })
}

// publish writes a queue entry so that its last word, which holds the owner
// bit, becomes visible last.
func (r *region) publish(off uint64, entry []byte) {
	body := len(entry) - 4
	r.write(off, entry[:body])
	if last := r.at(off+uint64(body), 4); len(last) == 4 {
		wordAt(last).store(be.Uint32(entry[body:]))
	}
}

// word is a big-endian counter that software and the device share.
type word struct{ p *uint32 }

func wordAt(b []byte) word { return word{mem.Uint32(b)} }

func (w word) load() uint32   { return bits.ReverseBytes32(atomic.LoadUint32(w.p)) }
func (w word) store(v uint32) { atomic.StoreUint32(w.p, bits.ReverseBytes32(v)) }

func (w word) swap(v uint32) uint32 {
	return bits.ReverseBytes32(atomic.SwapUint32(w.p, bits.ReverseBytes32(v)))
}

// iovec is a message's bytes, wherever they lie.
type iovec struct {
	pieces   [][]byte
	size     int
	unpinned bool // some piece may be unmapped at any time after this pass
}

func (v *iovec) reset() *iovec {
	*v = iovec{pieces: v.pieces[:0]}
	return v
}

// head makes v the first n bytes of all.
func (v *iovec) head(all *iovec, n int) *iovec {
	v.reset()
	for i := 0; v.size < n; i++ {
		v.add(all.pieces[i][:min(len(all.pieces[i]), n-v.size)])
	}
	return v
}

func (v *iovec) add(piece []byte) {
	v.pieces = append(v.pieces, piece)
	v.size += len(piece)
}

// skip removes the first n bytes.
func (v *iovec) skip(n int) {
	v.size -= n
	for i := 0; n > 0; i++ {
		cut := min(n, len(v.pieces[i]))
		v.pieces[i], n = v.pieces[i][cut:], n-cut
	}
}

// read copies the first bytes of v to dst.
func (v *iovec) read(dst []byte) {
	for _, piece := range v.pieces {
		dst = dst[dmaCopy(dst, piece):]
	}
}

// write copies src to the start of v.
func (v *iovec) write(src []byte) {
	for _, piece := range v.pieces {
		src = src[place(piece, src):]
	}
}

// fill copies src, which must fit, to the start of v.
func (v *iovec) fill(src *iovec) {
	var room []byte
	next := 0
	for _, piece := range src.pieces {
		for len(piece) > 0 {
			for ; len(room) == 0; next++ {
				room = v.pieces[next]
			}
			n := place(room, piece)
			room, piece = room[n:], piece[n:]
		}
	}
}

// place copies as a card writes: the last aligned word arrives after all the
// rest, so that software may poll a message's last byte.
func place(dst, src []byte) int {
	n := min(len(dst), len(src))
	tail := int((mem.Addr(dst)+uint64(n)-1)%8) + 1
	if n <= tail {
		return dmaCopy(dst, src)
	}
	dmaCopy(dst[:n-tail], src)
	var barrier atomic.Uint32
	barrier.Add(1)
	dmaCopy(dst[n-tail:n], src[n-tail:])
	return n
}
