package soak

import (
	"slices"
	"syscall"
	"time"

	"github.com/gouct/gouct/mlx5sim"
	"github.com/gouct/gouct/uct/ucttest"
)

// shuffle returns the bed's faults in a new order. Outages, which outlast the
// timeout, are left out if there is not the time.
func (d *director) shuffle(left time.Duration) []func() {
	deck := []func(){d.finishOne, d.finishOne, d.abortOne, d.abortOne, d.kill}
	var outages []func()
	if d.bed.processes && d.bed.layer != throughUCT {
		deck = append(deck, d.exit)
	}
	if d.bed.processes || d.bed.layer == throughUCT { // a Conn makes its own progress
		deck, outages = append(deck, d.stutter), append(outages, d.freeze)
	}
	switch {
	case d.bed.cut == nil:
	case d.bed.rails: // whose connections fall back to TCP rather than fail
		deck, outages = append(deck, d.flap, d.flapRail), append(outages, d.severRail)
	default:
		deck, outages = append(deck, d.flap), append(outages, d.sever)
	}
	if d.bed.adapters != nil {
		deck = append(deck, d.mischief, d.mischief, d.refuseCommand)
	}
	if left > 4*timeout && len(outages) > 0 && oneIn(d.random, 12) {
		deck = append(deck, pick(d.random, outages...))
	}
	d.random.Shuffle(len(deck), func(i, j int) { deck[i], deck[j] = deck[j], deck[i] })
	return deck
}

// withLive runs f on a connection that is not doomed, if there is one.
func (d *director) withLive(f func(*connection)) {
	if live := slices.DeleteFunc(slices.Clone(d.connections), func(c *connection) bool { return !c.deadline.IsZero() }); len(live) > 0 {
		f(pick(d.random, live...))
	}
}

func (d *director) finishOne() { d.withLive(d.finish) }

// abortOne closes one end with operations in flight.
func (d *director) abortOne() {
	d.withLive(func(c *connection) {
		d.totals.Aborted++
		side := d.random.IntN(2)
		d.leave(c, side)
		abortEnd(d.peer(c, side), c.id)
	})
}

// leave notes that an end is about to close or die. What a Conn has reported as sent
// must still arrive, unless the link may be cut.
func (d *director) leave(c *connection, side int) {
	if d.bed.layer != throughUCT && d.bed.cut == nil && !c.excused {
		c.owed[1-side] = c.status[side].Sent
	}
	d.doom(c)
}

// kill ends a host without warning and starts it again.
func (d *director) kill() {
	h := 1 + d.random.IntN(hostCount-1)
	d.totals.Kills++
	d.collect(h)
	d.pause(time.Millisecond) // for it to get back to work
	switch peer := d.hosts[h].Peer; {
	case d.bed.processes:
		if oneIn(d.random, 4) {
			peer.Stop()
			d.pause(blip)
		}
		d.hosts[h].Peer = nil
		peer.Kill()
	case d.bed.cut != nil && oneIn(d.random, 2): // with no goodbye
		d.bed.cut(h, true)
		d.stopHost(h)
		d.bed.cut(h, false)
	default:
		d.stopHost(h)
	}
	if d.bed.layer == throughUCX {
		d.excuseOpen(h) // it promises delivery only after Close, and reports any other end as a failure
	}
	d.restart(h)
}

// exit has a host close its connections and end at once. All that it has sent is owed.
func (d *director) exit() {
	h := 1 + d.random.IntN(hostCount-1)
	d.totals.Exits++
	peer := d.hosts[h].Peer
	closeConnections(peer, ucttest.None{})
	d.collect(h)
	d.hosts[h].Peer = nil
	peer.Kill()
	d.restart(h)
}

// restart replaces a host that has gone.
func (d *director) restart(h int) {
	for _, c := range d.connections {
		if side := c.side(h); side >= 0 {
			c.open[side] = false
			d.leave(c, side)
		}
	}
	d.startHost(h)
}

// blip is the longest disturbance that is meant to be outlived.
const blip = 60 * time.Millisecond

// disturb runs f, which troubles a host for a while. Its connections must outlive
// that, unless it took a good part of the timeout.
func (d *director) disturb(h int, f func()) {
	start := time.Now()
	f()
	if time.Since(start) > timeout/4 {
		d.excuse(h)
	}
}

func (d *director) excuse(h int) {
	d.hosts[h].shaky = d.clock.now().Add(timeout)
	d.excuseOpen(h)
}

func (d *director) excuseOpen(h int) {
	for _, c := range d.connections {
		c.excused = c.excused || c.joins(h)
	}
}

// halt keeps a host from running: all of it if it is a process, else its worker.
func (d *director) halt(duration time.Duration) {
	h := d.random.IntN(hostCount)
	if d.bed.layer != throughUCT {
		h = 1 + d.random.IntN(hostCount-1)
	}
	d.totals.Stops++
	peer := d.hosts[h].Peer
	stop, resume := peer.Pause, peer.Resume
	if d.bed.processes && h > 0 {
		stop, resume = peer.Stop, peer.Continue
	}
	stand := func() {
		stop()
		time.Sleep(duration)
		resume()
	}
	if d.bed.layer != throughUCT {
		stand() // a Conn outlives any stop
	} else {
		d.disturb(h, stand)
	}
}

func (d *director) stutter() { d.halt(time.Duration(d.random.Int64N(int64(blip)))) }

func (d *director) freeze() {
	d.totals.Outages++
	d.halt(timeout * 3 / 2)
}

func (d *director) flap() {
	h := d.random.IntN(d.bed.cuttable)
	d.totals.Cuts++
	d.disturb(h, func() {
		d.bed.cut(h, true)
		d.pause(blip)
		d.bed.cut(h, false)
	})
	if d.bed.brittle {
		d.excuseOpen(h)
	}
}

// sever cuts a host off until all of its connections have failed, at both ends.
func (d *director) sever() {
	h := d.random.IntN(d.bed.cuttable)
	d.totals.Cuts++
	d.totals.Outages++
	severed := slices.DeleteFunc(slices.Clone(d.connections), func(c *connection) bool { return !c.joins(h) })
	d.bed.cut(h, true)
	for _, c := range severed {
		d.doom(c)
	}
	for _, c := range severed {
		d.finish(c)
	}
	d.bed.cut(h, false)
	d.excuse(h)
}

// cutRail cuts one of a host's adapters. Its connections must go on over the other.
func (d *director) cutRail(duration time.Duration) {
	adapter := pick(d.random, d.bed.adapters[d.random.IntN(hostCount)]...)
	d.totals.Cuts++
	adapter.SetFaults(mlx5sim.Faults{Unreachable: true})
	time.Sleep(duration)
	adapter.SetFaults(mlx5sim.Faults{})
}

func (d *director) flapRail() { d.cutRail(time.Duration(d.random.Int64N(int64(blip)))) }

func (d *director) severRail() {
	d.totals.Outages++
	d.cutRail(timeout * 3 / 2)
}

// mischief makes a model adapter as slow and unlucky as a card may be.
func (d *director) mischief() {
	h, r := d.random.IntN(hostCount), d.random
	adapter := pick(r, d.bed.adapters[h]...)
	d.totals.Mischiefs++
	lasting := mlx5sim.Faults{Delay: r.IntN(4), FlushReceives: oneIn(r, 2), DatagramLoss: pick(r, 0, 0, 0.01, 0.05)}
	passing := lasting
	passing.HoldWrites, passing.HoldResponses, passing.Stall, passing.RNR = oneIn(r, 2), oneIn(r, 4), oneIn(r, 4), oneIn(r, 4)
	passing.DatagramLoss = r.Float64()
	d.disturb(h, func() {
		adapter.SetFaults(passing)
		d.pause(blip)
		adapter.SetFaults(lasting)
	})
}

// refuseCommand makes a model adapter refuse one step of making a connection.
func (d *director) refuseCommand() {
	h := d.random.IntN(hostCount)
	happened := d.bed.adapters[h][0].Fail(mlx5sim.Failure{
		Call:  pick(d.random, "CREATE_MKEY", "CREATE_QP", "RST2INIT_QP", "INIT2RTR_QP", "RTR2RTS_QP"),
		Errno: pick(d.random, 0, syscall.ENOMEM), Syndrome: 0x50a4,
	})
	hosts, before := [2]int{h, (h + 1) % hostCount}, len(d.connections)
	if oneIn(d.random, 2) {
		slices.Reverse(hosts[:])
	}
	failure := d.connect(hosts)
	switch {
	case happened():
		d.totals.Refusals++
		// A Conn registers memory as it goes, so the refusal may have hit any.
		if d.bed.layer != throughUCT {
			d.excuse(h)
		}
	case failure != "" && !d.shaky(hosts):
		d.t.Fatalf("connecting hosts %v: %s", hosts, failure)
	}
	if len(d.connections) > before {
		d.finish(d.connections[before])
	}
}
