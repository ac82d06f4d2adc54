package core

import (
	"crypto/rand"
	"encoding/binary"
)

// A tokenTable finds an endpoint by the random number that starts each message
// to it. Only its peer knows the number, so no other peer of the same interface
// can speak in its name.
type tokenTable struct {
	slots []tokenSlot // indexed by a token's low bits
	used  int
}

type tokenSlot struct {
	token uint64
	ep    *Endpoint
	// While ep's messages can skip Worker.dispatch, this is its inbox.
	direct *Inbox
	_      uint64 // for a size that a shift multiplies by
}

func newTokenTable() tokenTable { return tokenTable{slots: make([]tokenSlot, 4)} }

func (t *tokenTable) slot(token uint64) *tokenSlot { return &t.slots[token&uint64(len(t.slots)-1)] }

func (t *tokenTable) find(token uint64) *Endpoint {
	if s := t.slot(token); s.token == token {
		return s.ep
	}
	return nil
}

func (t *tokenTable) setDirect(ep *Endpoint, direct bool) {
	if s := t.slot(ep.token); s.ep == ep {
		s.direct = nil
		if direct {
			s.direct = ep.tags.inbox
		}
	}
}

func (t *tokenTable) add(ep *Endpoint) uint64 {
	t.used++
	if 2*t.used > len(t.slots) {
		old := t.slots
		t.slots = make([]tokenSlot, 2*len(old))
		for _, s := range old {
			if s.ep != nil {
				*t.slot(s.token) = s
			}
		}
	}
	for {
		var random [8]byte
		_, _ = rand.Read(random[:]) // documented never to fail
		if token := binary.LittleEndian.Uint64(random[:]); t.slot(token).ep == nil {
			*t.slot(token) = tokenSlot{token: token, ep: ep}
			return token
		}
	}
}

func (t *tokenTable) remove(token uint64) {
	*t.slot(token) = tokenSlot{}
	t.used--
}
