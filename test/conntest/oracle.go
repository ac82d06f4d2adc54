package conntest

import (
	"errors"
	"fmt"
	"slices"
	"time"
)

// leastBuffer is what any socket takes without its peer reading.
const leastBuffer = 16 << 10

// mustEnd reports whether a socket would end a pending call with no further help.
func (h *history) mustEnd(c *call) bool {
	me, peer := c.side, c.side.peer()
	switch {
	case !h.running(me):
		return false
	case c.Op != read && c.Op != write:
		return true
	}
	deadlines := h.deadlines(c)
	if !deadlines[len(deadlines)-1].IsZero() || h.done(never, me, closeConn) || h.done(never, peer, closeConn, kill) {
		return true
	}
	if c.Op == write {
		return h.done(c.began, me, closeWrite) || c.Offset+c.Size-h.moved(peer, read) <= leastBuffer
	}
	// What was reported as written arrives even while its writer is stopped.
	return h.moved(peer, write) > c.Offset || h.running(peer) && h.sent(never, peer) > c.Offset || h.done(never, peer, closeWrite)
}

// judge looks through a whole history for an outcome that a socket could not give.
func (h *history) judge() error {
	for _, c := range h.calls {
		if c.ended == never {
			continue
		}
		if err := h.allowed(c); err != nil {
			return fmt.Errorf("a socket could not give %v: %w", c, err)
		}
	}
	return nil
}

func unless(ok bool, reason string) error {
	if ok {
		return nil
	}
	return errors.New(reason)
}

var errNever = errors.New("this call never has that outcome")

func (h *history) allowed(c *call) error {
	me, got := c.side, c.outcome()
	switch {
	case c.Op == stop || c.Op == resume || c.Op == kill:
		return nil
	case h.done(c.began, me, closeConn):
		return unless(got == closed && c.result.N == 0, "after Close, every call gives net.ErrClosed")
	case c.Op == read || c.Op == write:
		return h.allowedTransfer(c)
	case got == succeeded:
		return nil
	case c.Op == closeWrite && got == notConnected:
		return unless(h.begun(c.ended, me.peer(), closeWrite, closeConn, kill), "the peer is still connected")
	case c.Op == closeConn:
		// Here a connection may do better than a socket, and report a loss that it knows of.
		return unless(h.lost(c.ended, me), "nothing was lost")
	}
	return errNever
}

// lost reports whether the peer may have gone without reading all that a side had
// sent by a moment. Only that makes a socket reset its connection, so the first Write
// after a clean close succeeds.
func (h *history) lost(by int, s side) bool {
	framed := h.WindowOverTCP > 0 && (h.begun(by, s, closeWrite) || max(h.sent(by, s), h.sent(by, s.peer())) >= h.WindowOverTCP)
	return h.begun(by, s.peer(), closeConn, kill) && h.sent(by, s) > h.moved(s.peer(), read) || framed && h.begun(by, s.peer(), kill)
}

func (h *history) allowedTransfer(c *call) error {
	got, n, deadlines := c.outcome(), c.result.N, h.deadlines(c)
	expired := !slices.ContainsFunc(deadlines, func(d time.Time) bool { return !d.Equal(longAgo) })
	unconfirmed := h.ConfirmsWrites && (got == timedOut || got == closed)
	switch {
	case n < 0 || n > c.Size:
		return errors.New("the count is outside the buffer")
	case c.Op == read && (n > 0) != (got == succeeded || got == wrongBytes):
		return errors.New("a Read gives either bytes or an error")
	case c.Op == write && (n == c.Size) != (got == succeeded) && !unconfirmed:
		return errors.New("a Write gives an error exactly when it is short")
	case got == closed:
		return unless(h.begun(c.ended, c.side, closeConn), "this side had not closed")
	case expired:
		return unless(got == timedOut && n == 0, "the deadline had passed before the call")
	case got == timedOut:
		passed := func(d time.Time) bool { return !d.IsZero() && !c.result.At.Before(d) }
		return unless(slices.ContainsFunc(deadlines, passed), "no deadline had passed")
	case c.Op == read:
		return h.allowedRead(c)
	}
	return h.allowedWrite(c)
}

func (h *history) allowedRead(c *call) error {
	me, peer := c.side, c.side.peer()
	switch c.outcome() {
	case succeeded:
		return errors.Join(
			unless(c.Offset+c.result.N <= h.sent(c.ended, peer), "the peer's Writes reported fewer bytes"),
			unless(!h.gave(c.began, me, read, endOfFile, reset), "the stream had ended"))
	case endOfFile:
		// A socket reports a reset to one call, and after that reads as ended.
		wasReset := h.lost(c.ended, me) && (h.gave(c.began, me, read, reset) || h.gave(c.ended, me, write, reset, brokenPipe))
		return errors.Join(
			unless(h.begun(c.ended, peer, closeWrite, closeConn, kill), "the peer had not ended its stream"),
			unless(c.Offset >= h.moved(peer, write) || wasReset, "bytes that the peer's Writes reported are missing"))
	case reset:
		// A connection may do better than a socket, and go on reporting it.
		return errors.Join(
			unless(h.lost(c.ended, me), "the peer had not left anything unread"),
			unless(!h.gave(c.began, me, read, endOfFile), "the stream had ended"))
	}
	return errNever
}

func (h *history) allowedWrite(c *call) error {
	me := c.side
	if c.result.N > 0 && (h.done(c.began, me, closeWrite) || h.gave(c.began, me, write, reset, brokenPipe)) {
		return errors.New("the stream had ended")
	}
	switch c.outcome() {
	case succeeded:
		return nil
	case brokenPipe:
		return unless(h.begun(c.ended, me, closeWrite) || h.lost(c.ended, me), "nothing had been sent to a peer that was gone")
	case reset:
		return unless(h.lost(c.ended, me), "nothing had been sent to a peer that was gone")
	}
	return errNever
}
