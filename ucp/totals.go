package ucp

import (
	"context"
	"errors"
	"maps"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/gouct/gouct/ucp/internal/ring"
	"github.com/gouct/gouct/ucs"
)

// Totals add up all the connections of a Listener, Dialer, Upgrader or Mesh, including
// those that have ended. The maps are never nil, and the caller may keep or change them.
type Totals struct {
	// Transports has the connections, by the name of what carries them.
	Transports map[string]TransportTotals
	// Fallbacks counts the times that a connection passed a transport over for a later one.
	Fallbacks map[Fallback]uint64
	// Failures counts the connections that could not be made, and those that broke.
	Failures map[Failure]uint64
	// DroppedPackets counts what the ud transports have received and thrown away.
	DroppedPackets uint64
}

// TransportTotals are the Totals of one transport.
type TransportTotals struct {
	// Connections counts all that were made, and Open those that have not ended.
	Connections uint64
	Open        int
	// Counters are the sums of the connections' own.
	Counters
}

// A Fallback is a transport that was passed over, and why. The reasons are a small fixed
// set of words such as "other_host", which docs/metrics.md lists. A transport that only
// the peer has goes by "other".
type Fallback struct{ Transport, Reason string }

// A Failure is when a connection failed, and why. The reasons are those of a Fallback.
type Failure struct {
	Stage  Stage
	Reason string
}

// A Stage is a part of a connection's life.
type Stage string

// The stages.
const (
	Connecting  Stage = "connecting"
	Established Stage = "established"
)

// reasons has the word for each cause. The first that matches counts.
var reasons = []struct {
	cause error
	word  string
}{
	{errNoTransport, "no_transport"},
	{errClearText, "clear_text"},
	{errNotConfigured, "not_configured"},
	{ring.ErrOtherHost, "other_host"},
	{ring.ErrOtherNamespace, "other_namespace"},
	{ring.ErrOtherUser, "other_user"},
	{errPeerExited, "peer_exited"},
	{errHungUp, "hung_up"},
	{context.DeadlineExceeded, "timeout"},
	{os.ErrDeadlineExceeded, "timeout"},
	{syscall.ETIMEDOUT, "timeout"},
	{context.Canceled, "canceled"},
	{ucs.ErrCanceled, "canceled"},
	{net.ErrClosed, "canceled"},
	{syscall.ECONNREFUSED, "refused"},
	{syscall.ECONNRESET, "reset"},
	{syscall.EMFILE, "resources"},
	{syscall.ENFILE, "resources"},
	{syscall.ENOMEM, "resources"},
	{ucs.ErrBusy, "backlog_full"},
	{ucs.ErrStale, "wrong_peer"},
	{ucs.ErrProtocol, "protocol"},
	{ucs.ErrDevice, "device"},
	{ucs.ErrPeerFailed, "peer_failed"},
	{ucs.ErrUnreachable, "unreachable"},
}

func reasonFor(err error) string {
	switch {
	case errors.As(err, new(tlsError)):
		return "tls"
	case errors.As(err, new(peerError)) && !errors.Is(err, errNoTransport):
		return "at_peer"
	}
	for _, r := range reasons {
		if errors.Is(err, r.cause) {
			return r.word
		}
	}
	return "other"
}

// A ledger keeps a node's Totals. Sessions count on their own, and come here only when they
// start and end.
type ledger struct {
	mu        sync.Mutex
	live      list[session]
	ended     map[string]*TransportTotals // with the Connections of the live too
	fallbacks map[Fallback]uint64
	failures  map[Failure]uint64
}

// An account is a session's entry in the ledger.
type account struct {
	place   place[session]
	settled atomic.Pointer[Counters] // what the ledger has taken over
}

func (l *ledger) open(s *session) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.ended == nil {
		l.ended, l.fallbacks = map[string]*TransportTotals{}, map[Fallback]uint64{}
	}
	if l.ended[s.path.Transport] == nil {
		l.ended[s.path.Transport] = new(TransportTotals)
	}
	l.ended[s.path.Transport].Connections++
	for _, r := range s.path.Rejected {
		name := r.Transport
		if s.config.transport(name) == nil {
			name = "other" // a peer may offer any name, and must not fill the map
		}
		l.fallbacks[Fallback{name, reasonFor(r.Err)}]++
	}
	l.live.push(&s.account.place, s)
}

// settle takes over the counts of a session that has ended. It may be called again, since
// what has arrived can still be read. The caller holds the session's inbound lock.
func (l *ledger) settle(s *session) {
	var none Counters
	before, now := s.account.settled.Load(), s.counts()
	if before == nil {
		before = &none
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.live.remove(&s.account.place)
	l.ended[s.path.Transport].addGrowth(before, &now)
	s.account.settled.Store(&now)
}

// fail counts a failure, unless err is nil.
func (l *ledger) fail(stage Stage, err error) {
	if err == nil {
		return
	}
	failure := Failure{stage, reasonFor(err)}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.failures == nil {
		l.failures = map[Failure]uint64{}
	}
	l.failures[failure]++
}

func (l *ledger) totals() Totals {
	t := Totals{Transports: map[string]TransportTotals{}, Fallbacks: map[Fallback]uint64{}, Failures: map[Failure]uint64{}}
	l.mu.Lock()
	maps.Copy(t.Fallbacks, l.fallbacks)
	maps.Copy(t.Failures, l.failures)
	for name, sum := range l.ended {
		t.Transports[name] = *sum
	}
	live := make([]*session, 0, l.live.length)
	for at := l.live.first; at != nil; at = at.next {
		live = append(live, at.member)
	}
	l.mu.Unlock()
	for _, s := range live {
		sum, counts := t.Transports[s.path.Transport], s.counts()
		if settled := s.account.settled.Load(); settled != nil {
			counts = *settled // or this snapshot could be ahead of the next
		}
		sum.Open++
		sum.addGrowth(&Counters{}, &counts)
		s.addLevels(&sum.Counters)
		t.Transports[s.path.Transport] = sum
	}
	return t
}

func (n *node) totals() Totals {
	t := n.ledger.totals()
	t.DroppedPackets = n.fabric.DroppedPackets()
	return t
}
