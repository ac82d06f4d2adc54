package softrma

import (
	"math"

	"github.com/gouct/gouct/internal/fifo"
	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/driver"
)

// A Channel carries messages to the peer's Link.Receive, reliably and in order.
// Each method takes the whole message, or returns ucs.ErrNoResource and does
// nothing. Arguments are on loan, as they are to a driver.Endpoint, and a
// Channel runs no callback but the packer.
type Channel interface {
	// Send sends header followed by payload. Touching payload may panic with a
	// fault, which must leave the channel as it was.
	Send(header, payload []byte) error
	// SendPacked sends header followed by what pack writes to size bytes, and
	// returns how many it wrote.
	SendPacked(header []byte, size int, pack uct.Packer) (int, error)
}

// A PackChannel is a Channel made of a function that works as AmBcopy does.
type PackChannel func(size int, pack uct.Packer) (int, error)

// Send implements Channel.
func (send PackChannel) Send(header, payload []byte) error {
	_, err := send(len(header)+len(payload), mem.BorrowFunc(func(dst []byte) int {
		n := copy(dst, header)
		return n + mem.Copy(dst[n:], payload)
	}))
	return err
}

// SendPacked implements Channel.
func (send PackChannel) SendPacked(header []byte, size int, pack uct.Packer) (n int, err error) {
	var packErr error
	_, err = send(len(header)+size, mem.BorrowFunc(func(dst []byte) int {
		n, packErr = driver.Pack(pack, dst[copy(dst, header):])
		if packErr != nil {
			return -1 // which makes send fail and send nothing
		}
		return len(header) + n
	}))
	if packErr != nil {
		err = packErr
	}
	return n, err
}

// A Host is the initiator's endpoint. *driver.EndpointHost is one.
type Host interface {
	Finished(comp *ucs.Completion)
	Fail(err error)
}

const (
	// MaxIOV is the most buffers in one put or get.
	MaxIOV = 16
	// window is how many replies may be due before operations are refused. The
	// last operation may add one for each of its buffers.
	window     = 256
	maxReplies = window + MaxIOV
	// burst bounds the messages that one call sends for each direction.
	burst = 32
)

// A Link is one end of a channel: the initiator of this side's operations, and
// the target of the peer's. It belongs to one goroutine at a time. It holds a
// few hundred descriptors at most, and never any payload.
//
// Its operations are those of a driver.Endpoint, which may embed it. The
// owner of the channel
//   - hands each message that arrives to Receive, and fails the endpoint on an
//     error;
//   - calls Progress while Busy, and does not sleep while Runnable, nor while
//     Busy without a wake-up for when the channel has room;
//   - refuses its own operations while Fenced, and drops the peer's once Refused;
//   - calls Abort from the driver's Close.
type Link struct {
	channel    Channel
	host       Host
	table      *Table
	maxPayload int
	runnable   bool // sending stopped at the end of a burst
	ownFirst   bool // operations go before replies

	unsent  fifo.Queue[operation] // the rest of one put or get, and a flush
	awaited fifo.Queue[operation]
	gets    int  // in both queues
	dirty   bool // something was sent that no reply will confirm
	fenced  bool

	replies fifo.Queue[reply]
	refused bool

	arriving kind // of the message that ReceiveRest continues
	rest     span
}

// NewLink returns a Link whose messages have at most maxMessage bytes. A Link
// that is only a target needs no host.
func NewLink(channel Channel, maxMessage int, table *Table, host Host) *Link {
	return &Link{channel: channel, maxPayload: maxMessage - PutOverhead, table: table, host: host}
}

// Describe fills in the attributes of remote access through Links whose short
// and bcopy puts fit messages of maxMessage bytes.
func Describe(attr *uct.Attributes, maxMessage int) {
	one := maxMessage - PutOverhead
	attr.Put = uct.Limits{MaxShort: one, MaxBcopy: one, MaxZcopy: math.MaxInt, MaxIOV: MaxIOV}
	attr.Get = uct.Limits{MaxBcopy: math.MaxInt, MaxZcopy: math.MaxInt, MaxIOV: MaxIOV}
	attr.Atomic32, attr.Atomic64 = uct.AllAtomics, uct.AllAtomics
	attr.CPUAtomics, attr.NeedsTargetProgress = true, true
}

// Busy reports whether the Link has messages to send.
func (l *Link) Busy() bool { return l.unsent.Len()+l.replies.Len() > 0 }

// Runnable reports whether the Link is Busy though the channel has refused
// nothing.
func (l *Link) Runnable() bool { return l.runnable && l.Busy() }

// Progress sends a burst of what is waiting, and returns how many messages that
// was. It may end completions.
func (l *Link) Progress() int {
	l.runnable = false
	var sent int
	if l.ownFirst {
		sent = l.sendOperations() + l.sendReplies()
	} else {
		sent = l.sendReplies() + l.sendOperations()
	}
	// Whichever goes first may take all the room, so they take turns.
	l.ownFirst = l.ownFirst != (sent > 0)
	return sent
}

func (l *Link) send(header, payload []byte) error {
	return l.channel.Send(mem.BorrowBytes(header), payload)
}

// Receive handles a whole message, which it does not trust or keep, and reads
// each part of once. It may end completions. After an error the Link is good
// only for Abort.
func (l *Link) Receive(msg []byte) error { return l.ReceiveStart(msg, 0) }

// ReceiveStart is Receive for a byte stream. msg holds at least MaxHeader bytes
// of a message, and ReceiveRest takes the rest.
func (l *Link) ReceiveStart(msg []byte, rest int) error {
	if len(msg) == 0 {
		return violation("an empty remote access message")
	}
	switch k, size := kind(msg[0]), len(msg)+rest; {
	case k == kindReply:
		return l.startReply(msg[1:], rest)
	case k == kindPut && len(msg) >= placeSize:
		l.startPut(spanAt(msg, uint64(size-placeSize)), msg[placeSize:])
		return nil
	case rest > 0:
	case k == kindGet && size == getSize:
		return l.serveGet(getAt(msg))
	case (k == kindAtomic || k == kindFetch) && size == atomicSize:
		return l.serveAtomic(msg, k == kindFetch)
	case k == kindFlush && size == 1:
		return l.reply(reply{kind: kindFlush})
	case k == kindRefusal && size == 2:
		if why := refusal(msg[1]); why != 0 && why < numRefusals {
			return refusalErrors[why]
		}
	}
	return violation("a malformed remote access message of kind %d and %d bytes", msg[0], len(msg)+rest)
}

// Rest returns how many bytes of the last message ReceiveRest has yet to take.
func (l *Link) Rest() int { return int(l.rest.length) }

// A Reader puts the next bytes of a message in dst without blocking, and returns how
// many. If dst is nil, the bytes are unwanted, and it skips up to Rest of them. Its
// only error is that dst has faulted, and it has then consumed nothing.
type Reader func(dst []byte) (int, error)

// ReceiveRest has read put the rest of the message where it belongs. Errors are as
// for Receive.
func (l *Link) ReceiveRest(read Reader) error {
	if l.arriving != kindPut {
		return l.continueReply(read)
	}
	l.continuePut(read)
	return nil
}
