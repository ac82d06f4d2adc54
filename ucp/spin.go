package ucp

import (
	"sync/atomic"

	"github.com/gouct/gouct/internal/wait"
	"github.com/gouct/gouct/ucp/internal/link"
	"github.com/gouct/gouct/ucp/internal/wire"
)

// Each direction polls in the way that suits its link, before it sleeps.

func (s inSide) unlockAndSpin() bool {
	p := &s.in.pump
	if s.traits.Polling == link.PollMemory {
		return s.unlockAndWatchRing()
	}
	p.Unlock()
	switch s.traits.Polling {
	case link.PollDevice:
		return p.spinner.Spin(p.tryStep)
	case link.PollKernel:
		// Only an answer is worth system calls. A stream is read best in the kernel's batches.
		return s.hasSpoken() && p.spinner.SpinIfIdle(func() bool {
			p.socket.Mute()
			return p.tryStep()
		})
	default:
		return false
	}
}

func (s outSide) unlockAndSpin() bool {
	p := &s.out.pump
	if p.spinner == nil { // most writers never wait
		p.spinner = &wait.Spinner{Off: s.config.NoSpin}
	}
	p.Unlock()
	switch s.traits.Polling {
	case link.PollMemory:
		return p.spinner.Hold(p.tryStep) || p.spinner.Watch(p.try())
	case link.PollDevice:
		return p.spinner.Spin(p.tryStep)
	default:
		return false
	}
}

// hasSpoken reports whether this side has sent anything since the last time that it was asked.
func (s *session) hasSpoken() bool { return s.out.spoke.Load() && s.out.spoke.Swap(false) }

// A ringWatch is what the leader polls on shared memory, with no lock.
type ringWatch struct {
	next  *uint64 // the word that the peer will write next
	limit limit
	ready func() bool
}

func (s *session) unlockAndWatchRing() bool {
	p, w := &s.in.pump, &s.in.ringWatch
	if w.ready == nil {
		w.ready = func() bool { return atomic.LoadUint64(w.next) != 0 || p.stirred.Load() || w.limit.Err() != nil }
	}
	w.next, w.limit, p.watching = s.shared.Next(), p.leader.limit, true
	if p.stirred.Load() {
		p.stirred.Store(false)
	}
	readable, continues := s.readable(), s.in.sink != nil || s.in.frame.Flags&wire.More != 0
	p.Unlock()
	return readable || p.spinner.Glance(w.next, false) || continues && p.spinner.Hold(w.ready) || p.spinner.Watch(w.ready)
}
