package tagmatch

import (
	"math/bits"
	"math/rand/v2"
)

// An index is a hash table of entries by their key: tag and mask. A look-up reads
// one cache line of it, and hardly ever an entry with another key.
type index[T any] struct {
	keys    int
	buckets []bucket[T] // a power of two long
}

const (
	bucketSize = 7
	// maxLoad is the most keys for each bucket, on average.
	maxLoad = 4
)

// A bucket fills a cache line. What does not fit goes on to the next bucket.
type bucket[T any] struct {
	marks   marks
	entries [bucketSize]*Entry[T]
}

// marks has a byte for each place of a bucket: zero if it is free, or else a set
// top bit and seven bits of its key's hash. The last byte counts the keys that
// have passed the bucket because it was full, and sticks at its maximum.
type marks uint64

const (
	lowBits   marks = 0x0001_0101_0101_0101
	topBits         = lowBits << 7
	onePass   marks = 1 << (8 * bucketSize)
	allPasses       = 0xff * onePass
)

// A placeSet has the top bit set in the bytes of some places.
type placeSet uint64

func (s placeSet) first() uint    { return uint(bits.TrailingZeros64(uint64(s))) / 8 }
func (s placeSet) rest() placeSet { return s & (s - 1) }

func (m marks) free() placeSet { return placeSet(^m & topBits) }
func (m marks) passed() bool   { return m >= onePass }

// like returns the places that are marked with a hash, and rarely another used one.
func (m marks) like(h hash) placeSet {
	x := m ^ h.mark()*lowBits
	return placeSet((x - lowBits) &^ x & topBits)
}

type hash uint64

// multiplier is random so that a peer cannot choose tags that collide.
var multiplier = rand.Uint64() | 1

func hashOf(tag, mask uint64) hash {
	h := (tag ^ bits.RotateLeft64(mask, 17)) * multiplier
	return hash((h ^ h>>32) * 0x9e3779b97f4a7c15)
}

func (h hash) bucket() int { return int(h >> 25) }
func (h hash) mark() marks { return marks(h>>57 | 0x80) }

// probe returns the n'th bucket in which a hash may lie.
func (x *index[T]) probe(h hash, n int) *bucket[T] {
	return &x.buckets[(h.bucket()+n)&(len(x.buckets)-1)]
}

// find returns the link to the entry with a key, or nil.
func (x *index[T]) find(tag, mask uint64) **Entry[T] {
	h := hashOf(tag, mask)
	for n := range x.buckets {
		b := x.probe(h, n)
		for like := b.marks.like(h); like != 0; like = like.rest() {
			if link := &b.entries[like.first()]; (*link).tag == tag && (*link).mask == mask {
				return link
			}
		}
		if !b.marks.passed() {
			break
		}
	}
	return nil
}

// add adds e and returns nil, or returns the entry that has its key already.
func (x *index[T]) add(e *Entry[T]) *Entry[T] {
	if link := x.find(e.tag, e.mask); link != nil {
		return *link
	}
	x.keys++
	if x.keys > maxLoad*len(x.buckets) {
		old := *x
		x.buckets = make([]bucket[T], max(8, 2*len(old.buckets)))
		for e := range old.all {
			x.place(e)
		}
	}
	x.place(e)
	return nil
}

func (x *index[T]) place(e *Entry[T]) {
	for h, n := hashOf(e.tag, e.mask), 0; ; n++ {
		b := x.probe(h, n)
		if free := b.marks.free(); free != 0 {
			i := free.first()
			b.entries[i] = e
			b.marks |= h.mark() << (8 * i)
			return
		}
		if b.marks < allPasses {
			b.marks += onePass
		}
	}
}

// remove removes e, which must be in the index.
func (x *index[T]) remove(e *Entry[T]) {
	x.keys--
	for h, n := hashOf(e.tag, e.mask), 0; ; n++ {
		b := x.probe(h, n)
		for like := b.marks.like(h); like != 0; like = like.rest() {
			if i := like.first(); b.entries[i] == e {
				b.entries[i] = nil
				b.marks &^= 0xff << (8 * i)
				return
			}
		}
		if b.marks < allPasses {
			b.marks -= onePass
		}
	}
}

func (x *index[T]) all(yield func(*Entry[T]) bool) {
	for i := range x.buckets {
		for _, e := range &x.buckets[i].entries {
			if e != nil && !yield(e) {
				return
			}
		}
	}
}
