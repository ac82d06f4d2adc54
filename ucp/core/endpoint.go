package core

import (
	"cmp"
	"fmt"
	"io"

	"github.com/gouct/gouct/internal/fifo"
	"github.com/gouct/gouct/ucs"
)

// EndpointConfig holds an endpoint's settings. The zero value is right.
type EndpointConfig struct {
	// OwnInbox keeps the endpoint's tagged messages apart from other peers'.
	OwnInbox bool
	// OnStream, if set, is called when bytes of the stream arrive that no Read waits
	// for. It must not call into the worker.
	OnStream func()
	// WholePackets keeps the end of the peer's window from cutting a packet of the stream in
	// two. A Write of up to PacketSize then leaves all at once or not at all.
	WholePackets bool
	// MaxSendQueue is the setting of that name in uct.EndpointConfig.
	MaxSendQueue int
}

// An Endpoint is a connection to one peer.
type Endpoint struct {
	// What a short message needs comes first.
	w         *Worker
	main      lane
	peerToken uint64
	limits    limits
	phase     phase
	offload   offloadState
	tags      channel
	counters  Counters
	active    activeChannel
	stream    streamChannel

	config     EndpointConfig
	transport  *transport
	token      uint64 // that starts each message to it
	peer       offer
	bulk       bulkLane
	controls   fifo.Queue[control]
	rendezvous rendezvousTable
	rings      ringPair
	remotes    map[*Remote]struct{}
	fate       fate
	parting    parting
}

// A fate is how an endpoint stops working, in the order that it does.
type fate struct {
	lost    error // why a lane failed, while the peer's last messages come in
	err     error // why calls are refused
	cause   error // why the lanes were closed
	watches requestList
}

type phase uint8

const (
	unlinked phase = iota
	linking        // Offer has made a link
	open
	closing // only the goodbyes are left
	ended
)

// ErrPeerClosed ends the operations of an endpoint whose peer has shut down. It
// matches both io.EOF and ucs.ErrPeerFailed.
var ErrPeerClosed error = peerClosed{}

type peerClosed struct{}

func (peerClosed) Error() string   { return "the peer closed the connection" }
func (peerClosed) Unwrap() []error { return []error{io.EOF, ucs.ErrPeerFailed} }

var (
	errEndpointClosed = fmt.Errorf("endpoint: %w", ucs.ErrClosed)
	errShutDown       = fmt.Errorf("request was %w by closing its endpoint", ucs.ErrCanceled)
)

// NewEndpoint returns an endpoint that is not connected yet.
func (w *Worker) NewEndpoint(config EndpointConfig) *Endpoint {
	ep := &Endpoint{w: w, config: config}
	ep.main.ep, ep.bulk.ep = ep, ep
	ep.tags = channel{ep: ep, number: channelTags, inbox: &w.Inbox}
	if config.OwnInbox {
		ep.tags.inbox = &Inbox{w: w, careful: true}
	}
	ep.active.channel = channel{ep: ep, number: channelActive, inbox: &ep.active.arrived}
	ep.stream.channel = channel{ep: ep, number: channelStream}
	for _, ch := range ep.channels() {
		ch.refundAt, ch.crowdedAt = w.config.Window/4, w.config.Window
	}
	ep.tags.crowdedAt = w.config.Window/2 - messageCost
	w.endpoints[ep] = struct{}{}
	if w.closed {
		ep.close()
	}
	return ep
}

// Inbox returns where the endpoint's tagged messages arrive.
func (ep *Endpoint) Inbox() *Inbox { return ep.tags.inbox }

// Err returns why the endpoint takes no more operations, or nil. Messages that
// arrived whole before that can still be received.
func (ep *Endpoint) Err() error { return ep.fate.err }

// Watch ends r, with the reason, when the endpoint stops taking operations.
func (ep *Endpoint) Watch(r *Request) error {
	if err := ep.check(r); err != nil {
		return err
	}
	r.start(ep, kindEvent, nil)
	ep.fate.watches.push(r)
	return nil
}

// check says why an operation cannot be posted, if it cannot.
func (ep *Endpoint) check(r *Request) error {
	if r.unusable() {
		return errRequestBusy
	}
	return ep.fate.err
}

// Lose fails the endpoint with err, but only after Progress has delivered the messages
// that have already arrived. Call it if you learn by other means that the peer has gone.
func (ep *Endpoint) Lose(err error) { ep.lose(cmp.Or(err, errCanceled)) }

// lose takes the news that a link has failed. The endpoint follows once the
// peer's last messages are in.
func (ep *Endpoint) lose(err error) {
	if ep.fate.lost == nil && ep.phase != ended {
		ep.fate.lost, ep.w.chores = err, true
		ep.w.lost.Push(ep)
	}
}

func (ep *Endpoint) applyLoss() {
	switch {
	case ep.fate.lost == nil: // of an attempt that has been dropped since
	case ep.phase < open && ep.parting.early: // Connect ends it, and keeps its data
		ep.fate.lost = nil
	case ep.phase < open:
		ep.dropAttempt()
	default:
		ep.end(ep.fate.lost)
	}
}

// violate fails the endpoint because of what its peer sent.
func (ep *Endpoint) violate(what string) {
	ep.end(fmt.Errorf("%w: the peer sent %s", ucs.ErrProtocol, what))
}

// Abort fails the endpoint at once, with err. Outside a callback, all its
// requests have ended when it returns.
func (ep *Endpoint) Abort(err error) {
	if err == nil {
		err = errCanceled
	}
	ep.end(err)
	ep.w.flushCallbacks()
}

// Close releases the endpoint without waiting for the peer, so what was sent may
// be lost; Shutdown comes first to prevent that. Unfinished requests end with
// ucs.ErrCanceled. Closing twice does nothing.
func (ep *Endpoint) Close() {
	ep.close()
	ep.w.flushCallbacks()
}

func (ep *Endpoint) close() {
	ep.end(errShutDown)
	ep.refuse(errEndpointClosed)
	delete(ep.w.endpoints, ep)
	if len(ep.w.endpoints) == 0 {
		ep.w.messages.empty()
	}
}

// refuse makes all later calls fail, and drops what they could have received.
func (ep *Endpoint) refuse(err error) {
	ep.fate.err = err
	if ep.config.OwnInbox {
		ep.tags.inbox.closeInbox(err)
	}
	ep.active.discard()
	ep.stream.discard()
}

// stop refuses new operations, and ends those that the peer cannot touch.
func (ep *Endpoint) stop(err error) {
	if ep.fate.err == nil {
		ep.fate.err = err
	}
	ep.reroute()
	for _, ch := range ep.channels() {
		ch.stop(err)
	}
	if ep.config.OwnInbox {
		ep.tags.inbox.end(err)
	}
	if ep.tags.overflow.listed {
		ep.tags.inbox.pruneCrowded()
	}
	ep.stream.stop(err)
	ep.fate.watches.abort(err)
	for _, m := range ep.rendezvous.revocable {
		if m.announced {
			m.drop()
		}
	}
	ep.rendezvous.revocable = nil
}

// end closes the links, and then ends every request.
func (ep *Endpoint) end(err error) {
	if ep.phase == ended {
		return
	}
	if ep.parting.heard {
		err = ep.parting.cause
	}
	ep.phase, ep.fate.cause = ended, err
	ep.stop(err)
	ep.abortTransfers(err)
	ep.dropLinks()
	ep.abortTickets(err)
	ep.endLoans()
	ep.closeRingIn()
	ep.closeRingOut()
	for remote := range ep.remotes {
		remote.Close()
	}
	ep.parting.end(err)
}

func (ep *Endpoint) abortTransfers(err error) {
	ep.main.transfers.abort(err)
	ep.bulk.transfers.abort(err)
}

func (ep *Endpoint) abortTickets(err error) {
	for _, r := range ep.rendezvous.tickets.requests {
		if r != nil {
			r.abort(err)
		}
	}
}
