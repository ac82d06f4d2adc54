package rcproto

import (
	"encoding/binary"

	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/driver"
)

// AmShort implements driver.Endpoint.
func (ep *Endpoint) AmShort(id uct.AmID, header uint64, payload []byte) error {
	if !ep.HasCredit() || !ep.canSend(HeaderSize+uct.AmHeaderSize+len(payload)) {
		return ucs.ErrNoResource
	}
	ep.send(binary.LittleEndian.AppendUint64(ep.takeHeader(id), header), payload)
	return nil
}

// canSend reports whether send can take n bytes.
func (ep *Endpoint) canSend(n int) bool {
	return ep.hasRoom() && (n <= ep.iface.limits.MaxInlineSend || ep.hasBuffer())
}

// send sends a copy of head and payload.
func (ep *Endpoint) send(head, payload []byte) {
	if len(head)+len(payload) <= ep.iface.limits.MaxInlineSend {
		flags := ep.flags(false)
		ep.commit(flags, ep.qp.Send(flags, head, payload, nil))
		return
	}
	gather, staged := ep.setAside(head, payload)
	flags := ep.flags(true)
	ep.commit(flags, ep.qp.Send(flags, nil, nil, gather))
	ep.trackAside(staged)
}

// setAside copies a short operation that is too long to go inline to device
// memory, or else to the next send buffer.
func (ep *Endpoint) setAside(head, payload []byte) (gather []Segment, staged bool) {
	iface, n := ep.iface, len(head)+len(payload)
	gather = iface.gather[:1]
	if n <= iface.limits.MaxStaged {
		gather[0], staged = iface.device.(Stager).Stage(head, payload)
		if staged {
			return gather, true
		}
	}
	buffer := iface.buffers.bytes(iface.buffers.next())
	copy(buffer[copy(buffer, head):], payload)
	return iface.nextBuffer(n), false
}

func (ep *Endpoint) trackAside(staged bool) {
	if staged {
		ep.track(nil).holds = holdsStage
	} else {
		ep.trackBuffer(nil)
	}
}

// nextBuffer returns a gather list of the first n bytes of the next send buffer.
func (iface *Interface) nextBuffer(n int) []Segment {
	return append(iface.gather[:0], iface.buffers.segment(iface.buffers.next(), n))
}

// packBuffer returns where to pack a send of n bytes that canSend allows.
func (iface *Interface) packBuffer(n int) []byte {
	if n <= iface.limits.MaxInlineSend {
		return iface.inline
	}
	return iface.buffers.bytes(iface.buffers.next())
}

// AmBcopy implements driver.Endpoint.
func (ep *Endpoint) AmBcopy(id uct.AmID, size int, pack uct.Packer) (int, error) {
	if !ep.HasCredit() || !ep.canSend(HeaderSize+size) {
		return 0, ucs.ErrNoResource
	}
	iface := ep.iface
	buffer := iface.packBuffer(HeaderSize + size)
	n, err := driver.Pack(pack, buffer[HeaderSize:][:size])
	if err != nil {
		return 0, err
	}
	binary.LittleEndian.PutUint32(buffer, ep.NextHeader(id))
	if HeaderSize+n <= iface.limits.MaxInlineSend {
		// Inline data spares the device a read, and us the buffer.
		ep.send(nil, buffer[:HeaderSize+n])
		return n, nil
	}
	flags := ep.flags(true)
	ep.commit(flags, ep.qp.Send(flags, nil, nil, iface.nextBuffer(HeaderSize+n)))
	ep.trackBuffer(nil)
	return n, nil
}

// AmZcopy implements driver.Endpoint.
func (ep *Endpoint) AmZcopy(id uct.AmID, header []byte, iov []uct.IOV, comp *ucs.Completion) error {
	iface := ep.iface
	inline := iface.limits.MaxInlineHeader != 0
	if !ep.HasCredit() || !ep.hasRoom() || !inline && !ep.hasBuffer() {
		return ucs.ErrNoResource
	}
	head := append(ep.takeHeader(id), header...)
	if inline {
		flags := ep.flags(comp != nil)
		ep.commit(flags, ep.qp.Send(flags, head, nil, appendSegments(iface.gather[:0], iov)))
		if comp != nil {
			ep.track(comp)
		}
		return nil
	}
	copy(iface.buffers.bytes(iface.buffers.next()), head)
	flags := ep.flags(true)
	ep.commit(flags, ep.qp.Send(flags, nil, nil, appendSegments(iface.nextBuffer(len(head)), iov)))
	ep.trackBuffer(comp)
	return nil
}

// segmentOf returns the segment of a buffer in a region.
func segmentOf(buf []byte, region *uct.Region) Segment {
	r := &driver.RegionOf(region).Registration
	return Segment{mem.Addr(buf) + r.Shift, uint32(len(buf)), r.LocalKey}
}

func appendSegments(list []Segment, iov []uct.IOV) []Segment {
	for i := range iov {
		list = append(list, segmentOf(iov[i].Buf, iov[i].Region))
	}
	return list
}
