package core

import (
	"fmt"

	"github.com/gouct/gouct/ucs"
)

// A channel is one ordered kind of traffic, in both directions, and its credit.
type channel struct {
	ep     *Endpoint
	number uint64

	quick  int // see Endpoint.reroute
	credit int // what the peer will hold for us
	sends  requestList

	inbox     *Inbox
	held      int // the cost of what waits to be received
	refund    int // credit that the peer has not been given back yet
	refundAt  int
	crowdedAt int // a peer that has more held may be out of credit
	overflow  overflowState

	// An eager message that lacks fragments goes to one of these.
	missing  int
	receiver *Request
	partial  *message
}

const (
	channelTags = iota
	channelActive
	channelStream
	numChannels
)

// messageCost is the credit that a message takes beyond its eager data: about
// what the record of an unexpected one weighs.
const messageCost = 256

var errOverdrawn = fmt.Errorf("%w: the peer sent more than its credit allows", ucs.ErrProtocol)

func (ep *Endpoint) channels() [numChannels]*channel {
	return [...]*channel{&ep.tags, &ep.active.channel, &ep.stream.channel}
}

// hold counts what must wait for the user, and fails a peer that ignores its
// window.
func (ch *channel) hold(cost int) bool {
	ch.held += cost
	return ch.held <= ch.crowdedAt || ch.crowd()
}

func (ch *channel) crowd() bool {
	if ch.held > ch.ep.w.config.Window {
		ch.ep.end(errOverdrawn)
		return false
	}
	if !ch.overflow.listed || ch.inbox.matcher.Waiting() {
		ch.relieve()
	}
	return true
}

// consume gives credit back, a quarter of the window at a time.
func (ch *channel) consume(cost int) {
	ch.refund += cost
	if ch.refund >= ch.refundAt {
		ch.repay()
	}
}

func (ch *channel) repay() {
	if ep := ch.ep; ch.refund > ep.w.config.Window {
		ep.lose(errOverdrawn)
	} else {
		ep.considerRing()
		ep.main.kick()
	}
}

func (ep *Endpoint) gainCredit(number, bytes uint64) {
	if number >= numChannels || bytes > maxSetting*2 {
		ep.violate("impossible credit")
		return
	}
	ep.channels()[number].credit += int(bytes)
	ep.main.kick()
}

// starve notes that a request waits for credit.
func (ch *channel) starve() error {
	ch.ep.counters.CreditWaits++
	return errIdle
}

func (ch *channel) stop(err error) {
	ch.credit, ch.overflow.allowed = 0, 0
	ch.sends.abort(err)
	if r := ch.receiver; r != nil {
		r.abort(err)
	}
	if m := ch.partial; m != nil {
		m.drop()
	}
	ch.receiver, ch.partial = nil, nil
}
