package ucpnet

import (
	"net/netip"
	"sync"
	"time"
)

const (
	// absenceLife is how long a dialer goes by not having found a listener. It spares a
	// run of dials to a plain server the search.
	absenceLife = 10 * time.Millisecond
	// failureLife is how long it avoids one that has kept it waiting, or has failed.
	failureLife = time.Second
	maxSetbacks = 1024
)

// setbacks are the addresses to which a dialer's connections have just stayed on TCP.
type setbacks struct {
	mu        sync.Mutex
	byAddress map[netip.AddrPort]setback
}

type setback struct {
	why       *obstacle
	until     time.Time
	listeners uint64 // listenersStarted at the time
}

func (s *setbacks) note(a *attempt) {
	if a.avoid == 0 {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.byAddress == nil || len(s.byAddress) == maxSetbacks {
		s.byAddress = map[netip.AddrPort]setback{}
	}
	s.byAddress[a.to] = setback{a.why, time.Now().Add(a.avoid), listenersStarted.Load()}
}

func (s *setbacks) find(to netip.AddrPort) *obstacle {
	s.mu.Lock()
	defer s.mu.Unlock()
	if known, ok := s.byAddress[to]; ok && known.listeners == listenersStarted.Load() && time.Now().Before(known.until) {
		return known.why
	}
	return nil
}
