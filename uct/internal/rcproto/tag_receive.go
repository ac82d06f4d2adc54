package rcproto

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/gouct/gouct/internal/rdma/tmh"
	"github.com/gouct/gouct/tagmatch"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// tagArrival, as an arrival's buffer, stands for the oldest TagEvent.
const tagArrival = -1

func (iface *Interface) deliverTagEvent() {
	l := iface.tags
	switch event := l.events.Pop(); event.Kind {
	case TagUnexpected:
		iface.lend(event.Buffer)
		iface.unexpected(&event, iface.ReceiveBytes(event.Buffer, event.Length))
	case TagUnexpectedStart, TagUntaggedStart, TagNextPacket:
		iface.takePacket(&event)
	case TagListDone:
		l.operationDone(event.Removed)
	case tagSenderClosed:
		l.drop(&event.From.tags.assembly)
		l.endAll(event.From.failure(), func(e *tagEntry) bool { return e.from == event.From })
	case tagRendezvousCanceled:
		event.From.endRendezvous(event.Imm, ucs.ErrCanceled)
	default:
		l.matched(&event)
	}
}

func (iface *Interface) unexpected(event *TagEvent, message []byte) {
	l := iface.tags
	defer l.sync.Handled() // only after the handler, even one that panics
	if len(message) < tmh.HeaderSize || len(message) > tmh.HeaderSize+l.maxEager {
		event.From.violation(fmt.Sprintf("a tagged message of %d bytes", len(message)))
		return
	}
	header := tmh.ParseHeader(message)
	envelope, body := event.envelope(header), slices.Clip(message[tmh.HeaderSize:])
	switch {
	case header.Op == tmh.Rendezvous:
		if r := l.offered(event.From, body); r != nil {
			iface.host.DeliverRendezvous(envelope, r)
		}
	case event.isRequest(header):
		iface.host.DeliverRendezvous(envelope, l.requested(body))
	default:
		iface.delivering.length = len(message)
		iface.host.DeliverEager(envelope, body)
	}
}

func (event *TagEvent) envelope(header tmh.Header) uct.TagEnvelope {
	envelope := uct.TagEnvelope{Tag: header.Tag}
	if event.From != nil {
		envelope.From = (*uct.Endpoint)(event.From.host)
	}
	if header.Op == tmh.Eager {
		envelope.Imm = uint64(header.Context)<<32 | uint64(event.Imm)
	}
	return envelope
}

func (event *TagEvent) isRequest(header tmh.Header) bool {
	return header.Op == tmh.Eager && event.HasImm && event.Imm == 0 && header.Context == 0
}

// requested returns a rendezvous that is only a header. It copies that, because
// a callback may post the buffer that held it.
func (l *tagList) requested(header []byte) *uct.Rendezvous {
	l.header = append(l.header[:0], header...)
	l.rendezvous = uct.Rendezvous{Header: l.header}
	return &l.rendezvous
}

// offered parses what follows the tag header of a rendezvous, or returns nil.
func (l *tagList) offered(from *Endpoint, body []byte) *uct.Rendezvous {
	if len(body) < tmh.SourceSize {
		from.violation("a rendezvous with no source")
		return nil
	}
	source, r := tmh.ParseSource(body), l.requested(body[tmh.SourceSize:])
	r.Length = int(source.Length)
	if from != nil {
		from.host.ReadKey(&r.Key, Remote{source.Addr, source.Key}.binding(), r.Length)
	}
	return r
}

// matched handles the events of one entry of the list.
func (l *tagList) matched(event *TagEvent) {
	if int(event.Entry) >= len(l.entries) {
		return
	}
	switch e := &l.entries[event.Entry]; {
	case e.state == entryIdle:
	case event.Kind == TagAbandoned:
		l.end(event.Entry, event.From.failure())
	case event.Kind == TagMatched && e.state == entryListed:
		l.listed--
		e.state, e.from, e.header = entryMatched, event.From, event.Header
		if r := e.receive; r != nil {
			r.Result.TagEnvelope = event.envelope(tmh.Header{Tag: e.header.Tag})
			if r.Consumed != nil {
				r.Consumed(r)
			}
		}
	case e.state == entryMatched:
		l.end(event.Entry, l.stored(e, event))
	}
}

// stored fills in the result of a receive whose target the device has written.
func (l *tagList) stored(e *tagEntry, event *TagEvent) error {
	r := e.receive
	if r == nil {
		return nil
	}
	if event.Length > len(e.target) {
		return fmt.Errorf("%w: it stored %d bytes in a buffer of %d", ucs.ErrDevice, event.Length, len(e.target))
	}
	event.From = e.from
	data, result := e.target[:event.Length], &r.Result
	result.TagEnvelope = event.envelope(e.header)
	switch {
	case event.Kind == TagLeftToSoftware:
		result.Rendezvous = l.offered(e.from, data[min(len(data), tmh.HeaderSize):])
		if result.Rendezvous == nil {
			return ucs.ErrProtocol
		}
		result.Length = result.Rendezvous.Length
		return nil
	case event.isRequest(e.header):
		result.Rendezvous = l.requested(data)
		return nil
	}
	result.Length, result.Fetched = len(data), e.header.Op == tmh.Rendezvous
	if e.region == nil {
		copy(r.Buf, data)
	}
	_, err := tagmatch.Fit(len(data), len(r.Buf))
	return err
}

// failure returns why an endpoint, which may be gone, delivers no more.
func (ep *Endpoint) failure() error {
	if ep == nil {
		return ucs.ErrPeerFailed
	}
	return cmp.Or(ep.reason, ucs.ErrPeerFailed)
}
