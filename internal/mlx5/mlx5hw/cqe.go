package mlx5hw

import (
	"encoding/binary"
	"fmt"
	"math/bits"
	"unsafe"

	"github.com/gouct/gouct/internal/rdma/tmh"
)

// CQESize is the size of a CQE. In a queue of 128-byte entries it is the second
// half of each.
const CQESize = 64

// A CQE is a completion queue entry.
type CQE [CQESize]byte

// A Kind is what a CQE completes.
type Kind uint8

// The kinds of CQE.
const (
	KindSent           Kind = 0
	KindWriteImm       Kind = 1
	KindReceived       Kind = 2
	KindReceivedImm    Kind = 3
	KindReceivedRevoke Kind = 4 // by a send with invalidate
	KindNoPacket       Kind = 6 // of a tag list
	KindSendError      Kind = 13
	KindReceiveError   Kind = 14
	KindInvalid        Kind = 15
)

var kindNames = map[Kind]string{
	KindSent: "sent", KindWriteImm: "received WRITE_IMM", KindReceived: "received", KindReceivedImm: "received SEND_IMM",
	KindReceivedRevoke: "received SEND_INV", KindNoPacket: "tag list", KindSendError: "send error",
	KindReceiveError: "receive error", KindInvalid: "invalid",
}

func (k Kind) String() string { return nameOf(kindNames, k, "kind") }

func nameOf[T ~uint8](names map[T]string, value T, what string) string {
	if name, ok := names[value]; ok {
		return name
	}
	return fmt.Sprintf("unknown %s %#x", what, uint8(value))
}

// room returns the size of the field that holds a payload: 0, 32 or 64.
func (c *CQE) room() uint32 { return uint32(c[63]&0xc) << 3 }

// Kind returns what the entry completes.
func (c *CQE) Kind() Kind { return Kind(c[63] >> 4) }

// Failed reports whether the entry is an error, and so has only a QPN, a user
// index, a counter, an opcode and syndromes.
func (c *CQE) Failed() bool { return c.Kind() == KindSendError || c.Kind() == KindReceiveError }

// HasPayload reports whether data came inside the entry.
func (c *CQE) HasPayload() bool { return c[63]&0xc != 0 }

// Solicited reports whether the sender asked for an event.
func (c *CQE) Solicited() bool { return c[63]&2 != 0 }

// Counter names the WQE: its first block, or its receive slot.
func (c *CQE) Counter() uint16 { return binary.BigEndian.Uint16(c[60:]) }

// QPN returns the local queue pair's number.
func (c *CQE) QPN() uint32 { return binary.BigEndian.Uint32(c[56:]) & 0xffffff }

// Opcode returns what a completed send queue entry did.
func (c *CQE) Opcode() Opcode { return Opcode(c[56]) }

// UserIndex returns the number given to the queue pair at its creation.
func (c *CQE) UserIndex() uint32 { return binary.BigEndian.Uint32(c[32:]) & 0xffffff }

// Immediate returns the sender's immediate, or the key that it invalidated.
func (c *CQE) Immediate() uint32 { return binary.BigEndian.Uint32(c[36:]) }

// Length returns the number of bytes received or read.
func (c *CQE) Length() uint32 { return bits.ReverseBytes32(*(*uint32)(unsafe.Pointer(&c[44]))) }

// A Packet is what a CQE of a multi-packet queue says of a message that matched no tag.
type Packet struct {
	// Stride is which buffer of the slot has the packet, unless that came inside the CQE.
	Stride, Length int
	// Last marks the end of the message. A Filler is no packet, but uses a stride up.
	Last, Filler bool
}

// Packet takes the place of Length on a multi-packet queue.
func (c *CQE) Packet() Packet {
	count := c.Length()
	return Packet{Stride: int(binary.BigEndian.Uint16(c[20:])), Length: int(count & 0xffff), Last: count>>30&1 != 0, Filler: count>>31 != 0}
}

// Timestamp returns the device's clock at the completion.
func (c *CQE) Timestamp() uint64 { return binary.BigEndian.Uint64(c[48:]) }

// A Source is where a received message came from.
type Source struct {
	QPN          uint32
	LID          uint16
	SL, PathBits uint8
	GRH          bool
}

// Source returns the sender. A payload of up to 32 bytes overwrites it.
func (c *CQE) Source() Source {
	word := binary.BigEndian.Uint32(c[24:])
	return Source{
		QPN: word & 0xffffff, LID: binary.BigEndian.Uint16(c[22:]),
		SL: uint8(word >> 24 & 0xf), PathBits: c[17] & 0x7f, GRH: word>>28&3 != 0,
	}
}

// A Syndrome is why an entry failed.
type Syndrome uint8

// The syndromes.
const (
	SyndromeLocalLength     Syndrome = 0x01
	SyndromeLocalOperation  Syndrome = 0x02
	SyndromeLocalProtection Syndrome = 0x04
	SyndromeFlushed         Syndrome = 0x05
	SyndromeWindowBind      Syndrome = 0x06
	SyndromeBadResponse     Syndrome = 0x10
	SyndromeLocalAccess     Syndrome = 0x11
	SyndromeRemoteInvalid   Syndrome = 0x12
	SyndromeRemoteAccess    Syndrome = 0x13
	SyndromeRemoteOperation Syndrome = 0x14
	SyndromeRetryExceeded   Syndrome = 0x15
	SyndromeRNRExceeded     Syndrome = 0x16
	SyndromeRemoteAborted   Syndrome = 0x22
)

var syndromeWords = map[Syndrome]string{
	SyndromeLocalLength:     "the message does not fit its local buffers",
	SyndromeLocalOperation:  "the queue pair cannot carry out this entry",
	SyndromeLocalProtection: "a local key does not cover its buffer",
	SyndromeFlushed:         "flushed, because the queue pair is in the error state",
	SyndromeWindowBind:      "a memory window could not be bound",
	SyndromeBadResponse:     "the peer's response does not match the request",
	SyndromeLocalAccess:     "the peer's write with immediate broke a local key's protection",
	SyndromeRemoteInvalid:   "the peer found the request invalid",
	SyndromeRemoteAccess:    "the peer refused the key, range or permission",
	SyndromeRemoteOperation: "the peer could not carry out the request",
	SyndromeRetryExceeded:   "the peer did not answer any retry",
	SyndromeRNRExceeded:     "the peer had no receive posted, through all retries",
	SyndromeRemoteAborted:   "the peer aborted the operation",
}

func (s Syndrome) String() string { return nameOf(syndromeWords, s, "syndrome") }

// Syndrome returns why a failed entry failed.
func (c *CQE) Syndrome() Syndrome { return Syndrome(c[55]) }

// VendorSyndrome returns the vendor's detail on a failed entry.
func (c *CQE) VendorSyndrome() uint8 { return c[54] }

// A TagEvent is what a tag matching queue reports.
type TagEvent uint8

// The events. A receive is consumed when a message matches it, and expected
// when the data has arrived.
const (
	TagNoEvent            TagEvent = 0x0
	TagConsumed           TagEvent = 0x1
	TagExpected           TagEvent = 0x2
	TagUnexpected         TagEvent = 0x3
	TagUntagged           TagEvent = 0x4
	TagAppended           TagEvent = 0x5
	TagRemoved            TagEvent = 0x6
	TagSynced             TagEvent = 0x7
	TagConsumedSoftware   TagEvent = 0x9 // by a rendezvous that software must finish
	TagConsumedExpected   TagEvent = 0xa
	TagExpectedSoftware   TagEvent = 0xb // consumed, with the rendezvous request as its data
	TagCompletionCanceled TagEvent = 0xc
)

var tagEventNames = map[TagEvent]string{
	TagConsumed: "consumed", TagExpected: "expected", TagUnexpected: "unexpected", TagUntagged: "no tag",
	TagAppended: "appended", TagRemoved: "removed", TagSynced: "synced", TagConsumedSoftware: "consumed by software rendezvous",
	TagConsumedExpected: "consumed and expected", TagExpectedSoftware: "software rendezvous", TagCompletionCanceled: "canceled",
}

func (e TagEvent) String() string { return nameOf(tagEventNames, e, "tag event") }

// Matches reports whether the event takes a receive off the list.
func (e TagEvent) Matches() bool {
	return e == TagConsumed || e == TagConsumedSoftware || e.Delivers() && e != TagExpected
}

// Delivers reports whether the event gives a matched receive's buffer back.
func (e TagEvent) Delivers() bool {
	return e == TagExpected || e == TagConsumedExpected || e == TagExpectedSoftware || e == TagCompletionCanceled
}

// TagEvent returns TagNoEvent unless the entry is from a tag matching queue.
func (c *CQE) TagEvent() TagEvent {
	const tagMatching = 1
	if c[40] != tagMatching {
		return TagNoEvent
	}
	return TagEvent(c[41])
}

// TagIndex returns the list entry that a message matched.
func (c *CQE) TagIndex() uint16 { return binary.BigEndian.Uint16(c[42:]) }

// TagHeader returns the header of the message that consumed a receive.
func (c *CQE) TagHeader() tmh.Header { return tmh.ParseHeader(c[:]) }

// ListResult returns whether a list operation took effect, and the device's
// count of unexpected messages.
func (c *CQE) ListResult() (ok bool, unexpected uint16) {
	return c[0]&0x80 != 0, binary.BigEndian.Uint16(c[4:])
}
