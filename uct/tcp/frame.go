package tcp

import (
	"encoding/binary"

	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/softrma"
)

// After the handshake a connection carries frames: a length of three bytes,
// little-endian, a type of one, and that many bytes. Types below uct.NumAmIDs
// are active messages.
type frameType uint8

const (
	frameAccess    frameType = uct.NumAmIDs + iota // a message of package softrma
	frameHeartbeat                                 // empty
	frameGoodbye                                   // how many of the frames above were received:8
	frameGreeting                                  // the first frame after Attach
)

const (
	frameHeaderSize = 4
	goodbyeSize     = 8

	// maxMessage limits an active message, which arrives in one piece.
	maxMessage = 256 << 10
	// maxAccess is the size of the pieces of a put or get. What a full socket
	// leaves of one piece is copied, so this also bounds the outbox.
	maxAccess = 1<<20 + softrma.PutOverhead
)

func putFrameHeader(b []byte, t frameType, length int) {
	binary.LittleEndian.PutUint32(b, uint32(t)<<24|uint32(length))
}

func frameHeader(b []byte) (t frameType, length int) {
	word := binary.LittleEndian.Uint32(b)
	return frameType(word >> 24), int(word & (1<<24 - 1))
}

// allows reports whether a frame of this type may have the length.
func (t frameType) allows(length int) bool {
	switch t {
	case frameAccess:
		return length <= maxAccess
	case frameHeartbeat:
		return length == 0
	case frameGreeting:
		return length == greetingSize
	case frameGoodbye:
		return length == goodbyeSize
	}
	return t < uct.NumAmIDs && length <= maxMessage
}
