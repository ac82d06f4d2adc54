package fabric

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/gouct/gouct/ucp/internal/link"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// A round tries pairs of devices until one works. The dialer chooses the pairs, and
// the listener answers. Each message is a kind, a number and a body:
//
//	listener: offer, how many devices it has, the offer of its best
//	dialer:   offer, 0, its own offer
//	listener: ready
//	dialer:   done, once its first byte has been acknowledged
//
// The listener may answer with failed and a reason, and the dialer with next and the
// index of one of the listener's devices, which then makes an offer. A device drops
// what reaches a queue pair that is not connected yet, and the resend takes a second,
// so nothing is sent before ready.
type messageKind byte

const (
	kindOffer messageKind = iota
	kindReady
	kindFailed
	kindNext
	kindDone
)

type message struct {
	kind   messageKind
	number int
	body   []byte
}

const (
	maxDevices = 255
	maxReason  = 1 << 10
	// hurriedShare divides the patience for a pair that is not the last to try.
	hurriedShare = 4
)

var errBadTurn = fmt.Errorf("%w: the peer broke the order of the handshake", ucs.ErrProtocol)

// A round is one side's state during Connect.
type round struct {
	ctx       context.Context
	transport *transport
	talk      link.Conversation
	socket    link.Link
	devices   []string
	link      *Link // of the pair being tried
}

// Connect runs one side of a round of the handshake, with a peer at the given address.
// The socket stays the caller's until Link.Start.
func (n *Node) Connect(ctx context.Context, t uct.Transport, talk link.Conversation, listener bool, socket link.Link, peer netip.Addr) (*Link, error) {
	r := round{ctx: ctx, transport: n.transports[t.Name()], talk: talk, socket: socket}
	if r.transport == nil {
		return nil, fmt.Errorf("%w: transport %s is not configured", ucs.ErrUnreachable, t.Name())
	}
	var err error
	if listener {
		err = r.listen(peer)
	} else {
		err = r.dial(peer)
	}
	if err != nil {
		r.dropLink()
		return nil, err
	}
	return r.link, nil
}

func (r *round) findDevices(peer netip.Addr) (err error) {
	r.devices, err = r.transport.candidates(peer)
	r.devices = r.devices[:min(len(r.devices), maxDevices)]
	return err
}

func (r *round) say(m message) error {
	return r.talk.Say(append([]byte{byte(m.kind), byte(m.number)}, m.body...))
}

func (r *round) hear() (message, error) {
	b, err := r.talk.Hear()
	if err != nil {
		return message{}, err
	}
	if len(b) < 2 {
		return message{}, errBadTurn
	}
	return message{messageKind(b[0]), int(b[1]), b[2:]}, nil
}

func (r *round) ask(m message) (message, error) {
	if err := r.say(m); err != nil {
		return message{}, err
	}
	return r.hear()
}

func (r *round) dropLink() {
	if r.link != nil {
		_ = r.link.Close(false) // it carried nothing
		r.link = nil
	}
}

// offer replaces the round's link with one on a device. If a device that was open
// already refuses, it may have been removed and added again, so it is opened afresh.
func (r *round) offer(name string) (offer []byte, err error) {
	r.dropLink()
	t := r.transport
	r.link, offer, err = newLink(t, name, r.socket)
	if errors.Is(err, ucs.ErrDevice) && t.node.markStale(t, func(d *device) bool { return d.name == name }) {
		r.link, offer, err = newLink(t, name, r.socket)
	}
	return offer, err
}

// await sleeps on the round's link until try holds, or for as long as patience.
func (r *round) await(d link.Direction, patience time.Duration, try func() (bool, error)) error {
	l := r.link
	ctx, cancel := context.WithTimeoutCause(r.ctx, patience, fmt.Errorf("%w: nothing came through within %v", ucs.ErrUnreachable, patience))
	defer cancel()
	defer context.AfterFunc(ctx, func() { l.Wake(d) })()
	var done bool
	var err error
	l.Sleep(d, func() bool {
		done, err = try()
		return done || err != nil
	})
	if !done && err == nil {
		return context.Cause(ctx)
	}
	return err
}

// listen is the listener's side.
func (r *round) listen(peer netip.Addr) error {
	if err := r.findDevices(peer); err != nil {
		return err
	}
	turn, err := r.firstOffer()
	// Each pair takes two turns at most, and a dialer has no more devices than fit a byte.
	for turns := 0; err == nil && turns < 2*maxDevices*len(r.devices); turns++ {
		var m message
		switch m, err = r.ask(turn); {
		case err != nil:
		case m.kind == kindOffer && turn.kind == kindOffer:
			turn = failedOr(message{kind: kindReady}, r.link.connect(m.body))
		case m.kind == kindNext && m.number < len(r.devices):
			offer, failure := r.offer(r.devices[m.number])
			turn = failedOr(message{kindOffer, len(r.devices), offer}, failure)
		case m.kind == kindDone && turn.kind == kindReady:
			return r.await(link.In, r.transport.node.config.Patience, r.readGreeting)
		default:
			return errBadTurn
		}
	}
	if err == nil {
		return errBadTurn
	}
	return err
}

// firstOffer drops the devices that cannot be opened from the front of the list.
func (r *round) firstOffer() (message, error) {
	var reasons []error
	for ; len(r.devices) > 0; r.devices = r.devices[1:] {
		offer, err := r.offer(r.devices[0])
		if err == nil {
			return message{kindOffer, len(r.devices), offer}, nil
		}
		reasons = append(reasons, err)
	}
	return message{}, errors.Join(reasons...)
}

func failedOr(m message, err error) message {
	if err == nil {
		return m
	}
	reason := err.Error()
	return message{kind: kindFailed, body: []byte(reason[:min(len(reason), maxReason)])}
}

func (r *round) readGreeting() (bool, error) {
	n, err := r.link.Read(make([]byte, 1))
	return n > 0, err
}

// A pair is an index into the dialer's devices, and one into the listener's.
type pair struct{ ours, theirs int }

// pairsOf returns all pairs, those first whose devices both rank high.
func pairsOf(ours, theirs int) (pairs []pair) {
	for i := range ours * theirs {
		pairs = append(pairs, pair{i / theirs, i % theirs})
	}
	slices.SortStableFunc(pairs, func(a, b pair) int { return a.ours + a.theirs - b.ours - b.theirs })
	return pairs
}

// dial is the dialer's side.
func (r *round) dial(peer netip.Addr) error {
	theirs, err := r.hear()
	if err != nil {
		return err
	}
	if theirs.kind != kindOffer || theirs.number == 0 {
		return errBadTurn
	}
	if err := r.findDevices(peer); err != nil {
		return err
	}
	patience := r.transport.node.config.Patience
	pairs, giveUp := pairsOf(len(r.devices), theirs.number), time.Now().Add(patience)
	var reasons []error
	for i, p := range pairs {
		if i > 0 {
			if theirs, err = r.ask(message{kind: kindNext, number: p.theirs}); err != nil {
				return err
			}
		}
		last, wait := i == len(pairs)-1 || time.Now().After(giveUp), patience
		if !last {
			wait /= hurriedShare
		}
		failure, err := r.try(r.devices[p.ours], theirs, wait)
		switch {
		case err != nil:
			return err
		case failure == nil:
			return r.say(message{kind: kindDone})
		case len(pairs) > 1:
			failure = fmt.Errorf("%s to the peer's device %d: %w", r.devices[p.ours], p.theirs+1, failure)
		}
		if reasons = append(reasons, failure); last || r.ctx.Err() != nil {
			break
		}
	}
	return errors.Join(reasons...)
}

// try returns why a device of ours does not reach the one that has answered, or else
// the error that ends the round.
func (r *round) try(name string, theirs message, patience time.Duration) (failure, err error) {
	if theirs.kind != kindOffer {
		return refusal(theirs)
	}
	offer, failure := r.offer(name)
	if failure == nil {
		failure = r.link.connect(theirs.body)
	}
	if failure != nil {
		return failure, nil
	}
	answer, err := r.ask(message{kind: kindOffer, body: offer})
	if err != nil {
		return nil, err
	}
	if answer.kind != kindReady {
		return refusal(answer)
	}
	if failure := r.link.Write([]byte{0}, nil); failure != nil {
		return failure, nil
	}
	return r.await(link.Out, patience, func() (bool, error) {
		left, err := r.link.Pending()
		return left == 0, err
	}), nil
}

func refusal(m message) (failure, err error) {
	if m.kind != kindFailed {
		return nil, errBadTurn
	}
	reason := strings.Map(func(c rune) rune { return max(c, ' ') }, string(m.body))
	return fmt.Errorf("%w: the peer says: %s", ucs.ErrUnreachable, reason), nil
}
