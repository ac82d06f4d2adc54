package conntest

import (
	"fmt"
	"math"
	"slices"
	"strings"
	"time"
)

// A side is one end of the connection.
type side int

const (
	// here is in the test's process.
	here side = iota
	// there is in the process that can be stopped and killed.
	there
)

func (s side) peer() side     { return 1 - s }
func (s side) String() string { return [...]string{"here", "there"}[s] }

// A call is a command and what came of it.
type call struct {
	command
	side   side
	result result
	// began and ended are moments on the director's clock, which counts events. The
	// call really ran at some time between them.
	began, ended int
}

// never is when an unfinished call ends.
const never = math.MaxInt

func (c *call) outcome() outcome {
	if c.ended == never {
		return unfinished
	}
	return c.result.Outcome
}

func (c *call) String() string {
	var argument string
	switch {
	case c.Op == read || c.Op == write:
		argument = fmt.Sprintf("%d at %d", c.Size, c.Offset)
	case c.Deadline.Equal(longAgo):
		argument = "past"
	case !c.Deadline.IsZero():
		argument = "soon"
	}
	text := fmt.Sprintf("%v: %s(%s)", c.side, c.Op, argument)
	if c.ended == never {
		return fmt.Sprintf("[%d..] %s", c.began, text)
	}
	return fmt.Sprintf("[%d..%d] %s = %d, %s %s", c.began, c.ended, text, c.result.N, c.result.Outcome, c.result.Text)
}

// longAgo is the deadline that has passed before it is set.
var longAgo = time.Unix(1, 0)

// A history is the calls of one script, in the order in which they began. A side has
// at most one Read and one Write in progress, and its other calls run one at a time.
type history struct {
	calls []*call
	clock int
	Differences
}

func (h *history) tick() int {
	h.clock++
	return h.clock
}

func (h *history) String() string {
	var lines []string
	for _, c := range h.calls {
		lines = append(lines, c.String())
	}
	return strings.Join(lines, "\n")
}

// of returns a side's calls of some kinds.
func (h *history) of(s side, ops ...op) (found []*call) {
	for _, c := range h.calls {
		if c.side == s && slices.Contains(ops, c.Op) {
			found = append(found, c)
		}
	}
	return found
}

// last returns a side's latest call of some kinds, or nil.
func (h *history) last(s side, ops ...op) *call {
	if found := h.of(s, ops...); len(found) > 0 {
		return found[len(found)-1]
	}
	return nil
}

// pending returns the Read or Write that a side is in, or nil.
func (h *history) pending(s side, o op) *call {
	if c := h.last(s, o); c != nil && c.ended == never {
		return c
	}
	return nil
}

// begun reports whether such a call may have had its effect by a moment.
func (h *history) begun(by int, s side, ops ...op) bool {
	return slices.ContainsFunc(h.of(s, ops...), func(c *call) bool { return c.began < by })
}

// done reports whether such a call has surely had its effect by a moment.
func (h *history) done(by int, s side, ops ...op) bool {
	return slices.ContainsFunc(h.of(s, ops...), func(c *call) bool { return c.ended < by })
}

// gave reports whether such a call, begun before a moment, had one of the outcomes.
func (h *history) gave(by int, s side, o op, outcomes ...outcome) bool {
	return slices.ContainsFunc(h.of(s, o), func(c *call) bool { return c.began < by && slices.Contains(outcomes, c.outcome()) })
}

// moved returns how many bytes a side's reads or writes have reported.
func (h *history) moved(s side, o op) (total int) {
	for _, c := range h.of(s, o) {
		total += c.result.N
	}
	return total
}

// sent returns the most that a side can have put into the stream by a moment.
func (h *history) sent(by int, s side) (total int) {
	for _, c := range h.of(s, write) {
		switch {
		case c.began > by:
		case c.ended == never:
			total += c.Size
		default:
			total += c.result.N
		}
	}
	return total
}

// deadlines returns those that may have been in force during a Read or Write.
func (h *history) deadlines(c *call) []time.Time {
	all := []time.Time{{}}
	for _, set := range h.of(c.side, map[op]op{read: readDeadline, write: writeDeadline}[c.Op]) {
		switch {
		case set.ended < c.began:
			all[0] = set.Deadline
		case set.began < c.ended:
			all = append(all, set.Deadline)
		}
	}
	return all
}

func (h *history) stopped(s side) bool {
	c := h.last(s, stop, resume)
	return c != nil && c.Op == stop
}

// running reports whether a side can take commands.
func (h *history) running(s side) bool { return !h.stopped(s) && !h.begun(never, s, kill) }
