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
//	dialer:   offer, 0, its answer to that
//	listener: ready
//	dialer:   done, how many more devices both have; once its first byte has been acknowledged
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

// An attempt is one side's state during Connect.
type attempt struct {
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
	a := attempt{ctx: ctx, transport: n.transports[t.Name()], talk: talk, socket: socket}
	if a.transport == nil {
		return nil, fmt.Errorf("%w: transport %s is not configured", ucs.ErrUnreachable, t.Name())
	}
	if n.isClosed() {
		return nil, errNodeClosed
	}
	var err error
	if listener {
		err = a.listen(peer)
	} else {
		err = a.dial(peer)
	}
	if err != nil {
		a.dropLink()
		return nil, err
	}
	return a.link, nil
}

func (a *attempt) findDevices(peer netip.Addr) error {
	devices, err := a.transport.candidates(peer)
	for _, d := range devices[:min(len(devices), maxDevices)] {
		a.devices = append(a.devices, d.Name)
	}
	return err
}

func (a *attempt) say(m message) error {
	return a.talk.Say(append([]byte{byte(m.kind), byte(m.number)}, m.body...))
}

func (a *attempt) hear() (message, error) {
	b, err := a.talk.Hear()
	if err != nil {
		return message{}, err
	}
	if len(b) < 2 {
		return message{}, errBadTurn
	}
	return message{messageKind(b[0]), int(b[1]), b[2:]}, nil
}

func (a *attempt) ask(m message) (message, error) {
	if err := a.say(m); err != nil {
		return message{}, err
	}
	return a.hear()
}

func (a *attempt) dropLink() {
	if a.link != nil {
		_ = a.link.Close(false) // it carried nothing
		a.link = nil
	}
}

// useDevice replaces the attempt's link with one on the named device.
func (a *attempt) useDevice(name string) (err error) {
	a.dropLink()
	a.link, err = newLink(a.transport, name, a.socket)
	return err
}

func (a *attempt) offer(name string) ([]byte, error) {
	if err := a.useDevice(name); err != nil {
		return nil, err
	}
	return a.link.offer()
}

// await sleeps on the round's link until try holds, or for as long as patience.
func (a *attempt) await(d link.Direction, patience time.Duration, try func() (bool, error)) error {
	l := a.link
	ctx, cancel := context.WithTimeoutCause(a.ctx, patience, silenceError(patience))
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
func (a *attempt) listen(peer netip.Addr) error {
	if err := a.findDevices(peer); err != nil {
		return err
	}
	turn, err := a.firstOffer()
	// Each pair takes two turns at most, and a dialer has no more devices than fit a byte.
	for turns := 0; err == nil && turns < 2*maxDevices*len(a.devices); turns++ {
		var m message
		switch m, err = a.ask(turn); {
		case err != nil:
		case m.kind == kindOffer && turn.kind == kindOffer:
			turn = failedOr(message{kind: kindReady}, a.link.connect(a.ctx, m.body))
		case m.kind == kindNext && m.number < len(a.devices):
			offer, failure := a.offer(a.devices[m.number])
			turn = failedOr(message{kindOffer, len(a.devices), offer}, failure)
		case m.kind == kindDone && turn.kind == kindReady:
			a.link.allowDetour(m.number > 0)
			return a.await(link.In, a.transport.node.config.Patience, a.readGreeting)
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
func (a *attempt) firstOffer() (message, error) {
	var reasons []error
	for ; len(a.devices) > 0; a.devices = a.devices[1:] {
		offer, err := a.offer(a.devices[0])
		if err == nil {
			return message{kindOffer, len(a.devices), offer}, nil
		}
		reasons = append(reasons, err)
	}
	return message{}, errors.Join(reasons...)
}

func failedOr(m message, err error) message {
	if err == nil {
		return m
	}
	return message{kind: kindFailed, body: reasonBytes(err)}
}

// reasonBytes returns an error as it is sent to a peer, and peerReason turns that back.
func reasonBytes(err error) []byte {
	reason := err.Error()
	return []byte(reason[:min(len(reason), maxReason)])
}

func peerReason(b []byte) error {
	reason := strings.Map(func(c rune) rune { return max(c, ' ') }, string(b))
	return fmt.Errorf("%w: the peer says: %s", ucs.ErrUnreachable, reason)
}

func (a *attempt) readGreeting() (bool, error) {
	n, err := a.link.Read(make([]byte, 1))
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
func (a *attempt) dial(peer netip.Addr) error {
	theirs, err := a.hear()
	if err != nil {
		return err
	}
	if theirs.kind != kindOffer || theirs.number == 0 {
		return errBadTurn
	}
	if err := a.findDevices(peer); err != nil {
		return err
	}
	patience, theirCount := a.transport.node.config.Patience, theirs.number
	pairs, giveUp := pairsOf(len(a.devices), theirCount), time.Now().Add(patience)
	var reasons []error
	for i, p := range pairs {
		if i > 0 {
			if theirs, err = a.ask(message{kind: kindNext, number: p.theirs}); err != nil {
				return err
			}
		}
		last, wait := i == len(pairs)-1 || time.Now().After(giveUp), patience
		if !last {
			wait /= hurriedShare
		}
		failure, err := a.try(a.devices[p.ours], theirs, wait)
		switch {
		case err != nil:
			return err
		case failure == nil:
			spare := min(len(a.devices), theirCount) - 1
			a.link.allowDetour(spare > 0)
			return a.say(message{kind: kindDone, number: spare})
		case len(pairs) > 1:
			failure = fmt.Errorf("%s to the peer's device %d: %w", a.devices[p.ours], p.theirs+1, failure)
		}
		reasons = append(reasons, failure)
		if last || a.ctx.Err() != nil {
			break
		}
	}
	return errors.Join(reasons...)
}

// try returns why a device of ours does not reach the one that has answered, or else
// the error that ends the round.
func (a *attempt) try(name string, theirs message, patience time.Duration) (failure, err error) {
	if theirs.kind != kindOffer {
		return refusal(theirs)
	}
	if failure := a.useDevice(name); failure != nil {
		return failure, nil
	}
	offer, failure := a.link.answer(a.ctx, theirs.body)
	if failure != nil {
		return failure, nil
	}
	answer, err := a.ask(message{kind: kindOffer, body: offer})
	if err != nil {
		return nil, err
	}
	if answer.kind != kindReady {
		return refusal(answer)
	}
	if failure := a.link.Write([]byte{0}, nil); failure != nil {
		return failure, nil
	}
	return a.await(link.Out, patience, func() (bool, error) {
		left, err := a.link.Pending()
		return left == 0, err
	}), nil
}

func refusal(m message) (failure, err error) {
	if m.kind != kindFailed {
		return nil, errBadTurn
	}
	return peerReason(m.body), nil
}
