package core

import (
	"math/bits"
	"sync"

	"github.com/gouct/gouct/tagmatch"
)

// A message is one that no receive has taken yet. The stream and the active
// messages also use the type for plain buffers.
type message struct {
	entry tagmatch.Entry[*message]
	ch    *channel
	header
	data   []byte
	serial uint64   // counts its lives
	spare  *message // the next in its messagePool
}

func (m *message) envelope() Envelope { return Envelope{m.tag, m.length, m.ch.ep} }

// claim puts the message beyond other receives, and beyond its sender's Cancel.
func (m *message) claim() {
	m.ch.inbox.matcher.Take(&m.entry)
	if m.ticket != 0 {
		delete(m.ch.ep.rendezvous.revocable, m.ticket)
	}
}

// deliver hands a claimed message to its receive.
func (m *message) deliver(r *Request) {
	ch := m.ch
	if n := len(m.data); n == m.length && m.ticket == 0 && n <= len(r.buf) && !ch.ep.w.family.guarded {
		r.tag, r.ep, r.length = m.tag, ch.ep, n
		copyData(r.buf[:n], m.data)
		ch.ep.w.complete(r)
		m.discard()
		return
	}
	m.unhold()
	ch.match(r, &m.header, m.data)
	ch.ep.w.messages.put(m)
}

// drop discards the message, unless it is claimed.
func (m *message) drop() {
	if m.ch.inbox.matcher.Keeps(&m.entry) {
		m.claim()
		m.discard()
	}
}

// discard frees a claimed message, and its credit.
func (m *message) discard() {
	ch, credit := m.ch, m.credit()
	if ch.partial == m {
		ch.partial = nil
	}
	m.unhold()
	ch.ep.w.messages.put(m)
	ch.consume(credit)
}

// unhold stops counting the message against its sender.
func (m *message) unhold() {
	if m.overflow {
		m.ch.releaseOverflow()
	} else {
		m.ch.held -= m.eager() + messageCost
	}
}

// A messagePool keeps spare messages by the power of two that their data can
// hold, up to a limit on their weight.
type messagePool struct {
	spare         [numClasses]*message
	weight, limit int
}

const (
	minClass   = 5
	numClasses = 32
)

// longMessages has the spare buffers of long active messages, which outweigh any
// limit. The collector frees them once such traffic has stopped.
var longMessages [numClasses]sync.Pool

func sizeClass(n int) uint { return uint(bits.Len(uint(max(n, 1<<minClass)-1))) % numClasses }

func (m *message) weight() int { return cap(m.data) + messageCost }

// get returns a message with no data, and room for n bytes.
func (p *messagePool) get(n int) *message {
	class := sizeClass(n)
	if p.spare[class] == nil {
		return newMessage(class)
	}
	return p.pop(class)
}

func newMessage(class uint) *message {
	if m, ok := longMessages[class].Get().(*message); ok {
		return m
	}
	m := &message{data: make([]byte, 0, 1<<class)}
	m.entry.Value = m
	return m
}

func (p *messagePool) pop(class uint) *message {
	m := p.spare[class]
	p.spare[class], m.spare = m.spare, nil
	p.weight -= m.weight()
	return m
}

func (p *messagePool) put(m *message) {
	m.ch, m.data = nil, m.data[:0]
	m.serial++
	switch class := sizeClass(cap(m.data)); {
	case cap(m.data) > maxEager:
		longMessages[class].Put(m)
	case p.weight < p.limit || p.makeRoom(class):
		p.spare[class], m.spare = m, p.spare[class]
		p.weight += m.weight()
	}
}

func (p *messagePool) empty() { *p = messagePool{limit: p.limit} }

// makeRoom drops messages of other sizes, or traffic that has moved on would
// allocate for ever.
func (p *messagePool) makeRoom(class uint) bool {
	for other := uint(numClasses - 1); other >= minClass && p.weight >= p.limit; other-- {
		for other != class && p.spare[other] != nil && p.weight >= p.limit {
			p.pop(other)
		}
	}
	return p.weight < p.limit
}
