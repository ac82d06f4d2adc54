package uct

import (
	"encoding/binary"
	"fmt"

	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/ucs"
)

// AmHeaderSize is the size of AmShort's header.
const AmHeaderSize = 8

// A Packer writes the data of a bcopy operation to the start of dst, and
// returns how many bytes it wrote. It runs inside the call that takes it, only
// if the operation is accepted, and must not keep dst or call into the worker.
type Packer func(dst []byte) int

// AmShort sends an active message to the peer's handler for id. The message consists of
// header, as 8 little-endian bytes, followed by payload.
func (ep *Endpoint) AmShort(id AmID, header uint64, payload []byte) error {
	return ep.fast.AmShort(id, header, mem.BorrowBytes(payload))
}

func (g *general) AmShort(id AmID, header uint64, payload []byte) error {
	ep, n := (*Endpoint)(g), AmHeaderSize+len(payload)
	if limit := ep.iface.attributes.Am.MaxShort; !ep.admitsAm(id, n, limit) {
		return ep.rejectAm(OpAmShort, id, n, limit)
	}
	if err := ep.driver.AmShort(id, header, payload); err != nil {
		return ep.refused(err)
	}
	ep.state.Ops[OpAmShort].Add(n)
	if t := ep.iface.tracer; t != nil {
		t.sentShort(ep, id, header, payload)
	}
	return nil
}

// Words are the header of AmShort2.
type Words struct{ First, Second uint64 }

// AmShort2 is AmShort with a header of two words.
func (ep *Endpoint) AmShort2(id AmID, header Words, payload []byte) error {
	return ep.copying.AmShort2(id, header, mem.BorrowBytes(payload))
}

func (g *general) AmShort2(id AmID, header Words, payload []byte) error {
	ep, n := (*Endpoint)(g), 2*AmHeaderSize+len(payload)
	if joined := ep.iface.joined[:]; AmHeaderSize+len(payload) <= len(joined) {
		binary.LittleEndian.PutUint64(joined, header.Second)
		return ep.AmShort(id, header.First, joined[:AmHeaderSize+copy(joined[AmHeaderSize:], payload)])
	}
	_, err := ep.amPacked(OpAmShort, id, n, ep.iface.attributes.Am.MaxShort, func(dst []byte) int {
		binary.LittleEndian.PutUint64(dst, header.First)
		binary.LittleEndian.PutUint64(dst[AmHeaderSize:], header.Second)
		return 2*AmHeaderSize + copy(dst[2*AmHeaderSize:], payload)
	})
	return err
}

// AmShortV sends the concatenation of parts as one active message, of up to Am.MaxShort
// bytes.
func (ep *Endpoint) AmShortV(id AmID, parts [][]byte) error {
	n := 0
	for _, part := range parts {
		n += len(part)
	}
	_, err := ep.amPacked(OpAmShort, id, n, ep.iface.attributes.Am.MaxShort, func(dst []byte) int {
		for _, part := range parts {
			dst = dst[copy(dst, part):]
		}
		return n
	})
	return err
}

// AmBcopy calls pack with a buffer of size bytes, sends what it wrote as an active
// message, and returns that message's length.
func (ep *Endpoint) AmBcopy(id AmID, size int, pack Packer) (int, error) {
	return ep.copying.AmBcopy(id, size, mem.BorrowFunc(pack))
}

func (g *general) AmBcopy(id AmID, size int, pack Packer) (int, error) {
	return (*Endpoint)(g).amPacked(OpAmBcopy, id, size, g.iface.attributes.Am.MaxBcopy, pack)
}

func (ep *Endpoint) amPacked(op Op, id AmID, size, limit int, pack Packer) (int, error) {
	if !ep.admitsAm(id, size, limit) {
		return 0, ep.rejectAm(op, id, size, limit)
	}
	if pack == nil {
		return 0, errNoPacker
	}
	if t := ep.iface.tracer; t != nil {
		return t.sendPacked(ep, op, id, size, pack)
	}
	return ep.sendPacked(op, id, size, pack)
}

func (ep *Endpoint) sendPacked(op Op, id AmID, size int, pack Packer) (int, error) {
	n, err := ep.driver.AmBcopy(id, size, mem.BorrowFunc(pack))
	if err != nil {
		return 0, ep.refused(err)
	}
	ep.state.Ops[op].Add(n)
	return n, nil
}

var errNoPacker = fmt.Errorf("%w: a bcopy operation needs a packer", ucs.ErrInvalid)

// AmZcopy sends an active message that consists of header followed by the buffers of iov.
// header is copied, but the buffers must not change until comp or a later flush has
// completed.
func (ep *Endpoint) AmZcopy(id AmID, header []byte, iov []IOV, comp *ucs.Completion) error {
	attr, n := &ep.iface.attributes, len(header)+TotalLen(iov)
	if !ep.admitsAm(id, n, attr.Am.MaxZcopy) {
		return ep.rejectAm(OpAmZcopy, id, n, attr.Am.MaxZcopy)
	}
	if len(header) > attr.MaxAmHeader {
		return &ucs.LimitError{What: "the header of am_zcopy", Need: len(header), Limit: attr.MaxAmHeader}
	}
	list, err := ep.checkIOV(OpAmZcopy, iov, attr.Am.MaxIOV)
	if err != nil {
		return err
	}
	if err := ep.driver.AmZcopy(id, mem.BorrowBytes(header), list, comp); err != nil {
		return ep.refused(err)
	}
	ep.state.Ops[OpAmZcopy].Add(n)
	if t := ep.iface.tracer; t != nil {
		t.sentZcopy(ep, id, header, list)
	}
	return nil
}

func (ep *Endpoint) admitsAm(id AmID, n, limit int) bool {
	return id < NumAmIDs && ep.admits(n, limit)
}

func (ep *Endpoint) rejectAm(op Op, id AmID, n, limit int) error {
	if id >= NumAmIDs {
		return badAmID(id)
	}
	return ep.reject(op, n, limit)
}
