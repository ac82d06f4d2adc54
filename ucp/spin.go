package ucp

import (
	"sync/atomic"

	"github.com/gouct/gouct/internal/wait"
	"github.com/gouct/gouct/ucp/internal/link"
	"github.com/gouct/gouct/ucp/internal/wire"
)

// spinFor returns a pump's unlockAndSpin: the way of polling that suits its link.
func (s *session) spinFor(p *pump) func() bool {
	spinner := &wait.Spinner{Off: s.config.NoSpin}
	p.spinner = spinner
	var spin func(poll func() bool) bool
	switch polling := s.traits.Polling; {
	case polling == link.PollMemory && p.direction == link.In:
		return s.watchRing(p)
	case polling == link.PollMemory:
		spin = func(poll func() bool) bool { return spinner.Hold(poll) || spinner.Watch(poll) }
	case polling == link.PollDevice:
		spin = spinner.Spin
	case polling == link.PollKernel && p.direction == link.In:
		// Only an answer is worth system calls. A stream is read best in the kernel's batches.
		muted := func() bool {
			s.in.socket.Mute()
			return p.try()
		}
		spin = func(func() bool) bool { return s.hasSpoken() && spinner.SpinIfIdle(muted) }
	}
	return func() bool {
		p.Unlock()
		return spin != nil && spin(p.try)
	}
}

// hasSpoken reports whether this side has sent anything since the last time that it was asked.
func (s *session) hasSpoken() bool { return s.out.spoke.Load() && s.out.spoke.Swap(false) }

// watchRing polls the word that the peer will write next, and takes no lock for that.
func (s *session) watchRing(p *pump) func() bool {
	var next *uint64
	var lim limit
	ready := func() bool { return atomic.LoadUint64(next) != 0 || p.stirred.Load() || lim.Err() != nil }
	return func() bool {
		next, lim, p.watching = s.shared.Next(), p.leader.limit, true
		if p.stirred.Load() {
			p.stirred.Store(false)
		}
		readable, continues := s.readable(), s.in.sink != nil || s.in.frame.Flags&wire.More != 0
		p.Unlock()
		return readable || p.spinner.Glance(next, false) || continues && p.spinner.Hold(ready) || p.spinner.Watch(ready)
	}
}
