package wait

import (
	"runtime"
	"time"

	"github.com/gouct/gouct/internal/cpu/clock"
)

// A history is how the recent waits of a Spinner or a group went.
//
// Its score rises with each wait that polling has paid for, and falls with each that it has
// not. When the score runs out, polling pauses, for twice as long each time in a row.
//
// Two peers that both sleep each see long waits, because the other must wake first, though
// both would see short ones if they polled. So pauses end at round times of the wall clock,
// which makes both try again together, and that first trial may take longer than a wait may.
type history struct {
	score int
	pause time.Duration // the length of the last, or zero once polling has proved itself

	paused   bool
	resume   time.Duration
	lastWait time.Duration
	streak   int // of waits that have begun soon after each other

	trial   bool
	began   time.Duration // the last wait
	alone   bool          // that was as short as a glance, and nobody else wanted the processor
	threads offer
	gaveWay int           // to another thread, without polling first, this often in a row
	awake   time.Duration // since when it has had no breath, or zero
	census
}

const (
	maxScore = missCost * missCost
	// A trial has this many budgets.
	trialBudgets = 3
)

// due reports whether this wait should poll.
func (h *history) due() bool {
	h.trial = false
	if !h.paused {
		return true
	}
	// Waits that are far apart cannot all be short, so they get no trial.
	at := clock.Now()
	h.streak++
	if at-h.lastWait > trialBudgets*budget {
		h.streak = 0
	}
	h.lastWait = at
	if h.streak >= 2*missCost && at >= h.resume {
		h.paused, h.trial, h.score = false, true, missCost
	}
	return !h.paused
}

// allowance returns how long this wait may poll, given an ordinary one's time.
func (h *history) allowance(ordinary time.Duration) time.Duration {
	if h.trial {
		return trialBudgets * ordinary
	}
	return ordinary
}

// came scores a wait that has ended while it polled. If that took long, it has not paid.
func (h *history) came(soon bool) bool {
	switch {
	case soon && h.score < maxScore:
		h.score++
	case soon:
		h.pause = 0
	case !h.trial:
		h.missed()
	}
	return true
}

func (h *history) missed() bool {
	h.awake, h.score = 0, h.score-missCost
	if h.score < 0 && !h.paused {
		h.pause = min(max(2*h.pause, breath), maxPause)
		h.paused, h.streak, h.resume = true, 0, clock.Now()+h.pause-time.Duration(time.Now().UnixNano())%h.pause
	}
	return false
}

// mustSleep gives a program with one processor its breath, and reports whether that takes a sleep.
func (h *history) mustSleep(at time.Duration) bool {
	if h.awake != 0 && at-h.awake < breath {
		return false
	}
	due := h.awake != 0 && runtime.GOMAXPROCS(0) == 1
	h.awake = at
	return due && !breathe()
}
