package uct

import (
	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/ucs"
)

// PutShort writes data at offset in the peer's region.
func (ep *Endpoint) PutShort(data []byte, key *RemoteKey, offset uint64) error {
	return ep.fast.PutShort(mem.BorrowBytes(data), key, offset)
}

func (g *general) PutShort(data []byte, key *RemoteKey, offset uint64) error {
	ep, n := (*Endpoint)(g), len(data)
	if limit := ep.iface.attributes.Put.MaxShort; !ep.admits(n, limit) || !ep.canPut(key, offset, n) || n == 0 {
		return ep.declineAccess(OpPutShort, n, limit, key, offset, nil)
	}
	return ep.accessed(OpPutShort, offset, n, ep.driver.PutShort(data, key, offset))
}

// PutBcopy calls pack with a buffer of size bytes, writes what it produced at offset in
// the peer's region, and returns its length. All size bytes must fit in the region.
func (ep *Endpoint) PutBcopy(size int, pack Packer, key *RemoteKey, offset uint64) (int, error) {
	if pack == nil {
		return 0, errNoPacker
	}
	if limit := ep.iface.attributes.Put.MaxBcopy; !ep.admits(size, limit) || !ep.canPut(key, offset, size) || size == 0 {
		return 0, ep.declineAccess(OpPutBcopy, size, limit, key, offset, nil)
	}
	n, err := ep.driver.PutBcopy(size, mem.BorrowFunc(pack), key, offset)
	return n, ep.accessed(OpPutBcopy, offset, n, err)
}

// PutZcopy writes buf, which lies in region, at offset in the peer's region. buf
// must stay as it is until comp or a later flush ends.
func (ep *Endpoint) PutZcopy(buf []byte, region *Region, key *RemoteKey, offset uint64, comp *ucs.Completion) error {
	return ep.fast.PutZcopy(buf, region, key, offset, comp)
}

func (g *general) PutZcopy(buf []byte, region *Region, key *RemoteKey, offset uint64, comp *ucs.Completion) error {
	return (*Endpoint)(g).PutZcopyV([]IOV{{buf, region}}, key, offset, comp)
}

// PutZcopyV is PutZcopy for several buffers, which land one after another.
func (ep *Endpoint) PutZcopyV(iov []IOV, key *RemoteKey, offset uint64, comp *ucs.Completion) error {
	limits, n := &ep.iface.attributes.Put, TotalLen(iov)
	if !ep.admits(n, limits.MaxZcopy) || !ep.canPut(key, offset, n) || n == 0 {
		return ep.declineAccess(OpPutZcopy, n, limits.MaxZcopy, key, offset, comp)
	}
	list, err := ep.checkIOV(OpPutZcopy, iov, limits.MaxIOV)
	if err != nil {
		return err
	}
	return ep.accessed(OpPutZcopy, offset, n, ep.driver.PutZcopy(list, key, offset, comp))
}

// GetBcopy fills dst, which need not be registered, from offset in the peer's
// region. The data is there once comp or a later flush ends.
func (ep *Endpoint) GetBcopy(dst []byte, key *RemoteKey, offset uint64, comp *ucs.Completion) error {
	return ep.copying.GetBcopy(dst, key, offset, comp)
}

func (g *general) GetBcopy(dst []byte, key *RemoteKey, offset uint64, comp *ucs.Completion) error {
	ep, n := (*Endpoint)(g), len(dst)
	if limit := ep.iface.attributes.Get.MaxBcopy; !ep.admits(n, limit) || !ep.canGet(key, offset, n) || n == 0 {
		return ep.declineAccess(OpGetBcopy, n, limit, key, offset, comp)
	}
	return ep.accessed(OpGetBcopy, offset, n, ep.driver.GetBcopy(dst, key, offset, comp))
}

// GetZcopy fills buf, which lies in region, from offset in the peer's region.
// The data is there once comp or a later flush ends.
func (ep *Endpoint) GetZcopy(buf []byte, region *Region, key *RemoteKey, offset uint64, comp *ucs.Completion) error {
	return ep.fast.GetZcopy(buf, region, key, offset, comp)
}

func (g *general) GetZcopy(buf []byte, region *Region, key *RemoteKey, offset uint64, comp *ucs.Completion) error {
	return (*Endpoint)(g).GetZcopyV([]IOV{{buf, region}}, key, offset, comp)
}

// GetZcopyV is GetZcopy for several buffers, which are filled one after another.
func (ep *Endpoint) GetZcopyV(iov []IOV, key *RemoteKey, offset uint64, comp *ucs.Completion) error {
	limits, n := &ep.iface.attributes.Get, TotalLen(iov)
	if !ep.admits(n, limits.MaxZcopy) || !ep.canGet(key, offset, n) || n == 0 {
		return ep.declineAccess(OpGetZcopy, n, limits.MaxZcopy, key, offset, comp)
	}
	list, err := ep.checkIOV(OpGetZcopy, iov, limits.MaxIOV)
	if err != nil {
		return err
	}
	return ep.accessed(OpGetZcopy, offset, n, ep.driver.GetZcopy(list, key, offset, comp))
}

// declineAccess handles a put or get that does not go to the driver: it is
// refused, wrong, or empty and so finished already.
func (ep *Endpoint) declineAccess(op Op, n, limit int, key *RemoteKey, offset uint64, comp *ucs.Completion) error {
	if !ep.admits(n, limit) {
		return ep.reject(op, n, limit)
	}
	access := RemoteWrite
	if op == OpGetBcopy || op == OpGetZcopy {
		access = RemoteRead
	}
	if err := ep.checkKey(op, key, access, offset, n); err != nil {
		return err
	}
	ep.iface.worker.finish(comp)
	return ep.accessed(op, offset, 0, nil)
}

// accessed counts and traces an operation that is no active message, given the
// driver's answer.
func (ep *Endpoint) accessed(op Op, offset uint64, n int, err error) error {
	if err != nil {
		return ep.refused(err)
	}
	ep.state.Ops[op].Add(n)
	if t := ep.iface.tracer; t != nil {
		t.emit(Trace{Endpoint: ep, Op: op, Offset: offset, Length: n})
	}
	return nil
}
