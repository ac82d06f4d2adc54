package soak

import (
	"encoding/binary"
	"errors"
	"hash/crc32"
	"io"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/ucttest"
)

// An actor is the soak's part on one host. It reports a wrong outcome at once:
// in a child process, by ending that.
type actor struct {
	node *ucttest.Node
	api  api

	mu   sync.Mutex
	ends map[int]*end

	operations, bytes, canceled, evicted, upgraded, spread atomic.Uint64
	faults                                                 atomic.Int32
}

// An api is the package under test.
type api interface {
	// open gives e its carrier, and returns what the other end needs.
	open(e *end) (offer, error)
	close() error
}

type memory interface {
	io.Closer
	Bytes() []byte
}

// A carrier is an endpoint or a Conn, with the lanes that run on it.
type carrier interface {
	connect(offer) error
	start()
	// abort gives up with operations in flight, now or very soon.
	abort()
	err() error
	describe() string
	// close returns when all lanes have ended, or should have.
	close() error
}

type offer struct{ Address, Key []byte }

// A plan is the shape of one end of a connection.
type plan struct {
	Connection int
	Seed       uint64
	Dials      bool
	// Each of the Lanes owns Slot bytes of the other end's window.
	Lanes, Slot int
	// A lane rests after one in Pace of its steps.
	Pace int
	// Rails says that one of several devices may be cut.
	Rails bool
}

// An end is one side of a connection.
type end struct {
	plan
	*actor
	carrier carrier
	random  *rand.Rand
	// window is what the other end reads and writes, and shadow is what that
	// end's window should hold. local has two slots for each lane.
	window, local memory
	shadow        []byte
	provided      bool
	// ours are the Go slices among the memories, which outlive their Close.
	ours [][]byte

	sent, received atomic.Uint64
	// These count the bytes of a Conn's stream.
	streamWritten, streamRead atomic.Uint64
	running                   atomic.Int32
	draining                  atomic.Bool
	refusal                   atomic.Pointer[error] // the first that a lane met
}

// maxFaults keeps the first fault from drowning in its consequences.
const maxFaults = 3

func (a *actor) fault(format string, args ...any) {
	if a.faults.Add(1) <= maxFaults {
		a.node.T.Errorf(format, args...)
	}
}

// check reports err, if there is one, as a fault in what.
func (a *actor) check(err error, what any) {
	if err != nil {
		a.fault("%v: %v", what, err)
	}
}

func (a *actor) count(bytes int) {
	a.operations.Add(1)
	a.bytes.Add(uint64(bytes))
}

func (a *actor) end(connection int) *end {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.ends[connection]
}

func (a *actor) allEnds() []*end {
	a.mu.Lock()
	defer a.mu.Unlock()
	return slices.Collect(maps.Values(a.ends))
}

// receive checks a message that starts with its stamp.
func (a *actor) receive(data []byte) {
	if s, ok := a.intact(data); ok {
		a.arrived(s)
	}
}

func (a *actor) intact(data []byte) (stamp, bool) {
	if len(data) < stampSize {
		a.fault("a message has only %d bytes", len(data))
		return 0, false
	}
	s := stamp(binary.LittleEndian.Uint64(data))
	a.check(difference(s.payload(), data[stampSize:]), s)
	return s, true
}

// arrived checks that a connection's messages come once each, in order.
func (a *actor) arrived(s stamp) {
	if e := a.end(s.connection()); e != nil {
		if want := (e.received.Add(1) - 1) & fieldMask; s.number() != want {
			a.fault("%v came in place of message %d", s, want)
		}
	}
}

func (a *actor) openEnd(p plan) (offer, error) {
	e := &end{plan: p, actor: a, random: rand.New(rand.NewPCG(p.Seed, 0)), shadow: make([]byte, p.Lanes*p.Slot)}
	a.mu.Lock()
	a.ends[p.Connection] = e
	a.mu.Unlock()
	return a.api.open(e)
}

// An allocator is a uct.Domain, a ucp.Conn or a ucx.Worker.
type allocator[M memory] interface {
	Allocate(size int, access uct.Access) (M, error)
	Register(buf []byte, access uct.Access) (M, error)
}

// provide gives an end its memories, each a Go slice or the library's.
func provide[M memory](e *end, from allocator[M]) error {
	get := func(into *memory, size int, access uct.Access) (err error) {
		var m M
		if oneIn(e.random, 2) {
			m, err = from.Allocate(size, access)
		} else {
			e.ours = append(e.ours, make([]byte, size))
			m, err = from.Register(e.ours[len(e.ours)-1], access)
		}
		if err == nil {
			*into = m
		}
		return err
	}
	if err := errors.Join(get(&e.window, len(e.shadow), uct.RemoteAll), get(&e.local, 2*len(e.shadow), uct.RemoteRead)); err != nil {
		return err
	}
	poison(e.local.Bytes())
	e.provided = true
	return nil
}

// A slot is a lane's share of an end.
type slot struct {
	random *rand.Rand
	// base is the slot's offset in the other end's window.
	base uint64
	// in and out are poisoned while no operation has them.
	shadow, in, out []byte
}

func (e *end) slot(lane int) slot {
	part := func(b []byte, i int) []byte { return b[i*e.Slot:][:e.Slot:e.Slot] }
	return slot{
		random: rand.New(rand.NewPCG(e.Seed, uint64(lane)+1)), base: uint64(lane * e.Slot),
		shadow: part(e.shadow, lane), in: part(e.local.Bytes(), 2*lane), out: part(e.local.Bytes(), 2*lane+1),
	}
}

// span returns a random part of the slot, of up to limit bytes.
func (s slot) span(limit int) (offset, n int) {
	n = sizeUpTo(s.random, min(limit, len(s.shadow)))
	return s.random.IntN(len(s.shadow) - n + 1), n
}

// around is span for a part that includes the byte at near.
func (s slot) around(near, limit int) (offset, n int) {
	_, n = s.span(limit)
	return min(max(near-s.random.IntN(n), 0), len(s.shadow)-n), n
}

// word returns the offset of a random 64-bit word.
func (s slot) word() int { return 8 * s.random.IntN(len(s.shadow)/8) }

// lend returns n bytes at offset in the slot's buffer for receiving.
func (e *end) lend(s slot, offset, n int) []byte {
	e.check(stillPoisoned(s.in[offset:][:n]), "a buffer was written after it was handed back")
	return s.in[offset:][:n]
}

// rest returns how long a lane should pause now. Pauses let workers fall asleep.
func (e *end) rest(s slot) time.Duration {
	if !oneIn(s.random, e.Pace) {
		return 0
	}
	return time.Duration(s.random.Int64N(int64(timeout / 100)))
}

// refused records why a lane could not go on. A socket tells only one call of a reset, which
// need not be the first to fail.
func (e *end) refused(err error) {
	if errors.Is(err, syscall.ECONNRESET) {
		e.refusal.Store(&err)
	} else if err != nil {
		e.refusal.CompareAndSwap(nil, &err)
	}
}

type traffic struct{ Messages, StreamBytes uint64 }

// A status is what the director sees of an end.
type status struct {
	Running        int32
	Sent, Received traffic
	Failure        string
}

func (e *end) status() status {
	s := status{Running: e.running.Load()} // first, so that at zero the rest is final
	s.Sent, s.Received = traffic{e.sent.Load(), e.streamWritten.Load()}, traffic{e.received.Load(), e.streamRead.Load()}
	if refusal := e.refusal.Load(); refusal != nil {
		s.Failure = (*refusal).Error()
	} else if err := e.carrier.err(); err != nil {
		s.Failure = err.Error()
	}
	return s
}

// closeEnd releases an end, and returns its Go slices, poisoned.
func (e *end) closeEnd() [][]byte {
	if e.carrier != nil {
		e.check(e.carrier.close(), "closing a connection")
		if n := e.running.Load(); n != 0 {
			e.fault("%d lanes of connection %d still wait after Close", n, e.Connection)
			return nil
		}
	}
	if e.provided {
		e.check(stillPoisoned(e.local.Bytes()), "a buffer was written after it was handed back")
	}
	e.mu.Lock()
	delete(e.ends, e.Connection)
	e.mu.Unlock()
	for _, m := range []memory{e.window, e.local} {
		if m != nil {
			e.check(m.Close(), "closing memory")
		}
	}
	for _, b := range e.ours {
		poison(b)
	}
	return e.ours
}

// A host's actor, and the memory that it has closed last.
type resident struct {
	*actor
	closed [][]byte
}

func (r *resident) retire(e *end) {
	r.checkClosed()
	r.closed = e.closeEnd()
}

func (r *resident) checkClosed() {
	for _, b := range r.closed {
		r.check(stillPoisoned(b), "memory was written after its Close")
	}
	r.closed = nil
}

var residents sync.Map // *ucttest.Node to *resident

// remote makes a call that the director can make on any host.
func remote[A, R any](fn func(*resident, A) R) func(*ucttest.Peer, A) R {
	return ucttest.Remote(func(n *ucttest.Node, arg A) R {
		r, _ := residents.Load(n)
		return fn(r.(*resident), arg)
	})
}

// order makes a call on one end that has no result.
func order(fn func(*resident, *end)) func(*ucttest.Peer, int) ucttest.None {
	return remote(func(r *resident, connection int) ucttest.None {
		fn(r, r.end(connection))
		return ucttest.None{}
	})
}

func text(err error) string {
	if err == nil {
		return ""
	}
	return err.Error()
}

type (
	opened struct {
		Offer   offer
		Failure string
	}
	meeting struct {
		Connection int
		Offer      offer
	}
	report struct {
		Ends map[int]status
		// Work counts from the last report.
		Work work
	}
	work struct {
		Operations, Bytes uint64
		// Canceled counts transfers, Evicted the blocks of caches, Upgraded the dials of
		// ucpnet that have left TCP, and Spread the ends that have used two rails.
		Canceled, Evicted, Upgraded, Spread uint64
	}
	checksums struct{ Window, Shadow uint32 }
)

var (
	moveIn = ucttest.Remote(func(n *ucttest.Node, c casting) ucttest.None {
		a := &actor{node: n, ends: map[int]*end{}}
		switch c.Layer {
		case throughUCT:
			a.api = newPollingAPI(a, c)
		case throughUCP:
			a.api = newConnAPI(a, c)
		case throughUCPNet:
			a.api = newNetAPI(a, c)
		case throughUCX:
			a.api = newUCXAPI(a, c)
		}
		residents.Store(n, &resident{actor: a})
		return ucttest.None{}
	})
	// moveOut closes everything at once, with operations in flight.
	moveOut = remote(func(r *resident, _ ucttest.None) ucttest.None {
		r.check(r.api.close(), "closing a host")
		for _, e := range r.allEnds() {
			r.retire(e)
		}
		r.checkClosed()
		residents.Delete(r.node)
		return ucttest.None{}
	})
	// closeConnections is what a program does just before it exits.
	closeConnections = remote(func(r *resident, _ ucttest.None) ucttest.None {
		for _, e := range r.allEnds() {
			e.carrier.abort()
		}
		for _, e := range r.allEnds() {
			r.check(e.carrier.close(), "closing a connection")
		}
		return ucttest.None{}
	})
	forgetClosed = remote(func(r *resident, _ ucttest.None) ucttest.None {
		r.checkClosed()
		return ucttest.None{}
	})
	openEnd = remote(func(r *resident, p plan) opened {
		o, err := r.openEnd(p)
		return opened{o, text(err)}
	})
	connectEnd = remote(func(r *resident, m meeting) string { return text(r.end(m.Connection).carrier.connect(m.Offer)) })
	startEnd   = order(func(_ *resident, e *end) { e.carrier.start() })
	drainEnd   = order(func(_ *resident, e *end) { e.draining.Store(true) })
	abortEnd   = order(func(_ *resident, e *end) { e.carrier.abort() })
	retireEnd  = order((*resident).retire)
	sumEnd     = remote(func(r *resident, connection int) checksums {
		e := r.end(connection)
		return checksums{crc32.ChecksumIEEE(e.window.Bytes()), crc32.ChecksumIEEE(e.shadow)}
	})
	describeEnd = remote(func(r *resident, connection int) string { return r.end(connection).carrier.describe() })
	takeReport  = remote(func(r *resident, _ ucttest.None) report {
		ends := map[int]status{}
		for _, e := range r.allEnds() {
			ends[e.Connection] = e.status()
		}
		return report{ends, work{r.operations.Swap(0), r.bytes.Swap(0), r.canceled.Swap(0), r.evicted.Swap(0), r.upgraded.Swap(0), r.spread.Swap(0)}}
	})
)
