// Package link defines what carries a connection: a reliable, ordered stream of
// bytes in each direction. It also has the links that run over a net.Conn.
package link

import "os"

// A Direction is one of the two ways in which a link moves bytes.
type Direction int

// The directions.
const (
	In Direction = iota
	Out
)

// A Link moves bytes without blocking, and can sleep until it may move more.
//
// Each direction is used by one goroutine at a time: In through Read and Readable,
// and Out through Room, Write, Pending, Undelivered and Check. Each also has at most
// one goroutine in Sleep, which runs beside those calls. Any goroutine may call Wake
// and Traits. Close comes last, when no other call but those two is under way.
//
// Read and Write run under mem.Guard, since their buffers may be mapped files. After a
// fault the link is only closed, so they must release their locks by defer.
type Link interface {
	// Read moves bytes that have arrived into p, which is not empty, and returns 0 if
	// there are none. After the last byte it returns io.EOF if the peer has closed the
	// link or exited, and otherwise what went wrong.
	Read(p []byte) (int, error)
	// Readable reports, without a system call, whether Read is likely to find bytes.
	Readable() bool

	// Room returns how many bytes Write takes now. The caller has want bytes to write.
	// An empty link has room for at least 1 KiB. It returns an error once the peer is
	// known to take no more, and Read is then sure to reach its end soon.
	Room(want int) (int, error)
	// Write sends head and then body, which together fit the room. It keeps neither.
	Write(head, body []byte) error
	// Pending pushes on the written bytes that would be lost if this process exited
	// now, and returns how many of them are left.
	Pending() (int, error)
	// Undelivered returns how many written bytes are not known to have reached the peer.
	Undelivered() int
	// Check is called every few seconds while there is traffic, and for as long after as
	// it asks. It gives back unused memory, and looks for a peer that has gone silent.
	Check() (again bool, err error)

	// Sleep calls try at once, and again whenever the direction may have moved on,
	// until try returns true or Wake is called. It uses no CPU meanwhile. try returns
	// false only if Read found nothing, or if Room or Pending was not good enough.
	Sleep(d Direction, try func() bool)
	// Wake ends the direction's current Sleep, or else its next.
	Wake(d Direction)

	Traits() Traits
	// Close releases the link. Bytes that are not pending still reach the peer. Orderly
	// says that the peer has been told, and needs no sign from the link itself.
	Close(orderly bool) error
}

// A Gatherer is a link on which each Write costs a system call. Its methods belong to the
// direction Out.
type Gatherer interface {
	// Gather is Write, but may keep body until the next Write, Pending or Flush, so that several
	// share a system call. It needs no mem.Guard.
	Gather(head, body []byte) error
	Flush() error
}

// A Splitter is a link on which each Read costs a system call. Its methods belong to the
// direction In.
type Splitter interface {
	// ReadSplit is Read into head and then body. If it has read ahead, it only fills head. It needs no mem.Guard.
	ReadSplit(head, body []byte) (int, error)
	// Unread gives back the last bytes that ReadSplit has just read, which are in head and then body.
	Unread(head, body []byte)
}

// An Ender is a link that can send its end together with its last bytes, which saves the peer
// a wake-up. That call belongs to direction Out.
type Ender interface {
	// EndAfter says that only n more bytes will be written before Close.
	EndAfter(n int)
}

// A Retractor is a link that can take a write back. That call belongs to direction Out.
type Retractor interface {
	// Retract undoes the last Write if none of it has been given to the device, and returns
	// how many bytes that was.
	Retract() int
}

// A Shared link joins two processes that can map each other's memory.
type Shared interface {
	Link
	// Next belongs to direction In. While the link is not Readable, it returns a word that
	// becomes non-zero when it is, and that any goroutine may load atomically until Close.
	Next() *uint64
	// Peek belongs to direction In too. It returns the unread bytes of the next record, which the
	// peer can still change, or nil. A Write of up to 31 KiB is usually one record. Its body is
	// either returned apart, or follows in head. Skip consumes all that, and returns its length.
	Peek() (head, body []byte)
	Skip() int
	// SendFile passes a descriptor under a number, for the peer's TakeFile.
	SendFile(number uint64, fd int) error
	TakeFile(number uint64) (*os.File, error)
	// Bar tells the peer to begin no more access to this side's memory, and Barred
	// reports whether the peer has said so.
	Bar()
	Barred() bool
}

// Traits are what a connection must know about its link.
type Traits struct {
	// ResetLosesData says that bytes which reach a peer after it has exited destroy
	// those that it has written and that are still on their way. TCP does this.
	ResetLosesData bool
	// SameHost says that the round trip is too short to need a large window.
	SameHost bool
	Polling  Polling
}

// Polling is what it takes to find out whether a link has moved on.
type Polling uint8

// The kinds of polling.
const (
	// PollDevice is for a link that Read and Room drive.
	PollDevice Polling = iota
	// PollMemory is for one that is Shared.
	PollMemory
	// PollKernel is for one that needs a system call.
	PollKernel
	// PollNever is for one that moves only during Sleep.
	PollNever
)

// A Conversation is one side's view of a round of the handshake, in which both ends
// try to set up a better link than the socket that they talk on. They take turns,
// and the listener is first. A side that cannot go on returns an error instead of
// taking its turn, which the handshake reports to the other. In a round that succeeds
// the dialer has the last turn, after which the listener may still fail.
type Conversation interface {
	// Say sends at most 8 KiB.
	Say(message []byte) error
	// Hear returns the peer's next message, or an error if the peer has given the
	// round up or the handshake has failed. The caller returns that error, wrapped or not.
	Hear() ([]byte, error)
}
