package udproto

import (
	"fmt"

	"github.com/gouct/gouct/ucs"
)

// A lane is a share of a session's queue. With one each, posting and the remote
// access that Progress carries on cannot starve each other.
type lane uint8

const (
	lanePosted lane = iota
	laneBusy
	numLanes
)

const (
	// laneLimit is how many packets a lane may queue before it refuses records.
	laneLimit = window
	// queueLimit bounds the notices, which cannot be refused. It holds those of
	// 50,000 endpoints at the least MTU.
	queueLimit = 16 * window
)

// A draft is room for a record. Until it is committed, nothing has happened.
type draft struct {
	packet *packet // the session's open one, or the pool's top
	body   []byte
}

// begin returns room for a record of size bytes about an endpoint, or false if
// the peer is too far behind.
func (s *session) begin(subject uint64, size int) (draft, bool) {
	if s.queued[s.iface.lane] >= laneLimit {
		return draft{}, false
	}
	if subject != s.sentSubject {
		s.changeSubject(subject)
	}
	return s.draft(size), true
}

func (s *session) changeSubject(subject uint64) {
	d := s.draft(8)
	le.PutUint64(d.body, subject)
	s.add(d.packet, recordSubject, 8)
	s.sentSubject = subject
}

func (s *session) draft(size int) draft {
	p := s.open
	if !s.fits(size) {
		p = s.iface.pool.top()
	}
	return draft{p, p.buf[p.size+recordHeaderSize:][:size]}
}

func (s *session) fits(size int) bool {
	return s.open != nil && s.open.size+recordHeaderSize+size <= s.mtu
}

// commit sends the first size bytes of a draft.
func (s *session) commit(d draft, kind recordKind, size int) {
	p := d.packet
	if s.unhindered() && size <= s.maxRecord() && s.sendAlone(p, kind, size) ||
		s.extensible != nil && s.extend(p.mark(kind, size)) {
		return
	}
	if p != s.open && (s.fits(size) || size > s.maxRecord()) {
		// The record is far smaller than its draft, or too large for the path.
		s.iface.pool.take()
		s.copyIn(kind, d.body[:size])
		s.iface.pool.give(p)
	} else {
		s.add(p, kind, size)
	}
	s.push()
}

// extend adds a record to the last packet, if that is sent but has not left.
func (s *session) extend(record []byte) bool {
	p := s.extensible
	if p.size+len(record) > s.mtu || !s.holder.Extend(record) {
		return false
	}
	p.size += copy(p.buf[p.size:], record)
	return true
}

func (s *session) maxRecord() int { return s.mtu - bodyAt }

func (s *session) copyIn(kind recordKind, body []byte) {
	for len(body) > s.maxRecord() {
		s.copyIn(recordPart, body[:s.maxRecord()])
		body = body[s.maxRecord():]
	}
	d := s.draft(len(body))
	s.add(d.packet, kind, copy(d.body, body))
}

// mark puts a header before the size bytes that a draft has put in p, and returns
// the record.
func (p *packet) mark(kind recordKind, size int) []byte {
	record := p.buf[p.size:][:recordHeaderSize+size]
	putRecordHeader(record, kind, size)
	return record
}

// append is mark for a record that stays in p.
func (p *packet) append(kind recordKind, size int) []byte {
	record := p.mark(kind, size)
	p.size += len(record)
	return record
}

// add takes a draft's record into the queue.
func (s *session) add(p *packet, kind recordKind, size int) {
	p.append(kind, size)
	if p != s.open {
		s.open, s.extensible = p, nil
		s.enqueue(s.iface.pool.take())
		if s.unsent == nil {
			s.unsent = p
		}
	}
}

func (s *session) enqueue(p *packet) {
	p.lane = s.iface.lane
	s.queued[p.lane%numLanes]++
	s.queue.push(p)
}

// notify sends a recordOpened or a recordClosed.
func (s *session) notify(kind recordKind, from, to uint64) {
	if s.queue.length >= queueLimit {
		s.abort(fmt.Errorf("%w: %v has %d packets unacknowledged", ucs.ErrPeerFailed, &s.peer, queueLimit))
	}
	if s.ended {
		return
	}
	d := s.draft(16)
	le.PutUint64(d.body, from)
	le.PutUint64(d.body[8:], to)
	s.commit(d, kind, 16)
}
