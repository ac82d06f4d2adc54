package core

import (
	"cmp"
	"errors"
	"io"

	"github.com/gouct/gouct/internal/fifo"
	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/internal/rdma/tmh"
	"github.com/gouct/gouct/tagmatch"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// With a transport that has tag offload, the oldest receives of the worker's Inbox
// are in the device too, and peers send tagged messages through the device:
//
//	an eager message   its data, with the sender's ticket as the immediate
//	a rendezvous       the words of its announcement; and the data's
//	                   place, for the device to read it, if its key is lent
//
// The device must see every message that could match what it holds. So while any
// endpoint bypasses it, it holds nothing, and that endpoint's peer gets no credit
// until it has given all back.
type offload struct {
	*tagmatch.Offload[*Request, *message]
	w         *Worker
	transport *transport
	senders   map[*uct.Endpoint]*Endpoint
	gated     fifo.Queue[*Endpoint]
	spare     []*deviceReceive
}

// A deviceReceive is a Request's entry in the device's list.
type deviceReceive struct {
	uct.TagReceive
	request *Request
	// start is what the buffer began with. The device stores an announcement there, which may
	// be longer than the message that it announces.
	start [2*tmh.HeaderSize + announcementWords*wordSize]byte
}

// offloadState is how an endpoint's tagged messages travel.
type offloadState struct {
	offered, gated bool // what its offer said
	sends          bool // through the peer's device
	bypasses       bool // the peer's reach the worker's Inbox without ours
}

func (w *Worker) startOffload(t *transport, iface *uct.Interface) error {
	o := &offload{w: w, transport: t, senders: map[*uct.Endpoint]*Endpoint{}}
	o.Offload = tagmatch.NewOffload(&w.matcher, o)
	if err := iface.SetTagHandlers(uct.TagHandlers{Eager: o.unexpectedEager, Rendezvous: o.unexpectedRendezvous}); err != nil {
		return err
	}
	w.offload, w.chores, w.careful = o, true, true
	for ep := range w.endpoints {
		ep.reroute()
		if ep.offload.bypasses {
			o.Suspend()
		}
	}
	return nil
}

// offerOffload settles what an endpoint's offer says.
func (ep *Endpoint) offerOffload() {
	if ep.config.OwnInbox {
		return
	}
	o, s := ep.w.offload, &ep.offload
	s.offered = o != nil && o.transport == ep.transport
	if !s.offered {
		ep.bypass()
	}
	s.gated = s.offered || o != nil && o.Held() > 0
}

// joinOffload follows the connecting of the link.
func (ep *Endpoint) joinOffload() {
	o, s, link := ep.w.offload, &ep.offload, ep.main.link
	s.sends = ep.peer.Offload && link.OffloadsTags()
	if s.offered && link.OffloadsTags() {
		o.senders[link] = ep
		return
	}
	if s.offered {
		ep.bypass()
	}
	if s.gated {
		o.gated.Push(ep)
	}
}

func (ep *Endpoint) bypass() {
	ep.offload.bypasses = true
	if ep.w.offload != nil {
		ep.w.offload.Suspend()
	}
}

// mayBypass checks a tagged message that has not come through the device, which
// could be filling the very receive that it matches.
func (ep *Endpoint) mayBypass() bool {
	if o := ep.tags.inbox.offload; o != nil && o.Held() > 0 {
		ep.violate("a tagged message around the device")
		return false
	}
	return true
}

func (ep *Endpoint) leaveOffload() {
	if o := ep.w.offload; o != nil {
		delete(o.senders, ep.main.link)
		if ep.offload.bypasses {
			o.Resume()
		}
	}
	ep.offload = offloadState{}
}

func (o *offload) progress() {
	for o.gated.Len() > 0 && o.Held() == 0 {
		if ep := o.gated.Pop(); ep.offload.gated {
			ep.offload.gated, ep.tags.refund = false, o.w.config.Window
			ep.main.kick()
		}
	}
	o.Refill()
}

// Append implements tagmatch.Device. A buffer that the device cannot fill in
// place gives it only the start, which is all that an eager message needs.
func (o *offload) Append(entry *tagmatch.Entry[*Request]) bool {
	r, t := entry.Value, o.transport
	if r.recv.limit > 0 || o.Held() >= t.Tag.MaxReceives {
		return false
	}
	o.w.holdMemory(r)
	d, m := o.newReceive(), r.memory
	d.Tag, d.Mask, d.Buf = entry.Tag(), entry.Mask(), r.buf[:min(len(r.buf), t.Tag.MaxZcopy)]
	if m != nil && len(r.buf) >= minLent {
		d.Region = m.usableRegion(t)
		if d.Region != nil {
			d.Buf = r.buf[:min(len(r.buf), t.Tag.MaxRendezvous)]
		}
	}
	_, _ = mem.GuardedCopy(d.start[:], d.Buf) // a buffer that faults fails when it is filled
	d.request, r.recv.device = r, d
	if t.iface.PostTagReceive(&d.TagReceive) != nil {
		o.release(d)
		return false
	}
	return true
}

// Withdraw implements tagmatch.Device.
func (o *offload) Withdraw(entry *tagmatch.Entry[*Request]) {
	o.transport.iface.CancelTagReceive(&entry.Value.recv.device.TagReceive, false)
}

// Forget implements tagmatch.Device.
func (o *offload) Forget(entry *tagmatch.Entry[*Request]) {
	o.transport.iface.CancelTagReceive(&entry.Value.recv.device.TagReceive, true)
	o.release(entry.Value.recv.device)
}

func (o *offload) newReceive() *deviceReceive {
	if last := len(o.spare) - 1; last >= 0 {
		d := o.spare[last]
		o.spare = o.spare[:last]
		return d
	}
	d := new(deviceReceive)
	d.Consumed = func(*uct.TagReceive) {
		o.Consumed(&d.request.recv.entry)
		d.request.state, d.request.kind = begun, kindRecv
	}
	d.Done = func(*uct.TagReceive) { o.done(d) }
	return d
}

func (o *offload) release(d *deviceReceive) {
	d.request.recv.device = nil
	d.request, d.Buf, d.Region = nil, nil, nil
	o.spare = append(o.spare, d)
}

func (o *offload) done(d *deviceReceive) {
	r, result := d.request, d.Result
	if result.Rendezvous != nil {
		_, _ = mem.GuardedCopy(d.Buf, d.start[:])
	}
	o.release(d)
	ep := o.senders[result.From]
	switch {
	case r.state == posted:
		if o.Withdrawn(&r.recv.entry) {
			r.err = errCanceled
			o.w.complete(r)
		}
	case ep == nil || result.Err != nil && !errors.Is(result.Err, io.ErrShortBuffer):
		r.tag, r.ep, r.err = result.Tag, ep, cmp.Or(result.Err, ucs.ErrPeerFailed)
		o.w.complete(r)
	case result.Rendezvous != nil:
		if h, ok := ep.parseRendezvous(result.Tag, result.Rendezvous.Header); ok {
			ep.tags.place(r, &h, nil)
		} else {
			r.start(ep, kindRecv, r.buf)
			r.abort(ep.fate.err)
		}
	default:
		ep.stored(r, &result)
	}
}

// stored ends a receive that the device has filled.
func (ep *Endpoint) stored(r *Request, result *uct.TagResult) {
	h := header{tag: result.Tag, length: result.Length, ticket: result.Imm, announced: result.Fetched}
	ep.counters.Received.add(h.length)
	ep.accept(r, &h)
	r.received()
	ep.tags.consume(h.credit())
}

func (ep *Endpoint) parseRendezvous(tag uint64, b []byte) (h header, ok bool) {
	if len(b) == announcementWords*wordSize {
		h = parseAnnouncement(tag, b)
		return h, ep.tags.admits(&h, nil)
	}
	ep.violate("a malformed rendezvous")
	return h, false
}

func (o *offload) unexpectedEager(e uct.TagEnvelope, m uct.Message) {
	if ep := o.senders[e.From]; ep != nil && ep.phase <= open {
		ep.tags.arrive(&header{tag: e.Tag, length: len(m.Data), ticket: e.Imm}, m.Data)
	}
}

func (o *offload) unexpectedRendezvous(e uct.TagEnvelope, r *uct.Rendezvous) {
	if ep := o.senders[e.From]; ep != nil && ep.phase <= open {
		if h, ok := ep.parseRendezvous(e.Tag, r.Header); ok {
			ep.tags.place(ep.tags.inbox.expected(h.tag), &h, nil)
		}
	}
}

// byDevice reports whether the channel's messages go through the peer's device.
func (ch *channel) byDevice() bool { return ch.ep.offload.sends && ch.number == channelTags }

func (ep *Endpoint) sendEagerByDevice(tag, ticket uint64, data []byte) error {
	data, err := ep.w.stage(data)
	if err != nil {
		return err
	}
	link := ep.main.link
	if ticket == 0 && len(data) <= min(ep.transport.Tag.MaxShort, maxShort) {
		return link.TagShort(tag, data)
	}
	_, err = link.TagBcopy(tag, ticket, len(data), func(dst []byte) int { return copy(dst, data) })
	return err
}

func (ep *Endpoint) announceByDevice(r *Request, announced *header) (err error) {
	var packed [announcementWords * wordSize]byte
	words := announced.announcement()
	h := packed[:pack(packed[:], words[:], nil)]
	// What the device fetches, the peer's software sees no header of.
	if r.rendezvous.loan == 0 || announced.overflow || len(r.buf) > ep.transport.Tag.MaxRendezvous {
		return ep.main.link.TagRendezvousRequest(r.tag, h)
	}
	r.transfer.comp.Reset()
	r.resumeLater()
	r.rendezvous.deviceID, err = ep.main.link.TagRendezvous(r.tag, h, r.buf, ep.rendezvous.loans[r.rendezvous.loan-1].region, &r.transfer.comp)
	return err
}

// leaveDevice is for a send that the peer's software has answered.
func (r *Request) leaveDevice() {
	if r.awaitsMatch() && r.transfer.comp.Pending() > 0 {
		r.ep.main.link.CancelRendezvous(r.rendezvous.deviceID)
	}
}
