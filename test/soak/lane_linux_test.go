package soak

import (
	"errors"
	"iter"
	"time"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// A lane is a coroutine that posts operations on an endpoint. The callbacks that
// it waits for resume it, so it posts from every place that a program may.
type lane struct {
	*endpoint
	slot
	next    func() (struct{}, bool)
	yield   func(struct{}) bool
	timer   *uct.Timer
	active  bool
	napping bool
	awaits  string
	// recent are watched for a second end.
	recent [32]*operation
	posted int
}

// An operation is one completion, used once.
type operation struct {
	ucs.Completion
	ends int
}

func (p *endpoint) spawn(s slot, body func(*lane) error) {
	l := &lane{endpoint: p, slot: s}
	l.timer = p.node.Worker.NewTimer(l.wake)
	l.next, _ = iter.Pull(func(yield func(struct{}) bool) {
		l.yield = yield
		p.refused(body(l))
		for _, op := range l.recent {
			l.endedOnce(op)
		}
		delete(p.lanes, l)
		p.running.Add(-1)
	})
	p.lanes[l] = true
	p.running.Add(1)
	l.resume()
}

func (l *lane) resume() {
	if !l.active {
		l.active = true
		l.next()
		l.active = false
	}
}

func (l *lane) until(what string, done func() bool) {
	for l.awaits = what; !done(); {
		l.yield(struct{}{})
	}
}

func (l *lane) nap(d time.Duration) {
	l.napping = true
	l.timer.Reset(d)
	l.until("timer", func() bool { return !l.napping })
}

func (l *lane) wake() {
	l.timer.Stop()
	l.napping = false
	l.resume()
}

// post repeats an operation of n bytes until it has resources.
func (l *lane) post(n int, try func() error) error {
	err := try()
	for errors.Is(err, ucs.ErrNoResource) {
		if l.queues {
			err = l.enqueue(try)
		} else {
			l.nap(20 * time.Microsecond)
			err = try()
		}
	}
	if err == nil {
		l.count(n)
	}
	return err
}

// enqueue runs try from the endpoint's queue. A purged request had no resources.
func (l *lane) enqueue(try func() error) (err error) {
	ended := false
	finish := func(outcome error) {
		if ended {
			l.fault("a queued request ended twice: with %v, then with %v", err, outcome)
		}
		ended, err = true, outcome
		l.resume()
	}
	request := &uct.Request{
		Run: func() uct.Outcome {
			outcome := try()
			if errors.Is(outcome, ucs.ErrNoResource) {
				return uct.Blocked
			}
			finish(outcome)
			return uct.Finished
		},
		Dropped: func(reason error) {
			if l.ep.Err() == nil && errors.Is(reason, ucs.ErrCanceled) {
				reason = ucs.ErrNoResource
			}
			finish(reason)
		},
	}
	if err := l.ep.Enqueue(request); err != nil {
		return err
	}
	l.until("queue", func() bool { return ended })
	return err
}

// begin is post for an operation with a completion, which wait must be given.
func (l *lane) begin(n int, try func(*ucs.Completion) error) (*operation, error) {
	op, posting := new(operation), false
	op.Done = func(error) {
		op.ends++
		if posting {
			l.fault("a completion ran inside the call that posted it")
		}
		l.resume()
	}
	err := l.post(n, func() error {
		posting = true
		err := try(&op.Completion)
		posting = false
		if err != nil && op.Pending() != 0 {
			l.fault("an operation is pending, though it was refused with: %v", err)
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	oldest := &l.recent[l.posted%len(l.recent)]
	l.endedOnce(*oldest)
	*oldest = op
	l.posted++
	return op, nil
}

func (l *lane) endedOnce(op *operation) {
	if op != nil && (op.ends != 1 || op.Pending() != 0) {
		l.fault("an operation ended %d times, leaving %d pending", op.ends, op.Pending())
	}
}

func (l *lane) wait(op *operation) error {
	if op == nil {
		return nil
	}
	l.until("completion", func() bool { return op.ends > 0 })
	return op.Err()
}

// do is begin and wait.
func (l *lane) do(n int, try func(*ucs.Completion) error) error {
	op, err := l.begin(n, try)
	if err != nil {
		return err
	}
	return l.wait(op)
}

func (l *lane) flush(scope uct.FlushScope) error {
	return l.do(0, func(c *ucs.Completion) error { return l.ep.Flush(scope, c) })
}

// settle waits until operations that were posted with no completion have let go
// of their buffers, even if the endpoint has stopped.
func (l *lane) settle() error {
	err := l.flush(uct.FlushLocal)
	if err != nil {
		_ = l.flush(uct.FlushCancel) // refused only after Close, which has waited
	}
	return err
}
