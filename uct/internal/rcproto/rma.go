package rcproto

import (
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/driver"
)

// PutShort implements driver.Endpoint.
func (ep *Endpoint) PutShort(data []byte, key *uct.RemoteKey, offset uint64) error {
	inline := len(data) <= ep.iface.limits.MaxInlineWrite
	if !ep.hasRoom() || !inline && !ep.hasBuffer() {
		return ucs.ErrNoResource
	}
	if inline {
		ep.write(false, remoteAt(key, offset), data, nil)
		return nil
	}
	gather, staged := ep.setAside(nil, data)
	ep.write(true, remoteAt(key, offset), nil, gather)
	ep.trackAside(staged)
	return nil
}

func (ep *Endpoint) write(signal bool, to Remote, inline []byte, gather []Segment) {
	flags := ep.flags(signal)
	ep.commit(flags, ep.qp.Write(flags, to, inline, gather))
}

// PutBcopy implements driver.Endpoint.
func (ep *Endpoint) PutBcopy(size int, pack uct.Packer, key *uct.RemoteKey, offset uint64) (int, error) {
	if !ep.hasRoom() || !ep.hasBuffer() {
		return 0, ucs.ErrNoResource
	}
	iface := ep.iface
	buffer := iface.buffers.bytes(iface.buffers.next())
	n, err := driver.Pack(pack, buffer[:size])
	switch {
	case n == 0:
	case n <= iface.limits.MaxInlineWrite:
		ep.write(false, remoteAt(key, offset), buffer[:n], nil)
	default:
		ep.write(true, remoteAt(key, offset), nil, iface.nextBuffer(n))
		ep.trackBuffer(nil)
	}
	return n, err
}

// PutZcopy implements driver.Endpoint.
func (ep *Endpoint) PutZcopy(iov []uct.IOV, key *uct.RemoteKey, offset uint64, comp *ucs.Completion) error {
	if !ep.hasRoom() {
		return ucs.ErrNoResource
	}
	ep.write(comp != nil, remoteAt(key, offset), nil, appendSegments(ep.iface.gather[:0], iov))
	if comp != nil {
		ep.track(comp)
	}
	return nil
}

// CanRead reports whether the limit on unfinished gets allows another.
func (ep *Endpoint) CanRead() bool { return ep.iface.readBytes < ep.iface.config.ReadBytes }

// Reading notes that the last post is a get of n bytes, which ends comp.
func (ep *Endpoint) Reading(n int, comp *ucs.Completion) {
	ep.track(comp).read = n
	ep.iface.readBytes += n
}

func (ep *Endpoint) read(from Remote, scatter []Segment) {
	flags := ep.flags(true)
	ep.commit(flags, ep.qp.Read(flags, from, scatter))
	ep.lastReply = ep.posted()
}

// GetBcopy implements driver.Endpoint.
func (ep *Endpoint) GetBcopy(dst []byte, key *uct.RemoteKey, offset uint64, comp *ucs.Completion) error {
	if !ep.hasRoom() || !ep.CanRead() || !ep.hasBuffer() {
		return ucs.ErrNoResource
	}
	ep.read(remoteAt(key, offset), ep.iface.nextBuffer(len(dst)))
	op := ep.trackBuffer(comp)
	op.dst, op.read = dst, len(dst)
	ep.iface.readBytes += len(dst)
	return nil
}

// GetZcopy implements driver.Endpoint.
func (ep *Endpoint) GetZcopy(iov []uct.IOV, key *uct.RemoteKey, offset uint64, comp *ucs.Completion) error {
	if !ep.hasRoom() || !ep.CanRead() {
		return ucs.ErrNoResource
	}
	iface, n := ep.iface, uct.TotalLen(iov)
	ep.read(remoteAt(key, offset), appendSegments(iface.gather[:0], iov))
	ep.Reading(n, comp)
	return nil
}

// Atomic implements driver.Endpoint.
func (ep *Endpoint) Atomic(a uct.Atomic, key *uct.RemoteKey, offset uint64, result []byte, comp *ucs.Completion) error {
	iface := ep.iface
	if !ep.hasRoom() || result != nil && len(iface.replies.free) == 0 {
		return ucs.ErrNoResource
	}
	reply := iface.sink
	if result != nil {
		if iface.limits.LoneFetch && ep.posted() != max(ep.retired, ep.lastFetch) {
			ep.signalAll()
			ep.heldUntil = ep.posted()
			return ucs.ErrNoResource
		}
		reply = iface.replies.segment(iface.replies.next(), wordSize)
	}
	reply.Length = uint32(a.Size)
	flags := ep.flags(result != nil || iface.limits.NoFence)
	ep.commit(flags, ep.qp.Atomic(flags, remoteAt(key, offset), a, reply))
	ep.lastReply = ep.posted()
	if result != nil {
		ep.lastFetch = ep.posted()
		op := ep.track(comp)
		op.holds, op.slot, op.dst = holdsReply, iface.replies.take(), result
	}
	return nil
}

// Sink returns where the reply of a 64-bit atomic that fetches nothing goes.
func (ep *Endpoint) Sink() *Segment { return &ep.iface.sink }
