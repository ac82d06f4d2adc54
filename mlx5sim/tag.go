package mlx5sim

import (
	"slices"

	"github.com/gouct/gouct/internal/mlx5/mlx5ifc"
	"github.com/gouct/gouct/internal/rdma/ibpath"
)

// tagEvent is what a completion of a tag-matching queue reports.
type tagEvent uint8

const (
	tagConsumed         tagEvent = 0x1 // matched; the data follows
	tagExpected         tagEvent = 0x2 // the data is in place
	tagUnexpected       tagEvent = 0x3
	tagNone             tagEvent = 0x4
	tagAppended         tagEvent = 0x5
	tagRemoved          tagEvent = 0x6
	tagSynced           tagEvent = 0x7
	tagConsumedWithData tagEvent = 0xa
	tagLeftToSoftware   tagEvent = 0xb // a matched rendezvous; the buffer holds its headers
	tagCanceled         tagEvent = 0xc
)

// Every message to a tag-matching queue starts with one of these. All but the
// first go on with a context and a tag, and a rendezvous with where its data is.
const (
	messageNoTag      = 0
	messageRendezvous = 1
	messageFin        = 2
	messageEager      = 3

	tagHeaderSize        = 16
	rendezvousHeaderSize = 32
	maxRendezvousMessage = 64
)

// The operations on a tag list, and their flags.
const (
	listSync   = 0
	listAppend = 1
	listRemove = 2

	listWantsCQE = 0x80
	listHasCount = 0x40
)

// tagList is the posted tagged buffers of an XRQ.
type tagList struct {
	size               int
	offloadsRendezvous bool
	fetchesOverDC      bool
	dcTimeout          ibpath.AckTimeout

	entries []tagEntry // oldest first
	// Only entries[:matchable] can match. The rest were appended while software
	// had yet to see some unexpected message, which may be theirs.
	matchable  int
	unexpected uint16
	seen       uint16 // unexpected, as software last reported it
	nextIndex  uint16

	// For the log: messages matched, rendezvous fetched, and unexpected messages that
	// took several strides.
	matched, fetched, split uint64
}

type tagEntry struct {
	tag, mask uint64
	index     uint16
	buffer    [segmentSize]byte
}

// room returns the size of the entry's buffer.
func (e *tagEntry) room() int {
	if seg := parseDataSegment(e.buffer[:]); seg.key != endOfList {
		return seg.length
	}
	return 0
}

func (l *tagList) position(index uint16) int {
	return slices.IndexFunc(l.entries, func(e tagEntry) bool { return e.index == index })
}

func (l *tagList) remove(position int) tagEntry {
	e := l.entries[position]
	l.entries = slices.Delete(l.entries, position, position+1)
	if position < l.matchable {
		l.matchable--
	}
	return e
}

// changeTagList carries out a list operation on the queue pair's XRQ.
func (q *qp) changeTagList(r *request) syndrome {
	l, seg := q.srq.tags, r.next(2*segmentSize)
	if seg == nil {
		return q.malformed("a tag list operation is too short")
	}
	flags, index := seg[1], be.Uint16(seg[2:])
	what, succeeded := tagSynced, true
	switch op := seg[0] >> 4; {
	case op == listSync:
	case op > listRemove || int(index) >= l.size:
		return q.malformed("operation %d on entry %d of a tag list of %d", op, index, l.size)
	case op == listRemove:
		position := l.position(index)
		what, succeeded = tagRemoved, position >= 0
		if succeeded {
			l.remove(position)
		}
	case len(r.segments) != segmentSize || l.position(l.nextIndex) >= 0:
		return q.malformed("an append needs one data segment, and tag entry %d to be free", l.nextIndex)
	default: // An append names the slot of the one after it.
		what, index, l.nextIndex = tagAppended, l.nextIndex, index
		l.entries = append(l.entries, tagEntry{be.Uint64(seg[16:]), be.Uint64(seg[24:]), index, [segmentSize]byte(r.segments)})
	}
	if flags&listHasCount != 0 {
		l.seen = be.Uint16(seg[6:])
	}
	if l.seen == l.unexpected {
		l.matchable = len(l.entries)
	}
	if flags&listWantsCQE != 0 {
		q.completeListOperation(what, index, succeeded, (*control)(r.raw[:]).index())
	}
	return success
}

func (q *qp) completeListOperation(what tagEvent, index uint16, succeeded bool, counter uint16) {
	var e cqe
	if succeeded {
		e.body()[0] = 0x80
	}
	be.PutUint16(e.body()[4:], q.srq.tags.unexpected)
	e.setTagEvent(what, index)
	to := q.receiver(q.srq)
	to.complete(&e, cqeNoPacket, counter)
}

// receiveTagged matches a message with the list, or else leaves it to software.
func (r *receiver) receiveTagged(from *qp, msg *request) syndrome {
	l, a := r.shared.tags, r.qp.adapter
	var header [rendezvousHeaderSize + dcHeaderSize]byte
	msg.data.read(header[:])
	shortest := rendezvousHeaderSize
	if r.qp.isTarget() {
		shortest += dcHeaderSize
	}
	switch kind, size := header[0], msg.data.size; {
	case kind == messageNoTag || kind == messageFin:
		return r.receiveUnmatched(tagNone, from, msg)
	case from.delivered > 0:
		return r.receivePackets(tagUnexpected, from, msg)
	case kind > messageEager, size < tagHeaderSize,
		kind == messageRendezvous && (size < shortest || size > maxRendezvousMessage):
		return r.qp.reject(errInvalidRequest, "a tagged message of kind %d and %d bytes", kind, size)
	}
	tag := be.Uint64(header[8:])
	position := slices.IndexFunc(l.entries[:l.matchable], func(e tagEntry) bool { return (e.tag^tag)&e.mask == 0 })
	if position < 0 || a.faults.RNR {
		return r.receiveUnexpected(from, msg)
	}
	if entry := &l.entries[position]; r.lacksPages(entry, msg.data.size) {
		return awaitsPages
	}
	a.stats.TagMatches++
	l.matched++
	r.qp.placeWrites()
	match := l.remove(position)
	var e cqe
	copy(e.body(), header[:tagHeaderSize])
	if header[0] == messageEager {
		return r.deliverEager(&e, &match, msg)
	}
	return r.startRendezvous(&e, &match, from, msg, header[:])
}

// receiveUnexpected counts a message as soon as software has any of it.
func (r *receiver) receiveUnexpected(from *qp, msg *request) syndrome {
	l, split := r.shared.tags, r.queue.strides > 0 && msg.data.size > from.mtu.Bytes()
	s := r.receiveUnmatched(tagUnexpected, from, msg)
	if s == success || from.delivered > 0 {
		l.unexpected++
		r.qp.adapter.stats.TagUnexpected++
		if split {
			l.split++
		}
	}
	return s
}

// lacksPages reports whether n bytes for a tagged buffer must wait for a page
// fault. A match cannot be undone, so this comes before it.
func (r *receiver) lacksPages(e *tagEntry, n int) bool {
	_, s := r.buffer(e.buffer[:], min(n, e.room()))
	return s == awaitsPages
}

// deliverEager stores a matched message's payload. One of several packets is
// reported twice: when it matches, and when it is all there.
func (r *receiver) deliverEager(e *cqe, match *tagEntry, msg *request) syndrome {
	what := tagConsumedWithData
	if msg.data.size > r.qp.mtu.Bytes() {
		r.completeTag(e, tagConsumed, match.index, cqeNoPacket)
		*e, what = cqe{}, tagExpected
	}
	msg.data.skip(tagHeaderSize)
	return r.storeTagged(e, what, match, msg)
}

func (r *receiver) storeTagged(e *cqe, what tagEvent, match *tagEntry, msg *request) syndrome {
	buffer, s := r.buffer(match.buffer[:], msg.data.size)
	if s != success {
		return r.failTagged(s, match.index)
	}
	if size := msg.data.size; size > 0 && size <= cqeSize && r.qp.messageScatter == cqeSize {
		e.scatter64(msg.data)
	} else {
		buffer.fill(msg.data)
	}
	r.completeTag(e, what, match.index, e.setMessage(msg, msg.data.size))
	return success
}

func (r *receiver) completeTag(e *cqe, what tagEvent, index uint16, kind byte) {
	e.setTagEvent(what, index)
	r.complete(e, kind, 0)
}

// failTagged is failMessage for a tagged buffer.
func (r *receiver) failTagged(s syndrome, index uint16) syndrome {
	var e cqe
	e.setSyndrome(s)
	r.completeTag(&e, tagConsumedWithData, index, cqeReceiveError)
	return r.stop(s)
}

// rendezvous is a matched request whose data the device has yet to read, or
// whose FIN it has yet to send.
type rendezvous struct {
	match             tagEntry
	header            [rendezvousHeaderSize]byte
	replyTo           datagramAddress // on DC
	due               uint64
	requested, landed bool
}

func (z *rendezvous) length() int { return int(be.Uint32(z.header[28:])) }

func (r *receiver) startRendezvous(e *cqe, match *tagEntry, from *qp, msg *request, headers []byte) syndrome {
	q, l := r.qp, r.shared.tags
	z := rendezvous{match: *match, header: [rendezvousHeaderSize]byte(headers), due: q.adapter.due()}
	if !q.offloadsRendezvous || !l.offloadsRendezvous || q.isTarget() && !l.fetchesOverDC || z.length() > match.room() {
		return r.storeTagged(e, tagLeftToSoftware, match, msg)
	}
	if q.isTarget() {
		z.replyTo, q.path.timeout = q.replyAddress(from, headers[rendezvousHeaderSize:]), l.dcTimeout
	}
	*q.rendezvous.push() = z
	q.activate()
	e.setMessage(msg, z.length())
	r.completeTag(e, tagConsumed, match.index, cqeNoPacket)
	return success
}

// advanceRendezvous takes the oldest rendezvous a step further.
func (q *qp) advanceRendezvous() bool {
	if q.rendezvous.len() == 0 || q.state != mlx5ifc.QPStateRTS || q.adapter.faults.Stall {
		return false
	}
	z, r := q.rendezvous.at(0), &q.adapter.fabric.request
	r.solicited, r.remoteAddr, r.remoteKey = false, be.Uint64(z.header[16:]), be.Uint32(z.header[24:])
	r.datagram = z.replyTo
	var s syndrome
	switch {
	case !z.requested:
		r.op = opRead
		_, s = q.transmit(r, z.length())
		z.requested = s == success
	case !z.landed && !q.responseIsDue(z.due):
		return false
	case !z.landed:
		s = q.landRendezvous(z, r)
	default:
		s = q.sendFin(z, r)
	}
	s, again := q.settle(s)
	switch {
	case again || s == success:
	case q.isTarget(): // which goes on for its other peers
		q.cancelOldestRendezvous()
	case q.state != mlx5ifc.QPStateErr:
		q.raise(eventQPFatal)
		q.enterError()
	}
	return !again
}

func (q *qp) landRendezvous(z *rendezvous, r *request) syndrome {
	to := q.receiver(q.srq)
	r.op = opRead
	data, s := q.fetchRead(r, z.length())
	if s != success {
		return s
	}
	// The buffer takes the scratch space that the peer's data is listed in.
	f := q.adapter.fabric
	f.local, *data = *data, f.local
	buffer, s := to.buffer(z.match.buffer[:], z.length())
	if s == awaitsPages {
		return s
	}
	z.landed = true
	if s != success {
		return to.failTagged(s, z.match.index)
	}
	buffer.fill(&f.local)
	q.adapter.stats.TagRendezvous++
	q.srq.tags.fetched++
	var e cqe
	e.setByteCount(z.length())
	to.completeTag(&e, tagExpected, z.match.index, cqeSend)
	return success
}

func (q *qp) sendFin(z *rendezvous, r *request) syndrome {
	fin := r.raw[:copy(r.raw[:], z.header[:])]
	fin[0] = messageFin
	r.op, r.data = opSend, q.adapter.fabric.local.reset()
	r.data.add(fin)
	_, s := q.transmit(r, len(fin))
	if s == success {
		q.rendezvous.drop(1)
	}
	return s
}

// cancelRendezvous gives back the buffers that a failed queue pair will not
// fill.
func (q *qp) cancelRendezvous() (worked bool) {
	for q.rendezvous.len() > 0 {
		q.cancelOldestRendezvous()
		worked = true
	}
	return worked
}

func (q *qp) cancelOldestRendezvous() {
	if z := q.rendezvous.at(0); !z.landed {
		to := q.receiver(q.srq)
		to.completeTag(&cqe{}, tagCanceled, z.match.index, cqeSend)
	}
	q.rendezvous.drop(1)
}
