package softrma

import (
	"encoding/binary"
	"fmt"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// A message starts with its kind. Numbers are little-endian.
//
//	put      kind:1 0:3           key:12 offset:8  bytes...
//	get      kind:1 0:3           key:12 offset:8  length:8
//	atomic   kind:1 op:1 size:1 0 key:12 offset:8  value:8 compare:8
//	fetch    as atomic
//	flush    kind:1
//	reply    kind:1 bytes...
//	refusal  kind:1 why:1
//
// The target serves requests in order, so replies need no names: their bytes
// belong to the oldest get, fetch or flush that is unanswered. A get may take
// many replies, and that of a flush is empty. A refusal is the target's last
// word.
type kind uint8

const (
	kindPut kind = iota + 1
	kindGet
	kindAtomic
	kindFetch
	kindFlush
	kindReply
	kindRefusal
)

const (
	keyOffset  = 4
	placeSize  = keyOffset + KeySize + 8
	getSize    = placeSize + 8
	atomicSize = placeSize + 16

	// PutOverhead is what a put's message holds besides its bytes.
	PutOverhead = placeSize
	// MaxHeader is the longest header, and the least that a Channel must carry.
	MaxHeader = atomicSize
)

// A header is the start of a request.
type header [MaxHeader]byte

func (h *header) place(k kind, key Key, offset uint64) []byte {
	h[0] = byte(k)
	key.put(h[keyOffset:])
	binary.LittleEndian.PutUint64(h[keyOffset+KeySize:], offset)
	return h[:placeSize]
}

func (h *header) get(key Key, offset uint64, length int) []byte {
	return binary.LittleEndian.AppendUint64(h.place(kindGet, key, offset), uint64(length))
}

func (h *header) atomic(k kind, a uct.Atomic, key Key, offset uint64) []byte {
	h[1], h[2] = byte(a.Op), a.Size
	b := binary.LittleEndian.AppendUint64(h.place(k, key, offset), a.Value)
	return binary.LittleEndian.AppendUint64(b, a.Compare)
}

func (h *header) bare(k kind) []byte {
	h[0] = byte(k)
	return h[:1]
}

func spanAt(request []byte, length uint64) span {
	return span{keyAt(request[keyOffset:]), binary.LittleEndian.Uint64(request[keyOffset+KeySize:]), length}
}

func getAt(request []byte) span {
	return spanAt(request, binary.LittleEndian.Uint64(request[placeSize:]))
}

func atomicAt(request []byte) (a uct.Atomic, valid bool) {
	a = uct.Atomic{
		Op:      uct.AtomicOp(request[1]),
		Size:    request[2],
		Value:   binary.LittleEndian.Uint64(request[placeSize:]),
		Compare: binary.LittleEndian.Uint64(request[placeSize+8:]),
	}
	return a, a.Op < uct.NumAtomicOps && (a.Size == 4 || a.Size == 8)
}

func violation(format string, args ...any) error {
	return fmt.Errorf("%w: the peer sent %s", ucs.ErrProtocol, fmt.Sprintf(format, args...))
}
