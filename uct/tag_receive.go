package uct

import (
	"errors"
	"fmt"

	"github.com/gouct/gouct/ucs"
)

// A TagEnvelope is what comes with every tagged message.
type TagEnvelope struct {
	// From is this side's endpoint to the sender, or nil if that is gone.
	From *Endpoint
	// Imm is the immediate of TagBcopy or TagZcopy, and otherwise zero.
	Tag, Imm uint64
}

// A Rendezvous is a TagRendezvous or TagRendezvousRequest that software must
// finish. It is valid until the callback that gets it returns.
type Rendezvous struct {
	Header []byte
	// Length is the size of the data, or zero for a request.
	Length int
	// Key reads the data, at offset 0, through TagEnvelope.From. It may be
	// copied, and needs no Close.
	Key RemoteKey
}

// TagHandlers get the tagged messages that the device found no receive for.
// Without a handler they are dropped, as active messages are.
type TagHandlers struct {
	Eager      func(TagEnvelope, Message)
	Rendezvous func(TagEnvelope, *Rendezvous)
}

// SetTagHandlers sets the handlers of unexpected messages.
func (iface *Interface) SetTagHandlers(handlers TagHandlers) error {
	if _, err := iface.tagDriver(); err != nil {
		return err
	}
	iface.unexpected = handlers
	return nil
}

// A TagReceive is an entry of the device's list. It takes the first message
// whose tag equals Tag in the bits of Mask.
type TagReceive struct {
	Tag, Mask uint64
	// Buf needs a Region only if it is longer than TagLimits.MaxZcopy. That
	// region stays busy until the receive ends.
	Buf    []byte
	Region *Region
	// Consumed, if set, is called when a message has matched, before any later
	// message is reported. Result has its TagEnvelope, but for Imm.
	Consumed func(*TagReceive)
	// Done is called once, with Result, when Buf is the caller's again.
	Done   func(*TagReceive)
	Result TagResult

	iface *Interface // while posted
	entry int        // the driver's
}

// A TagResult is how a receive ended.
type TagResult struct {
	TagEnvelope
	// Length is the whole message's, even if less was stored.
	Length int
	// Fetched says that the device read the data of a TagRendezvous.
	Fetched bool
	// Rendezvous, if set, is left to software, and Buf holds nothing of use.
	Rendezvous *Rendezvous
	// Err matches io.ErrShortBuffer if Buf has only the start of the message,
	// ucs.ErrCanceled, or the failure of the sender's endpoint.
	Err error
}

// ErrTagListFull means that a receive was not posted, and must wait in software
// until another has ended.
var ErrTagListFull = errors.New("the device's tag list is full")

// PostTagReceive adds a receive to the list against which the card matches tagged
// messages. A message that finds no receive there is called unexpected, and goes to the
// TagHandlers. Unexpected messages that arrived before this call are still reported to
// them, and the new receive matches nothing until they all have been.
func (iface *Interface) PostTagReceive(r *TagReceive) error {
	driver, err := iface.tagDriver()
	if err != nil {
		return err
	}
	if r == nil || r.Done == nil || r.iface != nil {
		return fmt.Errorf("%w: a tagged receive needs a Done, and cannot be posted twice", ucs.ErrInvalid)
	}
	if r.Region != nil && r.Region.dmaBuf != nil {
		return fmt.Errorf("%w: a dma-buf cannot hold a tagged receive, since the CPU delivers short messages", ucs.ErrInvalid)
	}
	limits := &iface.attributes.Tag
	if len(r.Buf) > limits.MaxRendezvous {
		return &ucs.LimitError{What: "the length of a tagged receive", Need: len(r.Buf), Limit: limits.MaxRendezvous}
	}
	if len(r.Buf) > limits.MaxZcopy {
		if err := iface.domain.checkBuffer(OpTag, IOV{r.Buf, r.Region}, true); err != nil {
			return err
		}
	}
	r.entry, err = driver.PostTagReceive(r)
	if err == nil {
		r.iface, r.Result = iface, TagResult{}
	}
	return err
}

// CancelTagReceive withdraws a posted receive. It later ends with ucs.ErrCanceled, or
// with a message if one matched it first.
//
// With force, it ends immediately and its callback does not run. Only the handler of an
// unexpected message may use force, to claim a receive that matches that message. This is
// safe because the card cannot have matched such a receive.
func (iface *Interface) CancelTagReceive(r *TagReceive, force bool) {
	if r == nil || r.iface != iface || iface.closed {
		return
	}
	if force {
		r.iface = nil
	}
	iface.driver.(tagReceiver).CancelTagReceive(r.entry, force)
}

func (iface *Interface) tagDriver() (tagReceiver, error) {
	if iface.closed {
		return nil, errInterfaceClosed
	}
	if driver, ok := iface.driver.(tagReceiver); ok && iface.attributes.Tag.MaxReceives > 0 {
		return driver, nil
	}
	return nil, fmt.Errorf("%v has no tag offload, or it is off: %w", iface.domain, errors.ErrUnsupported)
}

// receivedTag counts an unexpected message, and reports whether to deliver it.
func (iface *Interface) receivedTag(envelope TagEnvelope, length int, handled bool) bool {
	iface.state.Received.Add(length)
	if iface.tracer != nil {
		iface.tracer.emit(Trace{Op: OpTag, Offset: envelope.Tag, Length: length})
	}
	if !handled || iface.closed {
		iface.dropped++
		return false
	}
	return true
}
