package ring

import (
	"slices"
	"sync"
	"time"
)

const (
	// spareTime and maxSpares bound what is kept for connections that may never come.
	spareTime = 100 * time.Millisecond
	maxSpares = 16
)

// spares are the channels of connections that have just been closed. Setting a channel
// up and taking it down costs more than all the rest of a short connection, so two
// processes that connect again at once use the same one.
type spares struct {
	mu     sync.Mutex
	kept   []spare // oldest first
	timer  *time.Timer
	closed bool
}

type spare struct {
	*channel
	place string // the address that a dialer's channel leads to
	since time.Time
}

// keep reports whether it has taken the channel over.
func (s *spares) keep(place string, c *channel) bool {
	if s == nil {
		return false
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed || len(s.kept) == maxSpares {
		return false
	}
	s.kept = append(s.kept, spare{c, place, time.Now()})
	if s.timer == nil {
		s.timer = time.AfterFunc(spareTime, s.expire)
	}
	return true
}

// take removes and returns a channel that both sides have closed, and that suits.
func (s *spares) take(suits func(spare) bool) *channel {
	if s == nil {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for i, kept := range slices.Backward(s.kept) {
		if suits(kept) && kept.closedBy(1-kept.side) {
			s.kept = slices.Delete(s.kept, i, i+1)
			return kept.channel
		}
	}
	return nil
}

func (s *spares) expire() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for len(s.kept) > 0 && (s.closed || time.Since(s.kept[0].since) >= spareTime) {
		_ = s.kept[0].close() // its connection has ended in order
		s.kept = slices.Delete(s.kept, 0, 1)
	}
	if s.timer != nil {
		s.timer.Stop()
		s.timer = nil
	}
	if len(s.kept) > 0 {
		s.timer = time.AfterFunc(spareTime-time.Since(s.kept[0].since), s.expire)
	}
}

func (s *spares) close() {
	if s == nil {
		return
	}
	s.mu.Lock()
	s.closed = true
	s.mu.Unlock()
	s.expire()
}
