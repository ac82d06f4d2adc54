package core

import "slices"

// Tagged messages that nobody receives keep their credit. Once they fill the window, the
// message that a receive is waiting for would be stuck behind them. So a receiver that is
// crowded, and has a receive waiting, lets its peer announce messages without credit.
// Their data stays with the sender, and their order is kept. The data of a short one follows
// when there is credit again, so that its send ends without a receive, as it usually does.
type overflowState struct {
	allowed int         // what this side may still announce so
	owed    requestList // the short sends that it has

	granted int  // what the peer may
	held    int  // such messages of the peer's that wait to be received
	listed  bool // in its inbox's crowded channels
}

// overflowBatch is the most that is granted and not yet used.
const overflowBatch = 256

// maxOverflow makes the records of such messages weigh up to four windows.
func (ch *channel) maxOverflow() int { return 4 * ch.ep.w.config.Window / messageCost }

// needsOverflow reports whether the peer may soon be unable to send anything.
func (ch *channel) needsOverflow() bool {
	return ch.held > ch.crowdedAt && ch.overflow.granted <= overflowBatch/2 && ch.ep.phase <= open
}

// relieve grants overflow now if a receive is waiting, and otherwise when one is posted.
func (ch *channel) relieve() {
	in := ch.inbox
	if in.matcher.Waiting() {
		ch.grantOverflow()
	}
	if !ch.overflow.listed && ch.needsOverflow() {
		ch.overflow.listed, in.careful, in.crowded = true, true, append(in.crowded, ch)
	}
}

func (ch *channel) grantOverflow() {
	o := &ch.overflow
	if n := min(overflowBatch, ch.maxOverflow()-o.held) - o.granted; n > 0 && ch.needsOverflow() {
		o.granted += n
		ch.ep.tell(control{kind: ctlOverflow, a: uint64(n)})
	}
}

// relieveCrowded follows the posting of a receive.
func (in *Inbox) relieveCrowded() {
	for _, ch := range in.crowded {
		ch.grantOverflow()
	}
	in.pruneCrowded()
}

func (in *Inbox) pruneCrowded() {
	in.crowded = slices.DeleteFunc(in.crowded, func(ch *channel) bool {
		ch.overflow.listed = ch.needsOverflow()
		return !ch.overflow.listed
	})
}

func (ch *channel) admitsOverflow() bool {
	if ch.overflow.granted == 0 {
		ch.ep.end(errOverdrawn)
		return false
	}
	ch.overflow.granted--
	ch.overflow.held++
	return true
}

func (ch *channel) releaseOverflow() {
	ch.overflow.held--
	ch.relieve()
}

func (ch *channel) gainOverflow(n uint64) {
	if n > uint64(overflowBatch-ch.overflow.allowed) {
		ch.ep.violate("impossible credit")
		return
	}
	ch.overflow.allowed += int(n)
	ch.ep.main.kick()
}

// postOwed sends the data of the oldest short message that went as overflow.
func (ch *channel) postOwed(r *Request) error {
	if err := ch.ep.main.send(idOwed, r.buf, r.rendezvous.ticket); err != nil {
		return err
	}
	ch.credit -= len(r.buf) + messageCost
	r.unlist()
	return nil
}

// arriveOwed makes an ordinary message of such a one, unless it has been matched since.
func (ch *channel) arriveOwed(ticket uint64, data []byte) {
	ep, cost := ch.ep, len(data)+messageCost
	switch m := ep.rendezvous.revocable[ticket]; {
	case m == nil:
		ch.consume(cost)
	case !m.overflow || m.length != len(data):
		ep.violate("data of no message")
	default:
		delete(ep.rendezvous.revocable, ticket)
		m.header = header{tag: m.tag, length: m.length}
		m.data = append(make([]byte, 0, 1<<sizeClass(len(data))), data...)
		ch.overflow.held--
		if ch.hold(cost) {
			ep.tell(control{kind: ctlTaken, a: ticket})
			ch.relieve()
		}
	}
}
