package ucp

import (
	"sync/atomic"

	"github.com/gouct/gouct/internal/cpu/atomics"
	"github.com/gouct/gouct/ucp/core"
	"github.com/gouct/gouct/ucp/internal/fabric"
	"github.com/gouct/gouct/ucp/internal/wire"
)

// A Tally counts operations and their bytes.
type Tally = core.Tally

// Counters are what a connection has done.
type Counters struct {
	// Sent and Received tally tagged and active messages.
	Sent, Received Tally
	// Unexpected counts the tagged messages that came before their receive. Dropped counts
	// the messages and calls that had no handler, or whose tag was abandoned.
	Unexpected, Dropped uint64
	// Pushed counts the tagged messages that waited at the peer until they were asked for.
	Pushed uint64
	// Written and Read count the stream's bytes.
	Written, Read uint64
	// Calls tallies this side's calls that were answered, and Answered the peer's, by their requests.
	Calls, Answered Tally

	// Put, Got and Atomics count this side's access to the peer's memory.
	Put, Got Tally
	Atomics  uint64
	// ServedPuts, ServedGets and ServedAtomics count the requests with which the peer has
	// reached this side's memory through its CPU.
	ServedPuts, ServedGets Tally
	ServedAtomics          uint64

	// CreditWaits counts the times that a send found the peer's window full.
	CreditWaits uint64
	// Held is how much of this side's windows is taken, now, by what has not been received.
	Held int

	// On RDMA, Pulled counts the long messages and parts of Writes that were fetched without a copy, ByRing the
	// packets that came through an eager ring, and Lanes the queue pairs in use.
	Pulled, ByRing uint64
	Lanes          int
}

type tally struct{ Count, Bytes atomic.Uint64 }

func (t *tally) add(bytes int) { t.addMany(1, bytes) }

func (t *tally) addMany(count, bytes int) {
	t.Count.Add(uint64(count))
	t.Bytes.Add(uint64(bytes))
}

func (t *tally) load() Tally { return Tally{Count: t.Count.Load(), Bytes: t.Bytes.Load()} }

// counters are a session's Counters, which can be read without its locks.
type counters struct {
	sent, calls, answered, put, got, servedPuts, servedGets                           tally
	unexpected, dropped, pushed, pulled, written, atomics, servedAtomics, creditWaits atomic.Uint64

	locked lockedCounters
}

// lockedCounters are counted where a lock is held anyway, since an atomic addition would make a
// short call a fifth slower. The inbound lock guards received and read, and the outbound one the rest.
type lockedCounters struct {
	sent, received, put, got lockedTally
	written, read, atomics   lockedCount
}

func (c *lockedCounters) moved(d Direction) *lockedTally {
	if d == Get {
		return &c.got
	}
	return &c.put
}

// A lockedCount is changed only under a lock, and can be read without it.
type lockedCount struct{ value uint64 }

func (c *lockedCount) add(n int) { atomics.StoreRelease(&c.value, c.value+uint64(n)) }

func (c *lockedCount) load() uint64 { return atomic.LoadUint64(&c.value) }

type lockedTally struct{ count, bytes lockedCount }

func (t *lockedTally) add(bytes int) {
	t.count.add(1)
	t.bytes.add(bytes)
}

func (t *lockedTally) load() Tally { return Tally{Count: t.count.load(), Bytes: t.bytes.load()} }

func addTallies(a, b Tally) Tally { return Tally{Count: a.Count + b.Count, Bytes: a.Bytes + b.Bytes} }

// Counters returns a snapshot of the connection's counters. It waits for nothing.
func (c *Conn) Counters() Counters {
	s := c.line.session.Load()
	if s == nil {
		return Counters{}
	}
	snapshot := s.counts()
	s.addLevels(&snapshot)
	return snapshot
}

// counts returns those of the Counters that only grow.
func (s *session) counts() Counters {
	n, locked := &s.counters, &s.counters.locked
	snapshot := Counters{
		Sent: addTallies(locked.sent.load(), n.sent.load()), Received: locked.received.load(), Unexpected: n.unexpected.Load(), Dropped: n.dropped.Load(),
		Pushed: n.pushed.Load(), Written: locked.written.load() + n.written.Load(), Read: locked.read.load(),
		Calls: n.calls.load(), Answered: n.answered.load(), CreditWaits: n.creditWaits.Load(),
		Put: addTallies(locked.put.load(), n.put.load()), Got: addTallies(locked.got.load(), n.got.load()), Atomics: locked.atomics.load() + n.atomics.Load(),
		ServedPuts: n.servedPuts.load(), ServedGets: n.servedGets.load(), ServedAtomics: n.servedAtomics.Load(), Pulled: n.pulled.Load(),
	}
	if l, ok := s.link.(*fabric.Link); ok {
		snapshot.ByRing = l.ByRing()
	}
	return snapshot
}

// addLevels adds those that rise and fall.
func (s *session) addLevels(to *Counters) {
	if _, ok := s.link.(*fabric.Link); ok {
		to.Lanes++
	}
	if s.rails != nil {
		to.Lanes += s.rails.Lanes()
	}
	for channel := range wire.NumChannels {
		to.Held += s.in.windows[channel].held()
	}
}

func (c *Counters) counts() [26]*uint64 {
	return [...]*uint64{
		&c.Sent.Count, &c.Sent.Bytes, &c.Received.Count, &c.Received.Bytes, &c.Unexpected, &c.Dropped, &c.Pushed, &c.Written, &c.Read,
		&c.Calls.Count, &c.Calls.Bytes, &c.Answered.Count, &c.Answered.Bytes, &c.Put.Count, &c.Put.Bytes, &c.Got.Count, &c.Got.Bytes, &c.Atomics,
		&c.ServedPuts.Count, &c.ServedPuts.Bytes, &c.ServedGets.Count, &c.ServedGets.Bytes, &c.ServedAtomics, &c.CreditWaits, &c.Pulled, &c.ByRing,
	}
}

// addGrowth adds what has been counted between two snapshots.
func (c *Counters) addGrowth(before, after *Counters) {
	from, to := before.counts(), after.counts()
	for i, count := range c.counts() {
		*count += *to[i] - *from[i]
	}
}
