package fabric

import (
	"bytes"
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gouct/gouct/internal/fifo"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// A Peer is the connection that some Rails belong to.
type Peer interface {
	// Tell has the message passed to Receive at the other end, after all earlier ones.
	Tell(message []byte)
	// Memory returns the memory of this side that the other may use under an ID, or nil.
	Memory(id uint64) *Memory
}

// Rails read and write the memory of one connection's peer, and let it do the same.
//
// A rail is a device of this side, paired with one of the peer's. It has a few lanes,
// which are endpoints of their own, so that a lane can be dropped and made again
// without harm to the connection. A Job is cut into rounds. Each lane takes the next
// round whenever it has room, which shares the work out by speed.
//
// What a failed lane had under way is done again by another, but its writes only once
// the peer has closed its end, because until then they could still land. What no rail
// can carry is left to the caller, who has the link for that.
//
// Rails are safe for any number of goroutines. A worker's lock is taken before theirs.
type Rails struct {
	transport *transport
	link      *Link // if it runs on the same transport. The first rail is then on its devices.
	peer      Peer
	address   netip.Addr // the peer's

	mu  sync.Mutex
	err error // once closed

	rails    []*rail
	surveyed time.Time        // when more were last looked for
	lanes    map[uint64]*lane // until the peer has dropped them too
	lastID   uint64
	asked    map[uint64]question
	remotes  map[uint64]*Remote

	queue       fifo.Queue[*Job]  // with something left to post, in turn
	running     int               // jobs
	sleepers    map[*Job]struct{} // of those, the ones that do not poll
	unfenced    int               // dropped lanes whose writes a job has stopped waiting for
	spareRounds []*round
	watchdog    *time.Timer
	watching    bool

	target  target
	refusal error // of the last memory, here or at the peer, that could not be registered

	outbox  [][]byte
	telling bool

	lanesUp atomic.Int32 // at the last look
}

// A rail is one local device.
type rail struct {
	index  int
	device uct.Device
	lanes  [numRoles]*lane
	wanted [numRoles]bool
	worker atomic.Pointer[worker] // that its lanes have used last, unless that is the link's

	// registering are the local memories that jobs wait for. Each may outlast its job.
	registering []*Memory

	failures int       // in a row, to open it or to keep it open
	retryAt  time.Time // if there are any
	proven   bool      // it has worked before
	err      error     // of the last failure
	pace     pace
	bytes    uint64 // that it has carried
}

const (
	maxRails = 16
	// bulk is the size of a job for which more lanes and rails are worth opening.
	bulk = 1 << 20
	// minSocketJob is the least that rails of sockets are better for than the link.
	minSocketJob = 64 << 10

	watchTime  = 50 * time.Millisecond
	surveyTime = 5 * time.Second
	// A rail that has failed is tried again after watchTime, and then after twice as long
	// each time, up to one of these.
	maxProvenRetry   = time.Second
	maxUnprovenRetry = 30 * time.Second
)

// Rails returns the rails of a connection over l, or nil if its transport cannot reach
// memory without the help of the peer's CPU.
func (l *Link) Rails(peer Peer, address netip.Addr) *Rails {
	if a := l.worker.iface.Attributes(); a.NeedsTargetProgress || a.ConnectToInterface {
		return nil
	}
	d := l.worker.device
	first := &rail{device: d.domain.Device()}
	first.device.Name = d.name
	rs := newRails(d.transport, peer, address)
	rs.link, rs.rails = l, []*rail{first}
	return rs
}

func newRails(t *transport, peer Peer, address netip.Addr) *Rails {
	return &Rails{
		transport: t, peer: peer, address: address,
		target: target{lanes: map[uint64]*targetLane{}, closing: map[uint64]*targetLane{}},
		lanes:  map[uint64]*lane{}, asked: map[uint64]question{}, remotes: map[uint64]*Remote{}, sleepers: map[*Job]struct{}{},
	}
}

// Rails returns the rails of a connection whose link is a socket, on the devices that
// the node's Config names for the transport. It returns nil unless there are several.
func (n *Node) Rails(transport string, peer Peer, address netip.Addr) *Rails {
	known := n.transports[transport]
	if known == nil || len(known.named) < 2 {
		return nil
	}
	rs := newRails(known, peer, address)
	for i, name := range known.named[:min(len(known.named), maxRails)] {
		rs.rails = append(rs.rails, &rail{index: i, device: uct.Device{Name: name}})
	}
	return rs
}

// OneSided reports whether the rails reach the peer's memory without its CPU. Other
// rails take no atomics.
func (rs *Rails) OneSided() bool { return rs.link != nil }

// Wants reports whether a job of so many bytes should go by the rails.
func (rs *Rails) Wants(size int) bool { return rs.OneSided() || size >= minSocketJob }

// A RailStatus describes one rail.
type RailStatus struct {
	Device string
	// Err is why the rail is down, or nil.
	Err error
	// Bytes is how much this side has read and written on it.
	Bytes uint64
}

// Status describes the rails that have been used or tried. It also returns why some memory
// of either side has had to do without them, if any has.
func (rs *Rails) Status() (all []RailStatus, refusal error) {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	for _, r := range rs.rails {
		status := RailStatus{r.device.Name, r.err, r.bytes}
		if r.lanes[mainRole].isUp() {
			status.Err = nil
		}
		if r.proven || r.err != nil {
			all = append(all, status)
		}
	}
	return all, rs.refusal
}

// Lanes returns how many of this side's lanes are up.
func (rs *Rails) Lanes() (n int) {
	if !rs.mu.TryLock() { // busy rails are not waited for
		return int(rs.lanesUp.Load())
	}
	defer rs.mu.Unlock()
	for _, l := range rs.lanes {
		if l.isUp() {
			n++
		}
	}
	rs.lanesUp.Store(int32(n))
	return n
}

// Receive takes a message that the other end has told its Peer. An error means that the
// other end breaks the protocol.
func (rs *Rails) Receive(message []byte) error {
	s, err := decodeSignal(bytes.Clone(message))
	if err != nil {
		return err
	}
	switch s.Kind {
	case openLane:
		return rs.onOpenLane(s)
	case dropLane:
		return rs.onDropLane(s)
	case fenceLane:
		rs.onFenceLane(s)
		return nil
	case askKey:
		return rs.onAskKey(s)
	}
	rs.mu.Lock()
	defer rs.mu.Unlock()
	if q, asked := rs.asked[s.Number]; asked && s.Kind >= keyGiven {
		delete(rs.asked, s.Number)
		go rs.onKey(s, q) // unpacking may wait for the device
	}
	switch l := rs.lanes[s.Lane]; {
	case l == nil || s.Kind >= keyGiven:
	case s.Kind == laneDropped:
		l.onDropped()
	default:
		l.onAnswer(s)
	}
	return nil
}

// tell queues a signal. The lock is held.
func (rs *Rails) tell(s signal) {
	if rs.err != nil {
		return
	}
	rs.outbox = append(rs.outbox, s.encode())
	if !rs.telling {
		rs.telling = true
		go rs.emptyOutbox()
	}
}

// emptyOutbox has a goroutine of its own, because the Peer takes locks that come first.
func (rs *Rails) emptyOutbox() {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	for len(rs.outbox) > 0 {
		messages := rs.outbox
		rs.outbox = nil
		rs.mu.Unlock()
		for _, m := range messages {
			rs.peer.Tell(m)
		}
		rs.mu.Lock()
	}
	rs.telling = false
}

// Close ends all jobs with reason. Once it has returned, the peer reaches no memory
// through the rails.
func (rs *Rails) Close(reason error) {
	rs.mu.Lock()
	if rs.err != nil {
		rs.mu.Unlock()
		return
	}
	rs.err = reason
	var ends []*berth
	for _, l := range rs.lanes {
		l.drop()
		l.onDropped()
		ends = append(ends, &l.berth)
	}
	for _, lanes := range []map[uint64]*targetLane{rs.target.lanes, rs.target.closing} {
		for _, t := range lanes {
			ends = append(ends, &t.berth)
		}
	}
	for rs.queue.Len() > 0 {
		j := rs.queue.Pop()
		j.queued = false
		j.stop(reason)
	}
	if rs.watchdog != nil {
		rs.watchdog.Stop()
	}
	rs.mu.Unlock()
	for _, b := range ends {
		b.close()
	}
}

// The rest of this file needs the lock, unless it says otherwise.

// want opens the lanes that a job needs.
func (rs *Rails) want(j *Job) {
	first := rs.rails[0]
	switch {
	case j.atomic != nil:
		first.wanted[atomicRole] = true
	case j.size < bulk && rs.OneSided():
		first.wanted[mainRole] = true
		if first.failures > 0 { // the others stand in
			rs.widen()
		}
	default:
		rs.widen()
	}
	rs.openLanes()
}

func (rs *Rails) widen() {
	for _, r := range rs.rails {
		r.wanted[mainRole], r.wanted[secondRole] = true, rs.OneSided()
	}
	if rs.OneSided() && time.Since(rs.surveyed) > surveyTime {
		rs.surveyed = time.Now()
		go rs.findRails()
	}
}

// findRails adds a rail for each device that has none. It takes the lock itself.
func (rs *Rails) findRails() {
	devices, _ := rs.transport.candidates(rs.address) // without any there is nothing to add
	rs.mu.Lock()
	defer rs.mu.Unlock()
	for _, d := range devices {
		if len(rs.rails) < maxRails && !slices.ContainsFunc(rs.rails, func(r *rail) bool { return portOf(r.device.Name) == portOf(d.Name) }) {
			rs.rails = append(rs.rails, &rail{index: len(rs.rails), device: d, wanted: [numRoles]bool{mainRole: true, secondRole: true}})
		}
	}
	rs.openLanes()
}

// openLanes starts to open the lanes that are wanted and due. A rail's second lane waits
// for its first, which finds out whether the rail leads anywhere.
func (rs *Rails) openLanes() {
	for _, r := range rs.rails {
		for role, wanted := range r.wanted {
			if !wanted || r.lanes[role] != nil || rs.err != nil || role == secondRole && !r.lanes[mainRole].isUp() {
				continue
			}
			if r.failures == 0 || role == atomicRole || time.Now().After(r.retryAt) {
				rs.newLane(r, role)
			}
		}
	}
}

// fail notes that one of the rail's lanes could not be opened, or has broken.
func (r *rail) fail(err error) {
	limit := maxUnprovenRetry
	if r.proven {
		limit = maxProvenRetry
	}
	r.retryAt = time.Now().Add(min(watchTime<<min(r.failures, 10), limit))
	r.failures++
	r.err = err
}

// carries reports whether a job may count on the rail: it is up, or is expected to be.
func (r *rail) carries(j *Job) bool {
	if j.atomic != nil {
		return r.lanes[atomicRole] != nil
	}
	return r.lanes[mainRole].isUp() || r.lanes[secondRole].isUp() || r.lanes[mainRole] != nil && r.failures == 0
}

// divertStranded gives back to their callers the jobs that no rail carries.
func (rs *Rails) divertStranded() {
	for range rs.queue.Len() {
		j := rs.queue.Pop()
		j.queued = slices.ContainsFunc(rs.rails, func(r *rail) bool { return r.carries(j) })
		if j.queued {
			rs.queue.Push(j)
		} else {
			j.stop(rs.noRail())
		}
	}
}

func (rs *Rails) noRail() error { return &Diversion{cmp.Or(rs.rails[0].err, errNoRail)} }

var errNoRail = fmt.Errorf("%w: no rail is up", ucs.ErrUnreachable)

// kick offers the queued jobs to the lanes. It takes the locks itself.
func (rs *Rails) kick() { rs.kickFor(nil) }

// kickFor is kick with the best lanes for j first. It deals the rounds out one by one,
// so that a job of a few rounds is spread too.
func (rs *Rails) kickFor(j *Job) {
	var room [maxRails * numRoles]*lane
	lanes := room[:0]
	rs.mu.Lock()
	for role := range numRoles {
		for _, r := range rs.rails {
			if l := r.lanes[role]; l.isUp() && (j == nil || (j.atomic != nil) == (role == atomicRole)) {
				lanes = append(lanes, l)
			}
		}
	}
	if j != nil && j.size >= minSocketJob {
		slices.SortStableFunc(lanes, func(a, b *lane) int {
			return cmp.Or(j.distanceTo(a.rail)-j.distanceTo(b.rail), a.role-b.role, cmp.Compare(b.rail.pace.speed(), a.rail.pace.speed()))
		})
	}
	rs.mu.Unlock()
	for more := true; more; {
		more = false
		for _, l := range lanes {
			posted, left := l.kick()
			if !left {
				return
			}
			more = more || posted
		}
	}
}

// watch has the watchdog look at the rails for as long as there are jobs.
func (rs *Rails) watch() {
	if rs.watching || rs.err != nil {
		return
	}
	rs.watching = true
	if rs.watchdog == nil {
		rs.watchdog = time.AfterFunc(watchTime, rs.lookIn)
	} else {
		rs.watchdog.Reset(watchTime)
	}
}

// lookIn drops the lanes that have stalled, and tries failed rails again. It takes the
// lock itself.
func (rs *Rails) lookIn() {
	rs.mu.Lock()
	rs.watching = false
	if rs.running > 0 {
		for _, l := range rs.lanes {
			l.checkProgress()
		}
		rs.openLanes()
		rs.watch()
	} else {
		for _, r := range rs.spareRounds {
			clear(r.ops[:cap(r.ops)])
		}
	}
	rs.mu.Unlock()
	rs.kick()
}
