package core

import (
	"slices"

	"github.com/gouct/gouct/uct"
)

// A loan is a Memory whose key the peer holds, so that no message repeats it.
type loan struct {
	memory *Memory
	users  int
}

const (
	maxLoans = 16
	// minLent is the shortest message that is cheaper to get than to copy, where
	// a get does not need the sender's CPU.
	minLent = 16 << 10
	// minServed is the same where it does.
	minServed = 128 << 10
)

// lend finds a key for a send if that pays. It returns true if the key has yet
// to leave.
func (ep *Endpoint) lend(r *Request) (queued bool) {
	t, n := ep.transport, len(r.buf)
	if n <= ep.eager && (n < minLent || n < minServed && t.NeedsTargetProgress && !t.mapsPeers()) {
		return false
	}
	// A key that allows more than reading is given away only by Share.
	m := ep.w.memoryOf(r.buf)
	if m == nil || m.access&uct.RemoteAll != uct.RemoteRead || t.Get.MaxBcopy == 0 {
		return false
	}
	i := slices.IndexFunc(ep.loans, func(l loan) bool { return l.memory == m })
	if queued = i < 0; queued {
		if i = ep.newLoan(m); i < 0 {
			return false
		}
	}
	ep.loans[i].users++
	m.users++
	r.loan, r.memory = i+1, m
	return queued
}

// newLoan sends a Memory's key and returns its index, or -1.
func (ep *Endpoint) newLoan(m *Memory) int {
	region := m.usableRegion(ep.transport)
	if region == nil {
		return -1
	}
	key, err := region.PackKey()
	if err != nil || len(key) > ep.room(idControl) {
		return -1
	}
	i := slices.IndexFunc(ep.loans, func(l loan) bool { return l.memory == nil })
	if i < 0 && len(ep.loans) < maxLoans {
		i, ep.loans = len(ep.loans), append(ep.loans, loan{})
	}
	if i < 0 {
		if i = slices.IndexFunc(ep.loans, func(l loan) bool { return l.users == 0 }); i < 0 {
			return -1
		}
		delete(ep.loans[i].memory.borrowers, ep)
	}
	ep.loans[i].memory, m.borrowers[ep] = m, i
	ep.tell(control{kind: ctlLend, a: uint64(i), blob: key})
	return i
}

// recall ends a loan that no send uses.
func (ep *Endpoint) recall(i int) {
	delete(ep.loans[i].memory.borrowers, ep)
	ep.loans[i].memory = nil
	ep.tell(control{kind: ctlLend, a: uint64(i)})
}

func (ep *Endpoint) borrow(i uint64, packed []byte) {
	if i >= maxLoans {
		ep.violate("a key too many")
		return
	}
	if ep.borrowed == nil {
		ep.borrowed = make([]*uct.RemoteKey, maxLoans)
	}
	closeKey(ep.borrowed[i])
	ep.borrowed[i] = nil
	if len(packed) > 0 {
		// Without the key, messages are pushed instead.
		ep.borrowed[i], _ = ep.transport.domain.UnpackKey(packed)
	}
}

func (ep *Endpoint) endLoans() {
	for i, l := range ep.loans {
		if l.memory != nil {
			ep.recall(i)
		}
	}
	for _, key := range ep.borrowed {
		closeKey(key)
	}
	ep.borrowed = nil
}

func closeKey(key *uct.RemoteKey) {
	if key != nil {
		_ = key.Close() // what will not close stays with the domain
	}
}
