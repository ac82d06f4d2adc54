package fabric

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// A lane is the initiator's end of a pair of endpoints. The lock of its Rails guards
// it, and its methods need that unless they say otherwise.
type lane struct {
	berth
	rails *Rails
	rail  *rail
	id    uint64
	role  int

	state      laneState
	announced  bool // the peer has been asked to open its end
	answer     chan signal
	abort      context.CancelFunc // of the opening
	peerDomain uint64
	attended   bool

	rounds   []*round // under way
	large    int      // how many of them are of jobs that are not small
	stalled  int      // looks of the watchdog since one ended
	fenced   bool     // the peer has closed its end
	unfenced []*round // that have failed, and whose writes may still land
	orphaned bool     // a job has stopped waiting for one of those
}

// The roles of a rail's lanes.
const (
	mainRole = iota
	// One queue pair cannot fill the fastest cards with reads.
	secondRole
	// An atomic cannot be done again, so it shares no lane with what may be dropped.
	atomicRole
	numRoles
)

type laneState uint8

const (
	opening laneState = iota
	up
	dropped
)

func (l *lane) isUp() bool { return l != nil && l.state == up }

func (rs *Rails) newLane(r *rail, role int) {
	rs.lastID++
	ctx, abort := context.WithCancel(context.Background())
	l := &lane{rails: rs, rail: r, id: rs.lastID, role: role, answer: make(chan signal, 1), abort: abort}
	rs.lanes[l.id], r.lanes[role] = l, l
	go l.establish(ctx)
}

// establish opens the lane. It takes the locks itself.
func (l *lane) establish(ctx context.Context) {
	rs, r := l.rails, l.rail
	key, err := l.meet(ctx)
	var latency time.Duration
	if err == nil {
		latency, err = l.probe(ctx, key)
	}
	rs.mu.Lock()
	switch {
	case l.state == dropped:
	case err != nil:
		l.fail(err)
	default:
		l.state, l.peerDomain = up, key.Owner()
		r.failures, r.err, r.proven = 0, nil, true
		r.pace.noteLatency(latency)
		l.attend(len(rs.sleepers) > 0)
		rs.openLanes()
	}
	rs.mu.Unlock()
	rs.kick()
}

// meet connects the lane's endpoint to one of the peer's, and returns the key that the
// peer has given for a probe. It takes the locks itself.
func (l *lane) meet(ctx context.Context) (*uct.RemoteKey, error) {
	rs := l.rails
	config := uct.EndpointConfig{OnFailure: func(_ *uct.Endpoint, err error) { l.onFailure(err) }}
	if l.role == atomicRole {
		config.MaxSendQueue = shortQueue
	}
	if err := l.open(rs, l.rail, l.rail.device.Name, config); err != nil {
		return nil, err
	}
	var ip [ipSize]byte
	if addresses := l.worker.device.domain.Device().Addresses; len(addresses) > 0 {
		ip = addresses[0].Prefix.Addr().As16()
	}
	body := append(ip[:], l.address()...)
	rs.mu.Lock()
	if l.state == opening {
		l.announced = true
		rs.tell(signal{signalHeader{Kind: openLane, Rail: uint8(l.rail.index), Lane: l.id, Number: uint64(l.rail.failures)}, body})
	}
	rs.mu.Unlock()
	select {
	case <-ctx.Done():
		return nil, ctx.Err()
	case s := <-l.answer:
		if s.Kind == laneRefused || s.Number > uint64(len(s.body)) {
			return nil, peerReason(s.body)
		}
		if err := l.connect(ctx, s.body[:s.Number]); err != nil {
			return nil, err
		}
		return l.worker.device.domain.UnpackKey(s.body[s.Number:])
	}
}

func (l *lane) onAnswer(s signal) {
	select {
	case l.answer <- s:
	default:
	}
}

// probe reads a word of the peer's, and returns how long that took. It takes the locks itself.
func (l *lane) probe(ctx context.Context, key *uct.RemoteKey) (time.Duration, error) {
	w, start := l.worker, time.Now()
	outcome := make(chan error, 1)
	read := ucs.Completion{Done: func(err error) { outcome <- err }}
	request := uct.Request{Dropped: read.Done, Run: func() uct.Outcome {
		err := l.ep.GetBcopy(make([]byte, probeSize), key, 0, &read)
		if errors.Is(err, ucs.ErrNoResource) {
			return uct.Blocked
		}
		if err != nil {
			read.Done(err)
		}
		return uct.Finished
	}}
	w.mu.Lock()
	err := l.ep.Enqueue(&request)
	w.unlock()
	if err != nil {
		return 0, err
	}
	w.summon()
	defer w.dismiss()
	patience := l.rails.transport.node.config.Patience / hurriedShare
	select {
	case err := <-outcome:
		return time.Since(start), err
	case <-ctx.Done():
		return 0, ctx.Err()
	case <-time.After(patience):
		return 0, silenceError(patience)
	}
}

func (l *lane) attend(wanted bool) {
	switch {
	case wanted && !l.attended:
		l.worker.summon()
	case !wanted && l.attended:
		l.worker.dismiss()
	}
	l.attended = wanted
}

// onFailure is called under the worker's lock, and takes the other itself.
func (l *lane) onFailure(err error) {
	l.rails.mu.Lock()
	defer l.rails.mu.Unlock()
	l.fail(err)
}

// fail drops the lane. A refused access says nothing against its rail.
func (l *lane) fail(err error) {
	if l.state == dropped {
		return
	}
	blameless := l.state == up && errors.Is(err, ucs.ErrRemoteAccess)
	if l.role == atomicRole {
		l.rail.wanted[atomicRole] = l.state == up // otherwise the next atomic tries again
	} else if !blameless {
		l.rail.fail(err)
	}
	l.drop()
}

// drop closes the lane at both ends, and has another take its place.
func (l *lane) drop() {
	if l.state == dropped {
		return
	}
	rs := l.rails
	l.attend(false)
	l.state, l.rail.lanes[l.role] = dropped, nil
	l.abort()
	if l.announced {
		rs.tell(signal{signalHeader: signalHeader{Kind: dropLane, Lane: l.id}})
	} else {
		delete(rs.lanes, l.id)
	}
	go l.close()
	if rs.err == nil {
		rs.openLanes()
		rs.divertStranded()
		go rs.kick()
	}
}

// onDropped takes the news that the peer has closed its end.
func (l *lane) onDropped() {
	rs := l.rails
	if l.state != dropped {
		return
	}
	l.fenced = true
	delete(rs.lanes, l.id)
	if l.orphaned {
		l.orphaned = false
		rs.unfenced--
	}
	for _, r := range l.unfenced {
		r.redo()
	}
	l.unfenced = nil
	if rs.err == nil {
		go rs.kick()
	}
}

// checkProgress drops a lane on which nothing has ended for much longer than it should
// take. A device would take many seconds to give up, and a socket minutes.
func (l *lane) checkProgress() {
	if l.state != up || len(l.rounds) == 0 || l.role == atomicRole {
		l.stalled = 0
		return
	}
	l.stalled++
	size := 0
	for _, r := range l.rounds {
		size += r.size
	}
	if limit := l.rail.pace.patience(size); time.Duration(l.stalled)*watchTime > limit {
		l.fail(silenceError(limit))
	}
}

func silenceError(after time.Duration) error {
	return fmt.Errorf("%w: nothing came through within %v", ucs.ErrUnreachable, after.Round(time.Millisecond))
}

const (
	// maxLargeRounds lets a device work on one round while the next is made.
	maxLargeRounds = 2
	maxRounds      = 32
)

// kick posts a round if there is one for the lane, and reports whether any job has more.
// It takes the locks itself.
func (l *lane) kick() (posted, left bool) {
	l.worker.mu.Lock()
	defer l.worker.unlock()
	return l.postNext()
}

// postNext is kick under the worker's lock.
func (l *lane) postNext() (posted, left bool) {
	rs := l.rails
	rs.mu.Lock()
	r := l.nextRound()
	left = rs.queue.Len() > 0
	rs.mu.Unlock()
	if r != nil {
		r.start()
	}
	return r != nil, left
}

// nextRound takes a round from the first job in turn that has one for the lane.
func (l *lane) nextRound() *round {
	rs := l.rails
	for turns := rs.queue.Len(); turns > 0 && l.state == up && len(l.rounds) < maxRounds; turns-- {
		j := rs.queue.Pop()
		var r *round
		if (j.atomic != nil) == (l.role == atomicRole) && (j.small() || l.large < maxLargeRounds) && (!j.Write || rs.unfenced == 0) {
			r = l.cut(j)
		}
		j.queued = len(j.remaining) > 0
		if j.queued {
			rs.queue.Push(j)
		}
		if r != nil {
			return r
		}
		j.endIfIdle()
	}
	return nil
}

func (l *lane) add(r *round) {
	l.rounds = append(l.rounds, r)
	if r.large {
		l.large++
		l.rail.pace.begin()
	}
}

func (l *lane) remove(r *round, moved int) {
	i := slices.Index(l.rounds, r)
	l.rounds, l.stalled = slices.Delete(l.rounds, i, i+1), 0
	l.rail.bytes += uint64(moved)
	if r.large {
		l.large--
		l.rail.pace.end(moved)
	}
}
