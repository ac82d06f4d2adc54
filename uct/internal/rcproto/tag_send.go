package rcproto

import (
	"github.com/gouct/gouct/internal/rdma/tmh"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/driver"
)

// An eager message's 64-bit immediate is split between the header's context and
// the send's immediate, and a zero one is left out. That frees an eager message
// with an immediate of zero to mean a rendezvous request.
//
// Tagged messages take no credits: a matched one needs no receive buffer, and
// the layer above must bound the unexpected ones anyway.

func (iface *Interface) tagLimits() uct.TagLimits {
	l := &iface.limits
	if l.MaxTags == 0 {
		return uct.TagLimits{}
	}
	return uct.TagLimits{
		Limits: uct.Limits{
			MaxShort: max(l.MaxInlineSend, l.MaxStaged) - tmh.HeaderSize,
			MaxBcopy: MaxMessage, MaxZcopy: iface.tags.maxEager, MaxIOV: l.MaxSendGather,
		},
		MaxRendezvous:       l.MaxTransfer,
		MaxRendezvousHeader: tmh.MaxRendezvous - tmh.HeaderSize - tmh.SourceSize,
		MaxRequest:          l.MaxInlineSend - tmh.HeaderSize,
		MaxReceives:         l.MaxTags,
	}
}

func eagerHeader(b []byte, tag, imm uint64) []byte {
	return tmh.Header{Op: tmh.Eager, Context: uint32(imm >> 32), Tag: tag}.Append(b[:0])
}

func (ep *Endpoint) sendEager(signal bool, imm uint64, head []byte, gather []Segment) {
	flags := ep.flags(signal)
	if imm == 0 {
		ep.commit(flags, ep.qp.Send(flags, head, nil, gather))
	} else {
		ep.commit(flags, ep.tags.pair.SendImm(flags, uint32(imm), head, nil, gather))
	}
}

// TagShort implements driver.TagSender.
func (ep *Endpoint) TagShort(tag uint64, data []byte) error {
	if !ep.canSend(tmh.HeaderSize + len(data)) {
		return ucs.ErrNoResource
	}
	ep.send(eagerHeader(ep.iface.head[:], tag, 0), data)
	return nil
}

// TagBcopy implements driver.TagSender.
func (ep *Endpoint) TagBcopy(tag, imm uint64, size int, pack uct.Packer) (int, error) {
	if !ep.canSend(tmh.HeaderSize + size) {
		return 0, ucs.ErrNoResource
	}
	iface := ep.iface
	buffer := iface.packBuffer(tmh.HeaderSize + size)
	n, err := driver.Pack(pack, buffer[tmh.HeaderSize:][:size])
	if err != nil {
		return 0, err
	}
	eagerHeader(buffer, tag, imm)
	if total := tmh.HeaderSize + n; total <= iface.limits.MaxInlineSend {
		ep.sendEager(false, imm, buffer[:total], nil)
	} else {
		ep.sendEager(true, imm, nil, iface.nextBuffer(total))
		ep.trackBuffer(nil)
	}
	return n, nil
}

// TagZcopy implements driver.TagSender.
func (ep *Endpoint) TagZcopy(tag, imm uint64, iov []uct.IOV, comp *ucs.Completion) error {
	if n := uct.TotalLen(iov); n > MaxMessage && !ep.tags.peerTakesLong {
		return &ucs.LimitError{What: "the length of an eager message to a peer without multi-packet receives", Need: n, Limit: MaxMessage}
	}
	if !ep.hasRoom() {
		return ucs.ErrNoResource
	}
	ep.sendEager(comp != nil, imm, eagerHeader(ep.iface.head[:], tag, imm), appendSegments(ep.iface.gather[:0], iov))
	if comp != nil {
		ep.track(comp)
	}
	return nil
}

// TagRendezvousRequest implements driver.TagSender.
func (ep *Endpoint) TagRendezvousRequest(tag uint64, header []byte) error {
	if !ep.hasRoom() {
		return ucs.ErrNoResource
	}
	flags := ep.flags(false)
	ep.commit(flags, ep.tags.pair.SendImm(flags, 0, eagerHeader(ep.iface.head[:], tag, 0), header, nil))
	return nil
}

// tagging is what an endpoint has with tag offload.
type tagging struct {
	pair          TagQueuePair // the endpoint's queue pair
	offers        offers
	assembly      assembly
	peerTakesLong bool // eager messages of up to maxLongEager
}

// offers are an endpoint's unfinished rendezvous. An id, which the peer's device
// echoes, is a slot and how often that has been used, so a late echo ends nothing.
type offers struct {
	slots []offer
	free  []uint16
}

type offer struct {
	comp *ucs.Completion
	id   uint32
	open bool
}

const maxOffers = 1 << 16

// TagRendezvous implements driver.TagSender.
func (ep *Endpoint) TagRendezvous(tag uint64, header []byte, data uct.IOV, comp *ucs.Completion) (uct.RendezvousID, error) {
	o := &ep.tags.offers
	if len(o.free) == 0 && len(o.slots) < maxOffers {
		o.free = append(o.free, uint16(len(o.slots)))
		o.slots = append(o.slots, offer{id: uint32(len(o.slots))})
	}
	if !ep.hasRoom() || len(o.free) == 0 {
		return 0, ucs.ErrNoResource
	}
	slot := &o.slots[o.free[len(o.free)-1]]
	o.free = o.free[:len(o.free)-1]
	*slot = offer{comp, slot.id + maxOffers, true}
	comp.Begin()

	head := tmh.Header{Op: tmh.Rendezvous, Context: slot.id, Tag: tag}.Append(ep.iface.head[:0])
	source := tmh.Source{Addr: segmentOf(data.Buf, data.Region).Addr, Key: ep.iface.tags.device.RemoteKey(data.Region), Length: uint32(len(data.Buf))}
	ep.send(source.Append(head), header)
	return uct.RendezvousID(slot.id), nil
}

// CancelRendezvous implements driver.TagSender.
func (ep *Endpoint) CancelRendezvous(id uct.RendezvousID) {
	ep.iface.Tagged(TagEvent{Kind: tagRendezvousCanceled, From: ep, Imm: uint32(id)})
}

func (ep *Endpoint) endRendezvous(id uint32, err error) {
	if ep.tags == nil { // only a confused peer ends one here
		return
	}
	o, index := &ep.tags.offers, uint16(id)
	if int(index) >= len(o.slots) || !o.slots[index].open || o.slots[index].id != id {
		return
	}
	comp := o.slots[index].comp
	o.slots[index] = offer{id: id}
	o.free = append(o.free, index)
	comp.End(err)
}

// closeTags ends what waits for a peer that is gone.
func (ep *Endpoint) closeTags() {
	for _, slot := range ep.tags.offers.slots {
		ep.endRendezvous(slot.id, ep.reason)
	}
	// What the peer has stored already is still in the inbox, ahead of this.
	ep.iface.Tagged(TagEvent{Kind: tagSenderClosed, From: ep})
}
