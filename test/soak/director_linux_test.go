package soak

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/uct/ucttest"
)

const (
	hostCount = 3
	// pairConnections is how many connections each pair of hosts keeps.
	pairConnections = 2
	// roundLength is the time between two checks of what host 0 holds.
	roundLength = 20 * time.Second
	// idleGrowth allows for the pools of an open interface, which stay at their
	// peak, and closedGrowth for the test's own records.
	idleGrowth, closedGrowth = 24 << 20, 1 << 20
)

// A director runs the soak on one bed.
type director struct {
	t      *testing.T // the round's
	soak   *testing.T
	bed    bed
	random *rand.Rand
	clock  *clock
	hosts  [hostCount]host

	connections []*connection
	totals      totals
}

type host struct {
	*ucttest.Peer
	// shaky is until when new connections may fail from an outage that is over.
	shaky time.Time
}

type connection struct {
	id    int
	hosts [2]int
	// open says which ends have been neither retired nor killed.
	open   [2]bool
	status [2]status
	// excused says that a fault may make the connection fail.
	excused bool
	// owed is what each end must receive though the other has gone.
	owed [2]traffic
	// deadline, if set, is when the open ends must have failed and gone quiet.
	deadline time.Time
}

type totals struct {
	work
	Connections, Verified, Aborted, Failed         int
	Kills, Exits, Stops, Cuts, Mischiefs, Refusals int
	Outages, Stalls                                int
}

// soak runs the whole soak on a bed.
func soak(t *testing.T, newBed func(*testing.T) bed) {
	testenv.CheckLeaks(t)
	heap := testenv.HeapInUse()
	t.Cleanup(func() { checkHeap(t, heap, closedGrowth, "after closing") })
	t.Run("open", func(t *testing.T) {
		d := &director{t: t, soak: t, bed: newBed(t), random: rand.New(rand.NewPCG(seed, 0)), clock: newClock(t)}
		d.startHost(0)
		defer d.stopHost(0)
		d.warmUp()
		d.hosts[0].Pause() // so that the goroutine which drives it is not taken for a leak
		idle, start := testenv.HeapInUse(), d.clock.now()
		for n := 1; d.clock.since(start) < length && !t.Failed(); n++ {
			t.Run(fmt.Sprint("round", n), func(t *testing.T) { d.round(t, min(length-d.clock.since(start), roundLength)) })
			d.t = t
			checkHeap(t, idle, idleGrowth, "between rounds")
		}
		t.Logf("seed %d, %v: %+v; the idle heap grew by %d KiB", seed, d.clock.since(start).Round(time.Second), d.totals, (testenv.HeapInUse()-idle)>>10)
		require.Positive(t, d.totals.Operations)
	})
}

// warmUp has host 0 accept and dial. It then has the sockets and devices that it opens on
// first use and keeps until it closes, which a round would take for leaks.
func (d *director) warmUp() {
	if d.bed.layer == throughUCT {
		return
	}
	d.startHost(1)
	defer d.stopHost(1)
	for _, hosts := range [][2]int{{1, 0}, {0, 1}} {
		upgraded, start := d.totals.Upgraded, d.clock.now()
		d.connectOnce(hosts)
		for d.bed.layer == throughUCPNet && d.totals.Upgraded == upgraded {
			require.Less(d.t, d.clock.since(start), patience, "connections stay on TCP")
			d.connectOnce(hosts)
		}
	}
}

func (d *director) connectOnce(hosts [2]int) {
	d.mustConnect(hosts)
	for len(d.connections) > 0 {
		d.finish(d.connections[0])
	}
}

func checkHeap(t *testing.T, before, allowed int, when string) {
	if grown := testenv.HeapInUse() - before; grown > allowed && !t.Failed() {
		t.Errorf("%s the heap has grown by %d KiB", when, grown>>10)
	}
}

// round starts and ends with host 0 alone and idle.
func (d *director) round(t *testing.T, length time.Duration) {
	d.t = t
	testenv.CheckLeaks(t)
	d.hosts[0].Resume()
	defer func() {
		time.Sleep(blip) // for it to notice that the others have gone
		d.hosts[0].Pause()
		forgetClosed(d.hosts[0].Peer, ucttest.None{})
	}()
	for h := 1; h < hostCount; h++ {
		d.startHost(h)
		defer d.stopHost(h)
	}
	end := d.clock.now().Add(length)
	var deck []func()
	for len(deck) > 0 || d.clock.now().Before(end) {
		d.replenish()
		d.pause(20 * time.Millisecond)
		if len(deck) == 0 {
			deck = d.shuffle(end.Sub(d.clock.now()))
		}
		deck[0]()
		deck = deck[1:]
		d.tend()
	}
	for len(d.connections) > 0 {
		d.finish(d.connections[0])
	}
}

func (d *director) pause(most time.Duration) { time.Sleep(time.Duration(d.random.Int64N(int64(most)))) }

func (d *director) startHost(h int) {
	d.hosts[h].Peer = ucttest.StartPeer(d.t, d.bed.subject(h), keepalive)
	moveIn(d.hosts[h].Peer, casting{d.bed.layer, d.bed.device(h), d.random.Uint64()})
	d.hosts[h].Detach()
}

// stopHost closes a host in good order, if it runs.
func (d *director) stopHost(h int) {
	if peer := d.hosts[h].Peer; peer != nil {
		d.hosts[h].Peer = nil
		moveOut(peer, ucttest.None{})
		peer.Close()
	}
}

// replenish replaces the connections that are on their way out.
func (d *director) replenish() {
	for a := range hostCount {
		for b := range a {
			live := 0
			for _, c := range d.connections {
				if c.joins(a) && c.joins(b) && c.deadline.IsZero() {
					live++
				}
			}
			for ; live < pairConnections; live++ {
				d.mustConnect(pick(d.random, [2]int{a, b}, [2]int{b, a}))
			}
		}
	}
}

func (c *connection) joins(h int) bool { return c.side(h) >= 0 }

// side returns which open end is on a host, or -1.
func (c *connection) side(h int) int {
	if side := slices.Index(c.hosts[:], h); side >= 0 && c.open[side] {
		return side
	}
	return -1
}

func (d *director) peer(c *connection, side int) *ucttest.Peer { return d.hosts[c.hosts[side]].Peer }

// noteStalls allows for what the machine's standing still may have done. Handshakes time
// out then, and so do the connections of transports that have timers of their own.
func (d *director) noteStalls() {
	now, stalls := d.clock.read()
	if stalls == d.totals.Stalls {
		return
	}
	d.totals.Stalls = stalls
	for h := range d.hosts {
		d.hosts[h].shaky = now.Add(timeout)
		if d.bed.layer == throughUCT || d.bed.cut != nil {
			d.excuseOpen(h)
		}
	}
}

func (d *director) shaky(hosts [2]int) bool {
	d.noteStalls()
	return d.clock.now().Before(d.hosts[hosts[0]].shaky) || d.clock.now().Before(d.hosts[hosts[1]].shaky)
}

func (d *director) mustConnect(hosts [2]int) {
	excused := d.shaky(hosts)
	if failure := d.connect(hosts); failure != "" && !excused && !d.shaky(hosts) {
		d.t.Fatalf("connecting hosts %v: %s", hosts, failure)
	}
}

// connect makes a connection and starts its traffic, or says why it could not.
func (d *director) connect(hosts [2]int) (failure string) {
	d.totals.Connections++
	c := &connection{id: d.totals.Connections, hosts: hosts, excused: d.shaky(hosts)}
	p := plan{Connection: c.id, Lanes: 1 + d.random.IntN(maxLanes), Slot: min(minSlot<<d.random.IntN(13), d.bed.maxSlot), Rails: d.bed.rails}
	if p.Rails && oneIn(d.random, 2) {
		p.Slot = d.bed.maxSlot // shorter transfers keep to one rail
	}
	p.Lanes = min(p.Lanes, 2*d.bed.maxSlot/p.Slot)
	p.Pace = min(pick(d.random, 4, 32, 1024), d.bed.maxPace)
	var offers [2]offer
	for side := 0; side < 2 && failure == ""; side++ {
		p.Seed, p.Dials, c.open[side] = d.random.Uint64(), side == 0, true
		o := openEnd(d.peer(c, side), p)
		offers[side], failure = o.Offer, o.Failure
	}
	eager := oneIn(d.random, 8) // one end sends before the other has connected
	for side := 0; side < 2 && failure == ""; side++ {
		failure = connectEnd(d.peer(c, side), meeting{c.id, offers[1-side]})
		if failure == "" && side == 0 && eager {
			startEnd(d.peer(c, 0), c.id)
		}
	}
	if failure != "" {
		d.retire(c, 0, 1)
		return failure
	}
	if !eager {
		startEnd(d.peer(c, 0), c.id)
	}
	startEnd(d.peer(c, 1), c.id)
	c.excused = c.excused || d.shaky(hosts)
	d.connections = append(d.connections, c)
	return ""
}

func (d *director) retire(c *connection, sides ...int) {
	for _, side := range sides {
		if c.open[side] {
			c.open[side] = false
			retireEnd(d.peer(c, side), c.id)
		}
	}
}

// doom says that the connection's open ends must fail.
func (d *director) doom(c *connection) {
	c.excused = true
	if c.deadline.IsZero() {
		c.deadline = d.clock.now().Add(patience)
	}
}

func (d *director) collect(h int) {
	r := takeReport(d.hosts[h].Peer, ucttest.None{})
	d.totals.Operations += r.Work.Operations
	d.totals.Bytes += r.Work.Bytes
	d.totals.Canceled += r.Work.Canceled
	d.totals.Evicted += r.Work.Evicted
	d.totals.Upgraded += r.Work.Upgraded
	d.totals.Spread += r.Work.Spread
	for _, c := range d.connections {
		if side := c.side(h); side >= 0 {
			c.status[side] = r.Ends[c.id]
		}
	}
}

// tend looks at every connection, and retires the ends that have failed.
func (d *director) tend() {
	for h, host := range d.hosts {
		if host.Peer != nil {
			d.collect(h)
		}
	}
	d.noteStalls()
	if d.soak.Failed() {
		d.t.FailNow()
	}
	for _, c := range d.connections {
		for side, s := range c.status {
			switch {
			case !c.open[side]:
			case s.Failure != "" && !c.excused:
				d.fail(c, "failed, though no fault explains that")
			case s.Failure != "" && s.Running == 0 && s.has(c.owed[side]):
				// The other end loses its window, so it fails even if it was not told.
				d.doom(c)
				d.totals.Failed++
				d.retire(c, side)
			case !c.deadline.IsZero() && d.clock.now().After(c.deadline):
				d.fail(c, fmt.Sprintf("should have failed, ended all its operations, and received %+v", c.owed))
			}
		}
	}
	d.connections = slices.DeleteFunc(d.connections, func(c *connection) bool { return c.open == [2]bool{} })
}

// has reports whether an end has received that much, or has been told of a reset,
// which may lose data as it does on a socket.
func (s status) has(owed traffic) bool {
	return s.Received.Messages >= owed.Messages && s.Received.StreamBytes >= owed.StreamBytes ||
		strings.Contains(s.Failure, syscall.ECONNRESET.Error())
}

func (d *director) fail(c *connection, why string) {
	d.t.Helper()
	for side, open := range c.open {
		if open {
			why += fmt.Sprintf("\non host %d: %+v\n\t%s", c.hosts[side], c.status[side], describeEnd(d.peer(c, side), c.id))
		}
	}
	for _, other := range d.connections {
		why += fmt.Sprintf("\nconnection %d, hosts %v, open %v: %+v", other.id, other.hosts, other.open, other.status)
	}
	d.t.Fatalf("connection %d of hosts %v %s", c.id, c.hosts, why)
}

func (d *director) await(c *connection, done func() bool) {
	start := d.clock.now()
	for d.tend(); !done(); d.tend() {
		if d.clock.since(start) > patience {
			d.fail(c, "has stalled")
		}
		time.Sleep(2 * time.Millisecond)
	}
}

// finish drains a connection, and unless that fails, checks that every message
// has arrived and that each window holds what was written to it.
func (d *director) finish(c *connection) {
	if c.deadline.IsZero() {
		drainEnd(d.peer(c, 0), c.id)
		drainEnd(d.peer(c, 1), c.id)
	}
	d.await(c, func() bool {
		a, b := c.status[0], c.status[1]
		return c.open == [2]bool{} || c.deadline.IsZero() && a.Running+b.Running == 0 && a.Sent == b.Received && b.Sent == a.Received
	})
	if c.deadline.IsZero() {
		a, b := sumEnd(d.peer(c, 0), c.id), sumEnd(d.peer(c, 1), c.id)
		if a.Window != b.Shadow || b.Window != a.Shadow {
			d.fail(c, "has a window that does not hold what was written")
		}
		d.totals.Verified++
		d.retire(c, 0, 1)
		d.tend()
	}
}
