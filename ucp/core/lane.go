package core

import (
	"errors"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// A lane is one uct endpoint and the work that waits for it. The main lane
// carries all messages, in order; transfers go on either. Operations queue only
// here and in the channels: all that uct is given to keep is onRoom.
type lane struct {
	link      *uct.Endpoint
	ep        *Endpoint
	ring      *ringWriter
	ready     bool // link is connected
	busy      bool // pump is running, or waits for room
	turn      int
	transfers requestList
	onRoom    *uct.Request // has uct call pump when the link can take more
}

// errIdle says that a source of work has nothing that could be posted.
var errIdle = errors.New("nothing to post")

func (l *lane) open(t *transport) (err error) {
	l.link, err = t.iface.NewEndpoint(uct.EndpointConfig{
		OnFailure:    func(_ *uct.Endpoint, err error) { l.ep.lose(err) },
		MaxSendQueue: l.ep.config.MaxSendQueue,
	})
	l.onRoom = &uct.Request{Run: l.pump}
	return err
}

func (l *lane) close() {
	if link := l.link; link != nil {
		l.link, l.ready, l.busy = nil, false, false
		_ = link.Close() // what is left of a link that will not close is the interface's
	}
}

// kick posts what the endpoint's lanes can take.
func (ep *Endpoint) kick() {
	ep.main.kick()
	ep.bulk.kick()
}

// kick posts what the lane can take now, and leaves the rest to Progress.
func (l *lane) kick() {
	if l.busy || !l.ready {
		return
	}
	l.busy = true
	if l.pump() != uct.Finished {
		if err := l.link.Enqueue(l.onRoom); err != nil {
			l.ep.lose(err)
		}
	}
}

const (
	// numSources counts the three channels and the transfers.
	numSources = numChannels + 1
	// maxPosts is how much one lane posts before others get their turn.
	maxPosts = 64
)

// pump posts control messages first, and then one piece from each source of
// work in turn, so that none starves another.
func (l *lane) pump() uct.Outcome {
	err := l.postControls()
	for posts, idle := 0, 0; err == nil && idle < numSources; {
		if posts == maxPosts {
			return uct.Yielded
		}
		err = l.step(l.turn)
		if err != nil && err != errIdle { //nolint:errorlint // never wrapped
			break // and the same source goes first next time
		}
		if err == nil {
			posts, idle, err = posts+1, 0, l.postControls()
		} else {
			idle, err = idle+1, nil
		}
		l.turn = (l.turn + 1) % numSources
	}
	if err == ucs.ErrNoResource { //nolint:errorlint // never wrapped
		return uct.Blocked
	}
	if err != nil {
		l.ep.lose(err) // and the lane stays busy for good
		return uct.Finished
	}
	l.busy = false
	return uct.Finished
}

func (l *lane) postControls() error {
	if l != &l.ep.main {
		return nil
	}
	return l.ep.sendControls()
}

func (l *lane) step(source int) error {
	ep := l.ep
	if source == numChannels {
		if r := l.transfers.head; r != nil && ep.phase >= open {
			return l.postTransfer(r)
		}
		return errIdle
	}
	ch := ep.channels()[source]
	if l != &ep.main || ep.phase != open {
		return errIdle
	}
	if r := ch.overflow.owed.head; r != nil && ch.credit >= len(r.buf)+messageCost {
		return ch.postOwed(r)
	}
	switch r := ch.sends.head; {
	case r == nil:
		return errIdle
	case source == channelStream:
		return ep.stream.post(r)
	default:
		return ch.post(r)
	}
}
