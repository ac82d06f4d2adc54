package wait

import (
	"time"

	"github.com/gouct/gouct/internal/cpu/clock"
)

// A Sharer lets others run between the pieces of a long copy, which would otherwise keep a
// short call waiting for a time slice of Go's or the kernel's. It offers the processor as
// often as a wait may poll. The zero value is ready.
type Sharer struct {
	last, next, yielded time.Duration
	goroutines, threads offer
	census
}

// An offer is when the processor is next offered to one kind of others. If they keep it for
// long again and again, they are not short calls, and the copy then goes on undisturbed for
// up to many times as long.
type offer struct {
	due     time.Duration
	backoff time.Duration
	taken   bool // the last let somebody run, briefly
}

func (o offer) make(yield func()) offer {
	start := clock.Now()
	if start < o.due {
		return o
	}
	yield()
	given := clock.Now() - start
	if given > breath {
		return offer{due: start + o.backoff*given, backoff: min(2*o.backoff+1, maxScore)}
	}
	return offer{backoff: max(o.backoff-1, 0), taken: given > 2*turn}
}

// Due follows each piece, and reports whether to call Share.
func (s *Sharer) Due() bool {
	at := clock.Now()
	if at-s.last > breath { // this is a new copy
		s.next = at + budget
	}
	s.last = at
	return at >= s.next
}

// Slept says that the caller has, and so has let others run. What follows is a new copy.
func (s *Sharer) Slept() { s.last = 0 }

// Share unlocks, lets others run, and locks again. The lock guards the Sharer.
func (s *Sharer) Share(unlock, lock func()) {
	// Even with nothing to run, a yield has an idle thread look for ready sockets. None may
	// be doing so, if this goroutine was found by the last that did.
	runnable, _ := s.count()
	yields := runnable > 0 || s.last-s.yielded > breath/2
	if yields {
		s.yielded = s.last
	}
	goroutines, threads := s.goroutines, s.threads
	s.next = s.last + budget
	unlock()
	if yields {
		goroutines = goroutines.make(yieldToGoroutines)
	}
	threads = threads.make(yieldThread)
	lock()
	s.goroutines, s.threads = goroutines, threads
}
