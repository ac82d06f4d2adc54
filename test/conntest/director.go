package conntest

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/gouct/gouct/internal/testenv"
)

// A director plays scripts, and records their histories.
type director struct {
	t       *testing.T
	subject Subject
	program testenv.Program
	// peer is the other side's process, if that has one and it is alive.
	peer    *testenv.Peer
	relayed chan struct{} // closed once the peer's last result is in results
	agents  [2]func(command)
	results chan result

	*history
	// err ends the script: the steps after it do nothing.
	err error
}

func newDirector(t *testing.T, s Subject, program testenv.Program) *director {
	// There is room for all the calls that can be pending, so no agent waits.
	return &director{t: t, subject: s, program: program, results: make(chan result, 16)}
}

// play returns an error if a call that must end did not.
func (d *director) play(random *rand.Rand) (*history, error) {
	d.history = &history{Differences: d.subject.Differences}
	d.connect(side(random.IntN(2)))
	for range 5 + random.IntN(25) {
		d.step(random)
	}
	d.finish()
	return d.history, d.err
}

func (d *director) connect(server side) {
	report := func(r result) { d.results <- r }
	d.agents[here] = newAgent(d.subject, report).do
	switch {
	case d.subject.OneProcess:
		d.agents[there] = newAgent(d.subject, report).do
	case d.peer == nil:
		peer, relayed := d.program.Start(), make(chan struct{})
		d.peer, d.relayed, d.agents[there] = peer, relayed, func(c command) { peer.Send(c) }
		go func() {
			defer close(relayed)
			for r := (result{}); peer.Next(&r); r = (result{}) {
				report(r)
			}
		}()
	}
	listening := d.call(server, command{Op: listen})
	d.demand(listening)
	accepting := d.start(server, command{Op: accept})
	d.demand(d.call(server.peer(), command{Op: dial, Address: listening.result.Text}))
	d.await(accepting)
	d.demand(accepting)
}

func (d *director) demand(c *call) {
	if d.err == nil && c.outcome() != succeeded {
		d.err = fmt.Errorf("could not connect: %v", c)
	}
}

var sizes = []int{1, 1, 100, 100, 100, 4 << 10, 4 << 10, 70_000, 70_000, 1 << 20, maxWrite}

// step does one random thing, or nothing if that cannot be done now.
func (d *director) step(random *rand.Rand) {
	// Every step draws the same numbers, so that timing does not change the later ones.
	s, choice, size := side(random.IntN(2)), random.IntN(100), sizes[random.IntN(len(sizes))]
	soon := time.Now().Add(time.Duration(random.IntN(5000)) * time.Microsecond)
	deadline := []time.Time{{}, {}, longAgo, soon, soon}[random.IntN(5)]
	pause := time.Duration(random.IntN(2000)) * time.Microsecond
	switch {
	case choice < 15:
		d.settle()
	case choice < 22:
		time.Sleep(pause)
	case choice < 27 && d.peer != nil && d.stopped(there):
		d.signal(resume, d.peer.Resume)
	case choice < 27 && d.peer != nil:
		d.signal(stop, d.peer.Stop)
	case choice < 27:
	case choice < 29:
		d.kill()
	case !d.running(s):
	case choice < 52:
		d.transfer(s, read, size)
	case choice < 80:
		d.transfer(s, write, size)
	case choice < 86:
		d.call(s, command{Op: readDeadline, Deadline: deadline})
	case choice < 92:
		d.call(s, command{Op: writeDeadline, Deadline: deadline})
	case choice < 96:
		d.call(s, command{Op: closeWrite})
	default:
		d.close(s)
	}
}

// finish reads each open side to its end, so that a loss shows, and closes it.
func (d *director) finish() {
	d.settle()
	if d.peer != nil && d.stopped(there) {
		d.signal(resume, d.peer.Resume)
	}
	open := slices.DeleteFunc([]side{here, there}, func(s side) bool { return d.begun(never, s, closeConn, kill) })
	for _, s := range open {
		d.call(s, command{Op: readDeadline})
	}
	d.settle()
	drainFrom := d.tick()
	drain := func() {
		for before := -1; before != d.clock; d.settle() {
			before = d.clock
			for _, s := range open {
				last := d.last(s, read)
				if last == nil || last.began < drainFrom || last.outcome() == succeeded {
					d.transfer(s, read, 1<<20)
				}
			}
		}
	}
	drain()
	for _, s := range open {
		d.call(s, command{Op: closeWrite})
	}
	d.settle()
	drain()
	for _, s := range open {
		d.close(s)
	}
	d.settle()
}

// transfer starts a Read or Write, once the one before it has ended if that must.
func (d *director) transfer(s side, o op, size int) {
	if c := d.pending(s, o); c != nil {
		d.await(c)
	}
	if d.pending(s, o) == nil {
		d.start(s, command{Op: o, Offset: d.moved(s, o), Size: size})
	}
}

func (d *director) close(s side) {
	if !d.begun(never, s, closeConn) {
		d.call(s, command{Op: closeConn})
	}
}

func (d *director) kill() {
	if d.peer == nil {
		return
	}
	d.signal(kill, d.dismiss)
	for len(d.results) > 0 {
		d.record(<-d.results)
	}
}

// dismiss ends the other process, if there is one.
func (d *director) dismiss() {
	if d.peer != nil {
		d.peer.Kill()
		<-d.relayed
		d.peer = nil
	}
}

func (d *director) signal(o op, send func()) {
	if d.err == nil {
		c := d.add(there, command{Op: o})
		send()
		d.record(result{ID: c.ID, Outcome: succeeded})
	}
}

func (d *director) add(s side, c command) *call {
	c.ID = len(d.calls)
	d.calls = append(d.calls, &call{command: c, side: s, began: d.tick(), ended: never})
	return d.calls[c.ID]
}

func (d *director) record(r result) { d.calls[r.ID].result, d.calls[r.ID].ended = r, d.tick() }

func (d *director) start(s side, c command) *call {
	if d.err != nil {
		return new(call)
	}
	started := d.add(s, c)
	d.agents[s](started.command)
	return started
}

// call makes a call that never blocks.
func (d *director) call(s side, c command) *call {
	started := d.start(s, c)
	d.await(started)
	return started
}

func (d *director) await(c *call) { d.awaitWhile(func() *call { return d.due(c) }) }

// settle waits until only calls that may block are left.
func (d *director) settle() { d.awaitWhile(func() *call { return d.due(d.calls...) }) }

// due returns one of the calls that is pending and must end, or nil.
func (d *director) due(calls ...*call) *call {
	for _, c := range calls {
		if c.ended == never && d.mustEnd(c) {
			return c
		}
	}
	return nil
}

// awaitWhile asks anew after each result, which may have changed what must end.
func (d *director) awaitWhile(due func() *call) {
	ctx, cancel := testenv.Patience(context.Background(), cmp.Or(d.subject.Patience, 10*time.Second))
	defer cancel()
	for d.err == nil && due() != nil {
		select {
		case r := <-d.results:
			d.record(r)
		case <-ctx.Done():
			d.err = fmt.Errorf("a socket would have ended %v: %w", due(), context.Cause(ctx))
		}
	}
}
