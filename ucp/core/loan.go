package core

import (
	"slices"

	"github.com/gouct/gouct/uct"
)

// A loan is a key that the peer holds, so that it can get long messages by itself.
//
// A peer may read only what it is sent. So a message is registered on its own, and its
// key dies when the send ends. Only a process of the same user on shared memory, which
// could read everything anyway, is lent a whole Memory, and keeps that for later messages.
type loan struct {
	region *uct.Region // nil if the place is free
	whole  *memoryUse  // the Memory that region is, unless it is one message
	sends  int
}

const (
	maxLoans = 64
	// minLent is the shortest message that is cheaper to get than to copy.
	minLent = 16 << 10
)

// lend finds a key for a send if that pays. It returns true if the key has yet
// to leave.
func (ep *Endpoint) lend(r *Request, mustAnnounce bool) (queued bool) {
	t := ep.transport
	trusted := t.mapsPeers() && !t.Capabilities().AnyUser
	// A registration costs more than the copies of a message that could go at once.
	if len(r.buf) < minLent || !mustAnnounce && !trusted || t.Get.MaxBcopy == 0 {
		return false
	}
	ep.w.holdMemory(r)
	m := r.memory
	if m == nil {
		return false
	}
	var l loan
	// A key that allows more than reading is given away only by Share.
	if trusted && m.access&uct.RemoteAll == uct.RemoteRead {
		if i, ok := m.borrowers[ep]; ok {
			ep.rendezvous.loans[i].sends++
			r.rendezvous.loan = i + 1
			return false
		}
		l.whole = m
	} else if trusted {
		return false // fragments are faster than a copy by the kernel
	}
	r.rendezvous.loan = ep.newLoan(l, r.buf) + 1
	return r.rendezvous.loan != 0
}

// newLoan sends a key for a message, and returns its index, or -1.
func (ep *Endpoint) newLoan(l loan, message []byte) int {
	i := ep.freeLoan()
	switch {
	case i < 0:
		return -1
	case l.whole != nil:
		l.region = l.whole.usableRegion(ep.transport)
	default:
		l.region, _ = ep.transport.domain.Register(message, uct.RemoteRead|uct.ReadOnly) // failing that, it is pushed
	}
	if l.region == nil {
		return -1
	}
	l.sends = 1
	ep.rendezvous.loans[i] = l
	key, err := l.region.PackKey()
	if err != nil || len(key) > ep.room(idControl) {
		ep.returnLoan(i)
		ep.rendezvous.loans[i] = loan{}
		return -1
	}
	if l.whole != nil {
		l.whole.borrowers[ep] = i
	}
	ep.tell(control{kind: ctlLend, a: uint64(i), blob: key})
	return i
}

// freeLoan returns the index of a place for a loan, or -1.
func (ep *Endpoint) freeLoan() int {
	i := slices.IndexFunc(ep.rendezvous.loans, func(l loan) bool { return l.region == nil })
	if i >= 0 {
		return i
	}
	if len(ep.rendezvous.loans) < maxLoans {
		ep.rendezvous.loans = append(ep.rendezvous.loans, loan{})
		return len(ep.rendezvous.loans) - 1
	}
	i = slices.IndexFunc(ep.rendezvous.loans, func(l loan) bool { return l.sends == 0 })
	if i >= 0 {
		ep.recall(i)
	}
	return i
}

// returnLoan follows the end of a send.
func (ep *Endpoint) returnLoan(i int) {
	l := &ep.rendezvous.loans[i]
	l.sends--
	if l.whole != nil || l.region == nil {
		return
	}
	if err := l.region.Close(); err != nil {
		ep.lose(err) // for the peer still has the key
	}
	l.region = nil
}

// recall ends the loan of a whole Memory.
func (ep *Endpoint) recall(i int) {
	l := &ep.rendezvous.loans[i]
	delete(l.whole.borrowers, ep)
	l.region, l.whole = nil, nil
	ep.tell(control{kind: ctlLend, a: uint64(i)})
}

func (ep *Endpoint) borrow(i uint64, packed []byte) {
	if i >= maxLoans {
		ep.violate("a key too many")
		return
	}
	if ep.rendezvous.borrowed == nil {
		ep.rendezvous.borrowed = make([]*uct.RemoteKey, maxLoans)
	}
	closeKey(ep.rendezvous.borrowed[i])
	ep.rendezvous.borrowed[i] = nil
	if len(packed) > 0 {
		// Without the key, messages are pushed instead.
		ep.rendezvous.borrowed[i], _ = ep.transport.domain.UnpackKey(packed)
	}
}

func (ep *Endpoint) endLoans() {
	for i, l := range ep.rendezvous.loans {
		if l.whole != nil {
			ep.recall(i)
		}
	}
	for _, key := range ep.rendezvous.borrowed {
		closeKey(key)
	}
	ep.rendezvous.borrowed = nil
}

func closeKey(key *uct.RemoteKey) {
	if key != nil {
		_ = key.Close() // what will not close stays with the domain
	}
}
