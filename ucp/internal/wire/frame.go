// Package wire has the formats that the two ends of a connection exchange: the notes
// of the handshake, and the frames that follow it. All numbers are little-endian.
package wire

import (
	"encoding/binary"
	"fmt"

	"github.com/gouct/gouct/ucs"
)

// A Type says what a frame is for, and so which fields it has.
type Type uint8

// The types of frame. An ID is chosen by the side that starts an operation, and is
// never used again.
const (
	// Stream carries bytes of the stream. If it is Padded, a Key other than zero is a Credit for the stream.
	Stream Type = iota + 1
	// StreamEnd says that no more of them follow.
	StreamEnd
	// Message starts message ID of Size bytes on channel Code. Key is its tag or its
	// handler. It carries the first bytes, unless it is flagged Announce.
	Message
	// Fragment carries more bytes of message ID, from Offset.
	Fragment
	// Commit lets the receiver keep message ID, after the answer Filled.
	Commit
	// Withdraw says that the sender has given up message or call ID.
	Withdraw
	// Answer gives status Code for the receiver's own operation ID. Key is the result of
	// an atomic, or the length of a reply. The payload continues that of earlier answers.
	Answer
	// Credit lets the receiver send on channel Code until its charges total Key.
	Credit
	// AskCredit says that the sender of the stream is waiting for Credit.
	AskCredit
	// Open asks for the length of memory Key, which the answer has as its Key, and for its
	// access, which is the answer's payload. With Code 1 the sender would like to map it.
	Open
	// Get asks for Size bytes of memory Key, from Offset.
	Get
	// Put carries bytes for memory Key, at Offset. It is answered unless ID is zero.
	Put
	// Atomic applies operation Code&0xff to the word of Code>>8 bytes at Offset in
	// memory Key. Size is the operand, and Compare what a compare-and-swap expects.
	Atomic
	// Flush is answered once all earlier puts have landed.
	Flush
	// Revoke says that memory Key has been closed.
	Revoke
	// Goodbye ends the connection. Key is how many bytes the sender has read from the link.
	Goodbye
	// Signal carries a message from one side's rails to the other's.
	Signal
	// Offer asks a Read to pull the next Size bytes of the stream from Offset in loan Key.
	// The answer is Refused, or Proceed and then Filled or Refused. After Filled, whose Key
	// says how many, or at any time before, Commit or Withdraw ends it.
	Offer
	// Relay asks for gets, or with Code 1 for puts, between GPU memories and the sender's
	// relay. The payload lists them, and the answer's has a status for each.
	Relay
	numTypes
)

// Flags qualify a frame.
type Flags uint8

// The flags.
const (
	// Announce marks a Message whose bytes wait for the answer Proceed or Borrow.
	Announce Flags = 1 << iota
	// Sync marks an announcement that only a receive may answer.
	Sync
	// More marks a frame whose payload continues in another, as soon as the link has room.
	More
	// Confirm marks a Goodbye whose sender waits for one in return.
	Confirm
	// Lent marks an announcement whose bytes the receiver may pull from loan ID.
	Lent
	// Borrowed marks a Fragment that follows the answer Borrow. Its sender can withdraw the
	// message until it has sent Commit.
	Borrowed
	// Padded marks a header that takes MaxHeader bytes whatever its type, and so has every field.
	Padded
)

// A Status is the code of an Answer.
type Status uint16

// The statuses.
const (
	OK Status = iota
	// Proceed asks for an announced message, which the receiver is sure to keep.
	Proceed
	// Borrow asks for one that only a waiting receive has room for.
	Borrow
	// Landed says that the first Key bytes of a borrowed message have arrived.
	Landed
	// Pause says that its receive has given up. Proceed or Borrow will start it afresh.
	Pause
	// Filled says that all of it has arrived.
	Filled
	// Mapped answers an Open, as OK does, after the memory's descriptor has been passed.
	Mapped
	// Failed ends a call with its handler's error, whose text is the payload.
	Failed
	NoHandler
	// Refused means that the memory is closed, or does not allow the access.
	Refused
	// Faulted means that the memory could not be touched, as when its file has shrunk.
	Faulted
	Misaligned
	// NoRelay means that the memory's GPU cannot reach the relay.
	NoRelay
)

// OnGPU is set beside the access, in the answer to an Open, for memory that is on a GPU.
const OnGPU = 0x80

// A Channel is a kind of traffic with its own order and its own credit.
type Channel uint16

// The channels.
const (
	StreamChannel Channel = iota
	TagChannel
	ActiveChannel
	CallChannel
	NumChannels
)

// A Frame is the header of a frame, which Length bytes of payload follow. It is
//
//	type:1 flags:1 code:2 length:4
//
// and then as many of the other fields, of 8 bytes each, as its type needs.
type Frame struct {
	Type   Type
	Flags  Flags
	Code   uint16
	Length int

	ID, Key, Size, Offset, Compare uint64
}

// Sizes of a header: of the part that all have, and of a Padded one, which is a cache line.
const (
	MinHeader = 8
	MaxHeader = 64
)

// MaxPayload is the most that one frame carries.
const MaxPayload = 1 << 20

var layouts = [numTypes]struct {
	fields  int
	payload bool
}{
	Stream: {0, true}, Message: {3, true}, Fragment: {4, true}, Commit: {1, false}, Withdraw: {1, false},
	Answer: {2, true}, Credit: {2, false}, Open: {2, false}, Get: {4, false}, Put: {4, true},
	Atomic: {5, false}, Flush: {1, false}, Revoke: {2, false}, Goodbye: {2, false}, Signal: {0, true}, Offer: {4, false},
	Relay: {1, true},
}

// HeaderSize returns the size of a header of this type, with these flags.
func (t Type) HeaderSize(flags Flags) int {
	if t >= numTypes {
		return MinHeader
	}
	if flags&Padded != 0 {
		return MaxHeader
	}
	return MinHeader + 8*layouts[t].fields
}

// Encode writes the header into b, and returns the part that it takes.
func (f *Frame) Encode(b *[MaxHeader]byte) []byte {
	le := binary.LittleEndian
	le.PutUint64(b[0:], uint64(f.Type)|uint64(f.Flags)<<8|uint64(f.Code)<<16|uint64(f.Length)<<32)
	le.PutUint64(b[8:], f.ID)
	le.PutUint64(b[16:], f.Key)
	le.PutUint64(b[24:], f.Size)
	le.PutUint64(b[32:], f.Offset)
	le.PutUint64(b[40:], f.Compare)
	return b[:f.Type.HeaderSize(f.Flags)]
}

// Decode reads the header at the start of b. Fields that its type lacks hold nothing useful.
func (f *Frame) Decode(b *[MaxHeader]byte) error {
	le := binary.LittleEndian
	f.Type, f.Flags, f.Code, f.Length = Type(b[0]), Flags(b[1]), le.Uint16(b[2:]), int(le.Uint32(b[4:]))
	f.ID, f.Key, f.Size, f.Offset, f.Compare = le.Uint64(b[8:]), le.Uint64(b[16:]), le.Uint64(b[24:]), le.Uint64(b[32:]), le.Uint64(b[40:])
	switch {
	case f.Type == 0 || f.Type >= numTypes:
		return Violation("a frame of type %d", f.Type)
	case f.Length > MaxPayload || f.Length > 0 && !layouts[f.Type].payload:
		return Violation("%d bytes in a frame of type %d", f.Length, f.Type)
	}
	return nil
}

// Violation returns the error for something that no correct peer sends.
func Violation(format string, args ...any) error {
	return fmt.Errorf("%w: the peer sent %s", ucs.ErrProtocol, fmt.Sprintf(format, args...))
}
