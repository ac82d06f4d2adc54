package uct

import "github.com/gouct/gouct/ucs"

// A TagDriver is an InterfaceDriver that has tag offload if its Attributes say so.
type TagDriver interface {
	// PostTagReceive returns a number for CancelTagReceive, or ErrTagListFull.
	// The driver fills r.Result and calls InterfaceHost.EndTagReceive, from
	// Progress or Close.
	PostTagReceive(r *TagReceive) (entry int, err error)
	CancelTagReceive(entry int, force bool)
}

// A TagSender sends tagged messages, under the rules of an EndpointDriver.
type TagSender interface {
	TagShort(tag uint64, data []byte) error
	TagBcopy(tag, imm uint64, size int, pack Packer) (int, error)
	TagZcopy(tag, imm uint64, iov []IOV, comp *ucs.Completion) error
	TagRendezvous(tag uint64, header []byte, data IOV, comp *ucs.Completion) (RendezvousID, error)
	CancelRendezvous(id RendezvousID)
	TagRendezvousRequest(tag uint64, header []byte) error
}

// UseTags turns an endpoint's tagged sends on. Connect calls it if the peer has
// tag offload too.
func (h *EndpointHost) UseTags(sender TagSender) { h.tags = sender }

// ReadKey makes key read length bytes of the peer's memory.
func (h *EndpointHost) ReadKey(key *RemoteKey, binding Binding, length int) {
	size := uint64(length)
	*key = RemoteKey{peer: h.peer, owner: h.peer, readable: size, size: size, access: RemoteRead, domain: h.domain, binding: binding}
}

// DeliverEager runs the handler of an unexpected eager message.
func (h *InterfaceHost) DeliverEager(envelope TagEnvelope, data []byte) {
	if h.receivedTag(envelope, len(data), h.unexpected.Eager != nil) {
		h.unexpected.Eager(envelope, Message{Data: data, iface: (*Interface)(h)})
	}
}

// DeliverRendezvous runs the handler of an unexpected rendezvous.
func (h *InterfaceHost) DeliverRendezvous(envelope TagEnvelope, r *Rendezvous) {
	if h.receivedTag(envelope, r.Length, h.unexpected.Rendezvous != nil) {
		h.unexpected.Rendezvous(envelope, r)
	}
}

// EndTagReceive hands a receive back.
func (h *InterfaceHost) EndTagReceive(r *TagReceive) {
	r.iface = nil
	r.Done(r)
}

func (h *InterfaceHost) receivedTag(envelope TagEnvelope, length int, handled bool) bool {
	h.received.add(length)
	if h.tracer != nil {
		h.tracer.emit(Trace{Op: OpTag, Offset: envelope.Tag, Length: length})
	}
	if !handled || h.closed {
		h.dropped++
		return false
	}
	return true
}
