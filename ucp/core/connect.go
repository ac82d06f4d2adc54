package core

import (
	"encoding/binary"
	"fmt"

	"github.com/gouct/gouct/internal/fifo"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// An offer is what an endpoint tells its peer before they connect. The uct
// endpoint's address follows it.
type offer struct {
	Version                      uint8
	Token                        uint64
	Window, MaxActive, MaxPacket uint32
	// Offload asks for tagged messages to go through the device. Gated says that
	// any others must wait for their first credit.
	Offload, Gated bool
}

// limits are the sizes that the two sides have agreed on. They are zero until Connect.
type limits struct {
	whole  int // the longest message that is sent without choosing a protocol
	packet int // the most that one uct message carries after the token
	eager  int // the longest message that is sent before its receive
}

const (
	wireVersion = 2
	// minPacket leaves room for the longest control message.
	minPacket = 512
	// maxPacket keeps a fragment in the cache between its two copies.
	maxPacket = 256 << 10
	// maxEager is the longest message that may be copied twice at the receiver.
	maxEager = 256 << 10
	// maxWhole is the longest message for which a rendezvous never pays.
	maxWhole = 8 << 10
)

var errNoOffer = fmt.Errorf("%w: an endpoint connects once after each Offer", ucs.ErrInvalid)

// Offer prepares the endpoint to connect over the named transport, and returns the bytes
// that the peer passes to Connect. Keep them secret from everyone else. An earlier offer
// that was never connected is discarded.
func (ep *Endpoint) Offer(transport string) ([]byte, error) {
	if err := ep.prepare(transport); err != nil {
		return nil, err
	}
	return ep.encodeOffer()
}

// Answer is Offer and Connect, for the side that has the peer's offer first. The peer
// learns from the answer that this side is ready, so no packet has to be sent twice.
func (ep *Endpoint) Answer(transport string, peerOffer []byte) ([]byte, error) {
	if err := ep.prepare(transport); err != nil {
		return nil, err
	}
	if err := ep.Connect(peerOffer); err != nil {
		return nil, err
	}
	return ep.encodeOffer()
}

// AddressOf returns the uct address in an offer, for uct.Domain.Resolve.
func AddressOf(peerOffer []byte) []byte { return peerOffer[min(binary.Size(offer{}), len(peerOffer)):] }

func (ep *Endpoint) prepare(transport string) error {
	if ep.fate.err != nil {
		return ep.fate.err
	}
	if ep.connected() {
		return fmt.Errorf("%w: the endpoint is connected already", ucs.ErrInvalid)
	}
	ep.dropAttempt()
	w := ep.w
	t, err := w.transport(transport)
	if err != nil {
		return err
	}
	if err := w.openInterface(t); err != nil {
		return err
	}
	if err := ep.main.open(t); err != nil {
		return err
	}
	ep.transport, ep.token, ep.phase = t, w.tokens.add(ep), linking
	ep.offerOffload()
	return nil
}

func (ep *Endpoint) encodeOffer() ([]byte, error) {
	w, t := ep.w, ep.transport
	b, err := binary.Append(nil, binary.LittleEndian, offer{
		Version: wireVersion, Token: ep.token, MaxPacket: uint32(min(t.Am.MaxBcopy, maxPacket)),
		Window: uint32(w.config.Window), MaxActive: uint32(w.config.MaxActive),
		Offload: ep.offload.offered, Gated: ep.offload.gated,
	})
	return append(b, ep.main.link.Address()...), err
}

// Link returns the uct endpoint that Offer made, or nil. It tells the transport
// and the device, and must not be used to send.
func (ep *Endpoint) Link() *uct.Endpoint { return ep.main.link }

// Connect connects to the endpoint that made peerOffer, and starts the queued
// operations. It does not wait for the peer.
func (ep *Endpoint) Connect(peerOffer []byte) error {
	if err := ep.connectLink(peerOffer); err != nil {
		return err
	}
	ep.phase, ep.limits.packet = open, min(int(ep.peer.MaxPacket), ep.transport.Am.MaxBcopy, maxPacket)-wordSize
	ep.limits.eager = min(maxEager, int(ep.peer.Window)/4)
	ep.limits.whole = min(maxWhole, ep.limits.eager, ep.limits.packet-wordSize)
	for _, ch := range ep.channels() {
		if ch != &ep.tags || !ep.peer.Gated || ep.offload.sends {
			ch.credit += int(ep.peer.Window)
		}
	}
	ep.reroute()
	ep.kick()
	if ep.parting.early {
		ep.hearGoodbye(false)
	}
	ep.ResumeActive()
	return nil
}

func (ep *Endpoint) connected() bool { return ep.limits.packet != 0 }

func (ep *Endpoint) connectLink(peerOffer []byte) error {
	if ep.fate.err != nil {
		return ep.fate.err
	}
	if ep.phase != linking {
		return errNoOffer
	}
	n, err := binary.Decode(peerOffer, binary.LittleEndian, &ep.peer)
	switch p := ep.peer; {
	case err != nil:
		return fmt.Errorf("%w: the offer of %d bytes is too short", ucs.ErrInvalid, len(peerOffer))
	case p.Version != wireVersion:
		return fmt.Errorf("%w: the offer has version %d, not %d", ucs.ErrInvalid, p.Version, wireVersion)
	case p.Window < minWindow || p.Window > maxSetting || p.MaxActive > maxSetting || p.MaxPacket < minPacket:
		return fmt.Errorf("%w: the offer has impossible limits", ucs.ErrInvalid)
	}
	if err := ep.main.link.Connect(peerOffer[n:]); err != nil {
		return err
	}
	ep.peerToken, ep.main.ready = ep.peer.Token, true
	ep.joinOffload()
	return nil
}

func (ep *Endpoint) dropAttempt() {
	ep.dropLinks()
	ep.phase, ep.fate.lost = unlinked, nil
}

func (ep *Endpoint) dropLinks() {
	if ep.main.link != nil {
		ep.w.tokens.remove(ep.token)
	}
	ep.leaveOffload()
	ep.controls = fifo.Queue[control]{}
	ep.main.close()
	ep.closeBulk()
}
