package core

import (
	"encoding/binary"

	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/uct"
)

// Every message is the receiving endpoint's token, then the little-endian words
// listed here, then any data.
const (
	idTagged   uct.AmID = iota // tag: a whole message
	idActive                   // handler id: a whole message
	idStream                   // nothing
	idFirst                    // channel, tag, length, ticket: the start of an eager message
	idMore                     // channel: more of it
	idAnnounce                 // channel, tag, and an announcement: a rendezvous
	idData                     // the receiver's ticket: data that it asked for
	idOwed                     // the sender's ticket: the data of a message that went as overflow
	idControl                  // kind, a, b, c
	numIDs
)

var wordsOf = [numIDs]int{idTagged: 1, idActive: 1, idFirst: 4, idMore: 1, idAnnounce: 6, idData: 1, idOwed: 1, idControl: 4}

const (
	wordSize = 8
	// maxShort is the longest message that is worth a copy to make it a short one.
	maxShort = 128
)

func word(b []byte, i int) uint64 { return binary.LittleEndian.Uint64(b[i*wordSize:]) }

func flag(b bool) uint64 {
	if b {
		return 1
	}
	return 0
}

// An announcement is the words length, ticket, loan and offset. The top bit of the loan
// marks overflow.
const announcementWords = 4

func (h *header) announcement() [announcementWords]uint64 {
	return [...]uint64{uint64(h.length), h.ticket, h.loan | flag(h.overflow)<<63, h.offset}
}

func parseAnnouncement(tag uint64, b []byte) header {
	loan := word(b, 2)
	return header{tag: tag, length: int(word(b, 0)), ticket: word(b, 1), announced: true, overflow: loan>>63 != 0, loan: loan &^ (1 << 63), offset: word(b, 3)}
}

// room returns the most data that one message of a kind carries.
func (ep *Endpoint) room(id uct.AmID) int { return ep.limits.packet - wordsOf[id]*wordSize }

// send posts one message, whose data must fit its room.
func (l *lane) send(id uct.AmID, data []byte, words ...uint64) error {
	data, err := l.ep.w.stage(data)
	if err != nil {
		return err
	}
	if l.ring != nil {
		return l.ring.send(l, id, data, words)
	}
	return l.sendAm(id, data, words)
}

// sendPacked posts a message of size bytes, token included, that pack writes.
func (l *lane) sendPacked(id uct.AmID, size int, pack uct.Packer) error {
	send := func() error {
		_, err := l.link.AmBcopy(id, size, pack)
		return err
	}
	if l.ring != nil {
		return l.ring.bypass(l, id, send)
	}
	return send()
}

func (l *lane) sendAm(id uct.AmID, data []byte, words []uint64) error {
	ep := l.ep
	size := (1+len(words))*wordSize + len(data)
	switch short := size <= ep.transport.Am.MaxShort; {
	case short && len(words) == 0:
		return l.link.AmShort(id, ep.peerToken, data)
	case short && len(words) == 1:
		return l.link.AmShort2(id, uct.Words{First: ep.peerToken, Second: words[0]}, data)
	case short && size <= maxShort:
		return l.link.AmShort(id, ep.peerToken, ep.w.scratch[:pack(ep.w.scratch[:], words, data)])
	}
	_, err := l.link.AmBcopy(id, size, func(dst []byte) int {
		binary.LittleEndian.PutUint64(dst, ep.peerToken)
		return wordSize + pack(dst[wordSize:], words, data)
	})
	return err
}

func pack(dst []byte, words []uint64, data []byte) int {
	for i, w := range words {
		binary.LittleEndian.PutUint64(dst[i*wordSize:], w)
	}
	n := len(words) * wordSize
	return n + mem.Copy(dst[n:], data)
}

// dispatch takes any message. What has no live token is dropped: its endpoint has
// gone, or never was.
func (w *Worker) dispatch(id uct.AmID, m uct.Message) {
	if len(m.Data) < wordSize {
		return
	}
	ep := w.tokens.find(word(m.Data, 0))
	if ep == nil {
		return
	}
	if ep.rings.in != nil && id != idData { // data may come by either lane
		ep.rings.in.precede()
	}
	expecting := ep.expecting()
	ep.handle(id, m.Data[wordSize:])
	if expecting && !ep.expecting() {
		m.Enough()
	}
}

// expecting reports whether a buffer waits for tagged messages. When the last
// one is used, what follows is better left in the transport than copied twice.
func (ep *Endpoint) expecting() bool {
	return ep.tags.receiver != nil || ep.tags.inbox.matcher.Waiting()
}

// handle acts on a message. The peer may still be able to write to body, so
// each word is read once.
func (ep *Endpoint) handle(id uct.AmID, body []byte) {
	if len(body) < wordsOf[id]*wordSize {
		ep.violate("a message that is cut short")
		return
	}
	data := body[wordsOf[id]*wordSize:]
	if id == idControl {
		ep.obey(control{controlKind(word(body, 0)), word(body, 1), word(body, 2), word(body, 3), data})
		return
	}
	if ep.phase > open {
		return
	}
	switch id {
	case idTagged:
		if ep.mayBypass() {
			ep.tags.arriveWhole(word(body, 0), data)
		}
	case idActive:
		ep.active.arriveWhole(word(body, 0), data)
	case idStream:
		ep.stream.arrive(data)
	case idData:
		ep.arriveData(word(body, 0), data)
	case idOwed:
		ep.tags.arriveOwed(word(body, 0), data)
	default:
		ep.handlePart(id, body, data)
	}
}

// handlePart acts on the messages that tagged and active messages share.
func (ep *Endpoint) handlePart(id uct.AmID, body, data []byte) {
	number := word(body, 0)
	if number >= channelStream {
		ep.violate("a message for an unknown channel")
		return
	}
	if number == channelTags && !ep.mayBypass() {
		return
	}
	ch := ep.channels()[number]
	if id == idMore {
		ch.arriveMore(data)
	} else {
		h := header{tag: word(body, 1), length: int(word(body, 2)), ticket: word(body, 3)}
		if id == idAnnounce {
			h = parseAnnouncement(h.tag, body[2*wordSize:])
		}
		ch.arrive(&h, data)
	}
	if number == channelActive {
		ep.active.deliver()
	}
}
