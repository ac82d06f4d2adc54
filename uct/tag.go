package uct

import (
	"errors"
	"fmt"

	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/ucs"
)

// Tag offload lets a device match tagged messages with posted receives. It is
// only the device's half of matching: what finds no receive goes to the
// interface's TagHandlers. Package tagmatch has the other half, and ucp uses
// both. Tagged messages and active messages of one endpoint stay in order.

// TagLimits are what an interface's tag offload can do. All are zero without it.
type TagLimits struct {
	// Limits are those of eager messages.
	Limits
	// MaxRendezvous limits the data of a rendezvous.
	MaxRendezvous int
	// MaxRendezvousHeader limits the header of TagRendezvous, and MaxRequest
	// that of TagRendezvousRequest.
	MaxRendezvousHeader, MaxRequest int
	// MaxReceives is the length of the device's list.
	MaxReceives int
}

// A RendezvousID names an unfinished TagRendezvous.
type RendezvousID uint32

// OffloadsTags reports whether the endpoint is connected, and both it and its
// peer have tag offload.
func (ep *Endpoint) OffloadsTags() bool { return ep.tags != nil }

// admitTag checks a tagged operation of n bytes.
func (ep *Endpoint) admitTag(n, limit int) error {
	if ep.tags == nil && ep.unusable() == nil {
		return fmt.Errorf("tag offload is off at this end or the peer's: %w", errors.ErrUnsupported)
	}
	if !ep.admits(n, limit) {
		return ep.reject(OpTag, n, limit)
	}
	return nil
}

// TagShort sends a tagged message. Like the other Tag methods, it needs tag offload, in
// which the peer's card matches messages to the receives that were posted with
// [Interface.PostTagReceive]. See [Endpoint.OffloadsTags].
func (ep *Endpoint) TagShort(tag uint64, data []byte) error {
	if err := ep.admitTag(len(data), ep.iface.attributes.Tag.MaxShort); err != nil {
		return err
	}
	return ep.accessed(OpTag, tag, len(data), ep.tags.TagShort(tag, mem.BorrowBytes(data)))
}

// TagBcopy calls pack with a buffer of size bytes, sends what it wrote as a tagged
// message, and returns its length. imm is a number that the receiver gets along with the
// message, as TagEnvelope.Imm.
func (ep *Endpoint) TagBcopy(tag, imm uint64, size int, pack Packer) (int, error) {
	if err := ep.admitTag(size, ep.iface.attributes.Tag.MaxBcopy); err != nil {
		return 0, err
	}
	if pack == nil {
		return 0, errNoPacker
	}
	n, err := ep.tags.TagBcopy(tag, imm, size, mem.BorrowFunc(pack))
	return n, ep.accessed(OpTag, tag, n, err)
}

// TagZcopy sends the buffers of iov as a tagged message, with imm beside it.
// They must stay as they are until comp or a later flush ends.
func (ep *Endpoint) TagZcopy(tag, imm uint64, iov []IOV, comp *ucs.Completion) error {
	limits, n := &ep.iface.attributes.Tag, TotalLen(iov)
	if err := ep.admitTag(n, limits.MaxZcopy); err != nil {
		return err
	}
	list, err := ep.checkIOV(OpTag, iov, limits.MaxIOV)
	if err != nil {
		return err
	}
	return ep.accessed(OpTag, tag, n, ep.tags.TagZcopy(tag, imm, list, comp))
}

// TagRendezvous offers buf, which lies in a region with RemoteRead, under a tag.
// If the peer's device matches it with a receive that has room, the device reads
// the data and comp ends. Otherwise the peer's software gets a Rendezvous with
// header, and must tell this side when to call CancelRendezvous. No flush waits
// for comp.
func (ep *Endpoint) TagRendezvous(tag uint64, header, buf []byte, region *Region, comp *ucs.Completion) (RendezvousID, error) {
	limits := &ep.iface.attributes.Tag
	switch err := ep.admitTag(len(buf), limits.MaxRendezvous); {
	case err != nil:
		return 0, err
	case len(header) > limits.MaxRendezvousHeader:
		return 0, &ucs.LimitError{What: "the header of a rendezvous", Need: len(header), Limit: limits.MaxRendezvousHeader}
	case !ep.state.CanSend(buf, region.shared()):
		return 0, ep.domain.checkBuffer(OpTag, IOV{buf, region}, false)
	case len(buf) == 0 || region.access&RemoteRead == 0:
		return 0, fmt.Errorf("%w: a rendezvous needs data, in a region with RemoteRead", ucs.ErrInvalid)
	}
	id, err := ep.tags.TagRendezvous(tag, mem.BorrowBytes(header), IOV{buf, region}, comp)
	return id, ep.accessed(OpTag, tag, len(buf), err)
}

// CancelRendezvous stops waiting for the peer's device: the rendezvous ends with
// ucs.ErrCanceled in the next Progress. It does nothing to one that has ended.
func (ep *Endpoint) CancelRendezvous(id RendezvousID) {
	if ep.tags != nil && ep.Err() == nil {
		ep.tags.CancelRendezvous(id)
	}
}

// TagRendezvousRequest sends only a header under a tag. It takes a receive as a
// message does, but always reaches the peer's software, as a Rendezvous.
func (ep *Endpoint) TagRendezvousRequest(tag uint64, header []byte) error {
	if err := ep.admitTag(len(header), ep.iface.attributes.Tag.MaxRequest); err != nil {
		return err
	}
	return ep.accessed(OpTag, tag, len(header), ep.tags.TagRendezvousRequest(tag, mem.BorrowBytes(header)))
}
