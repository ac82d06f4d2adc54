package rcproto

import (
	"github.com/gouct/gouct/internal/rdma/tmh"
	"github.com/gouct/gouct/uct"
)

// A TagDevice is a Device whose Limits.MaxTags is not zero. Its list has one
// entry more than that, numbered from zero. Each operation on the list carries
// how many unexpected messages software has handled, has room, and completes in
// order with a TagListDone.
type TagDevice interface {
	// AppendTag fills the entry that the last append named as next, or entry 0.
	AppendTag(next uint16, tag, mask uint64, buffer Segment, unexpected uint16)
	RemoveTag(entry, unexpected uint16)
	SyncTags(unexpected uint16)
	// RemoteKey returns the key with which peers read a region.
	RemoteKey(region *uct.Region) uint32
}

// A TagQueuePair is the QueuePair of a TagDevice. It has a second queue pair,
// whose send queue is the device's own. The peer sends everything to that one,
// and through it the device reads rendezvous data and says that it is done.
type TagQueuePair interface {
	TagNumber() uint32
	// ConnectTags is Connect when the peer has a second queue pair too.
	ConnectTags(peer Peer, peerTagQPN uint32) error
	// SendImm is Send with an immediate.
	SendImm(flags Flags, imm uint32, head, inline []byte, gather []Segment) int
}

// A TagEventKind is what a TagEvent reports.
type TagEventKind uint8

// The kinds of TagEvent, with the fields that each has besides From.
const (
	// TagUnexpected has Buffer, Length and the immediate.
	TagUnexpected TagEventKind = iota
	// TagMatched has Entry and Header.
	TagMatched
	// TagStored follows TagMatched, and has Entry, Length and the immediate.
	TagStored
	// TagLeftToSoftware is TagStored for a rendezvous that the device will not
	// fetch: it has stored the headers instead.
	TagLeftToSoftware
	// TagAbandoned has the Entry that a failed connection will not fill.
	TagAbandoned
	// TagListDone has Removed.
	TagListDone
	// TagUnexpectedStart is the first packet of a message that has several and would
	// otherwise be a TagUnexpected, and TagUntaggedStart that of any other. They have Buffer
	// and Length.
	TagUnexpectedStart
	TagUntaggedStart
	// TagNextPacket follows those, and also has Last and the immediate.
	TagNextPacket

	tagSenderClosed
	tagRendezvousCanceled
)

// A TagEvent is a completion of a TagDevice that concerns tags.
type TagEvent struct {
	Kind           TagEventKind
	From           *Endpoint
	Buffer, Length int
	Entry          uint16
	Header         tmh.Header
	Imm            uint32
	HasImm         bool
	Removed, Last  bool
}

// Tagged reports an event, in its order among the arrivals.
func (iface *Interface) Tagged(event TagEvent) {
	iface.tags.events.Push(event)
	iface.inbox.Push(arrival{buffer: tagArrival})
}

// TagBuffer returns where an entry receives, for data that came inside a CQE. It
// is nil if there is no such entry.
func (iface *Interface) TagBuffer(entry uint16) []byte {
	if int(entry) >= len(iface.tags.entries) {
		return nil
	}
	return iface.tags.entries[entry].target
}
