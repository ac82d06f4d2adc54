package udproto

import (
	"encoding/binary"
	"fmt"

	"github.com/gouct/gouct/internal/rdma/ibpath"
	"github.com/gouct/gouct/ucs"
)

// Every packet starts with this header. All numbers are little-endian.
//
//	token:6 stamp:2 seq:4 ack:4 kind|flags:1
//
// With one 8-byte message that is 28 bytes, the most that fits one block of an
// mlx5 send queue. The body depends on the kind:
//
//	data    (kind:1 length:2 bytes)...
//	ack     echo:2 received:32
//	hello   target:8 token:8 address
//	status  status:1 token:8
const (
	headerSize       = 17
	recordHeaderSize = 3
	bodyAt           = headerSize + recordHeaderSize // where the body of a packet's first record is
	ackSize          = headerSize + 2 + window/8
	helloSize        = headerSize + 16 + addressSize
	statusSize       = headerSize + 9

	// maxMessage is what a packet of the greatest MTU holds.
	maxMessage = 4096 - bodyAt
	// window is how far a sender may run ahead of the cumulative ack.
	window = 256
)

var le = binary.LittleEndian

// A token names one end of a session: random bits, which turn away stale and
// stray packets, over the slot that the session has in its interface.
type token uint64

const (
	tokenMask = 1<<48 - 1
	maxSlots  = 1 << 20
)

func (t token) slot() int { return int(t % maxSlots) }

type packetKind uint8

const (
	kindData packetKind = iota
	kindAck
	kindHello
	kindStatus

	kindMask = 0x0f
	// flagAnswer asks for an answer now.
	flagAnswer packetKind = 0x10
	// flagAcks says that a status carries an ack, as data and acks always do.
	flagAcks packetKind = 0x20
)

// A header has four fields, the most that the compiler keeps in registers.
type header struct {
	token token  // the receiver's; zero in a hello whose sender knows none
	stamp uint16 // counts the sender's transmissions, repeats included
	position
	kind packetKind
}

type position struct {
	seq uint32 // of data; in a hello, that of the first data to come
	ack uint32 // the sender has received all data before this
}

func (h header) put(packet []byte) {
	b := packet[:headerSize]
	le.PutUint64(b, uint64(h.token)|uint64(h.stamp)<<48)
	le.PutUint64(b[8:], uint64(h.seq)|uint64(h.ack)<<32)
	b[16] = byte(h.kind)
}

// headerOf takes a packet of at least headerSize bytes.
func headerOf(packet []byte) header {
	b := packet[:headerSize]
	first := le.Uint64(b)
	return header{token(first & tokenMask), uint16(first >> 48), position{le.Uint32(b[8:]), le.Uint32(b[12:])}, packetKind(b[16])}
}

// A recordKind is an active message's id, or one of these.
type recordKind uint8

const (
	// recordPart is the start of a record that the path's MTU does not hold.
	recordPart recordKind = 0x80 + iota
	// recordSubject (id:8) names the endpoint that later messages and requests
	// come from, and that later replies go to.
	recordSubject
	recordRequest // remote access, to the target
	recordReply   // remote access, to the initiator
	// recordOpened (from:8 to:8) says that an endpoint has connected to another.
	recordOpened
	// recordClosed (from:8 to:8) says that an endpoint is gone. to is its
	// partner, or zero.
	recordClosed
)

func putRecordHeader(record []byte, kind recordKind, size int) {
	le.PutUint16(record[1:], uint16(size))
	record[0] = byte(kind)
}

// A selection has bit n set if packet ack+n has arrived.
type selection [window / 8]byte

func (s *selection) add(n int)      { s[n/8] |= 1 << (n % 8) }
func (s *selection) has(n int) bool { return s[n/8]&(1<<(n%8)) != 0 }

// A hello opens a session, or asks whether it still stands. It carries the
// sender's address, so that it can be answered without one.
type hello struct {
	header
	target uint64 // the incarnation that it is for
	sender token
	from   address
}

func (h *hello) encode(b *[helloSize]byte) []byte {
	h.put(b[:])
	return h.from.append(le.AppendUint64(le.AppendUint64(b[:headerSize], h.target), uint64(h.sender)))
}

func parseHello(packet []byte) (h hello, ok bool) {
	if len(packet) != helloSize {
		return h, false
	}
	body := packet[headerSize:]
	from, err := parseAddress(body[16:])
	h = hello{headerOf(packet), le.Uint64(body), token(le.Uint64(body[8:])), from}
	return h, err == nil && h.kind&kindMask == kindHello && h.sender != 0 && h.sender <= tokenMask
}

type condition uint8

const (
	// conditionAlive comes from the sentry of a running interface.
	conditionAlive condition = iota
	// conditionForgotten says that the interface has no such session.
	conditionForgotten
	// conditionClosed says that the interface is gone.
	conditionClosed
	// conditionStale says that another interface has its address now.
	conditionStale
	// conditionFull says that the interface takes no more peers.
	conditionFull
)

// A status reports on the session that its sender knew by the token about.
type status struct {
	header
	condition condition
	about     token
}

// answer returns a status that answers h.
func (h *hello) answer(c condition) status {
	return status{header{token: h.sender, kind: kindStatus}, c, h.token}
}

func (s status) encode(b *[statusSize]byte) []byte {
	s.put(b[:])
	return le.AppendUint64(append(b[:headerSize], byte(s.condition)), uint64(s.about))
}

func parseStatus(packet []byte) (status, bool) {
	if len(packet) != statusSize {
		return status{}, false
	}
	return status{headerOf(packet), condition(packet[headerSize]), token(le.Uint64(packet[headerSize+1:]))}, true
}

// An address names an interface:
//
//	version:1 qpn:4 sentry:4 incarnation:8 maxPacket:2 port
type address struct {
	qpn, sentry uint32
	incarnation uint64
	maxPacket   int
	port        ibpath.Address
}

const (
	addressVersion = 1
	addressSize    = 19 + ibpath.AddressLen
	maxQPN         = 1<<24 - 2 // the next is multicast
)

func (a *address) append(b []byte) []byte {
	b = le.AppendUint32(le.AppendUint32(append(b, addressVersion), a.qpn), a.sentry)
	return a.port.Append(le.AppendUint16(le.AppendUint64(b, a.incarnation), uint16(a.maxPacket)))
}

func parseAddress(b []byte) (address, error) {
	if len(b) != addressSize || b[0] != addressVersion {
		return address{}, fmt.Errorf("%w: these bytes are not a UD address of version %d", ucs.ErrInvalid, addressVersion)
	}
	port, err := ibpath.ParseAddress(b[19:])
	if err != nil {
		return address{}, err
	}
	a := address{le.Uint32(b[1:]), le.Uint32(b[5:]), le.Uint64(b[9:]), int(le.Uint16(b[17:])), port}
	// Queue pairs 0 and 1 manage the fabric.
	if min(a.qpn, a.sentry) < 2 || max(a.qpn, a.sentry) > maxQPN {
		return address{}, fmt.Errorf("%w: the UD address names an impossible queue pair", ucs.ErrInvalid)
	}
	if a.maxPacket < port.MTU.Bytes() {
		return address{}, fmt.Errorf("%w: the UD address takes no packet of its own MTU", ucs.ErrInvalid)
	}
	return a, nil
}

func (a *address) String() string { return fmt.Sprintf("queue pair %#x at %v", a.qpn, a.port) }
