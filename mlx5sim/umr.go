package mlx5sim

import (
	"errors"

	"github.com/gouct/gouct/internal/mlx5/mlx5ifc"
)

// A UMR request changes a memory key from a send queue. Linux registers all
// user memory so.
const (
	umrControlSize = 48

	umrInline      = 0x80
	umrCheckMask   = 0x60
	umrMustBeValid = 0x40
	umrMustBeFree  = 0x20
	umrHasOffset   = 0x10
	umrCheckQP     = 0x08
)

// The fields that a UMR request changes.
const (
	umrLength        = 1 << 0
	umrPageSize      = 1 << 1
	umrStart         = 1 << 6
	umrPD            = 1 << 7
	umrInvalidatable = 1 << 8
	umrVariant       = 1 << 13
	umrQP            = 1 << 14
	umrAccessShift   = 17 // five bits, in the order of type access
	umrFree          = 1 << 29
)

func (q *qp) modifyKey(r *request) syndrome {
	if len(r.segments) < umrControlSize+mlx5ifc.MKCSize {
		return q.malformed("a UMR request is too short")
	}
	control, mkc := r.segments[:umrControlSize], mlx5ifc.MKC(r.segments[umrControlSize:])
	k, mask := q.adapter.mkeys.get(r.imm>>8), be.Uint64(control[8:])
	switch check := control[0] & umrCheckMask; {
	case k == nil || !k.umrEnabled:
		return q.fail(errBind, "UMR: key %#x does not exist or cannot be changed", r.imm)
	case q.kind != mlx5ifc.QPTypeRegUMR && (k.pd != q.pd || mask&umrPD != 0 && mkc.PD().Get() != q.pd):
		return q.fail(errBind, "UMR: key %#x is of another PD, or would move to one", r.imm)
	case control[0]&umrCheckQP != 0 && !k.usableBy(q):
		return q.fail(errBind, "UMR: key %#x is bound to QP %#x", r.imm, k.qpn)
	case check == umrMustBeFree && !k.free, check == umrMustBeValid && k.free:
		return q.fail(errBind, "UMR: key %#x is not in the state that the request expects", r.imm)
	}
	q.adapter.placeAllWrites()
	if s := q.loadKeyList(k, control, mkc[mlx5ifc.MKCSize:]); s != success {
		return s
	}
	k.update(mask, mkc)
	return success
}

// loadKeyList stores the pages or entries that follow the request's context, or
// that a data segment there points to.
func (q *qp) loadKeyList(k *mkey, control, rest []byte) syndrome {
	size := int(be.Uint16(control[4:])) * octword
	if size == 0 {
		return success
	}
	list := make([]byte, size)
	if control[0]&umrInline != 0 {
		copy(list, rest)
	} else {
		if len(rest) < segmentSize {
			return q.malformed("a UMR request lacks its list")
		}
		// The list is read under a key of the caller's PD, whichever that is.
		key, v := be.Uint32(rest[4:]), q.adapter.fabric.local.reset()
		source := q.adapter.validKey(key)
		err := errNoKey
		if source != nil {
			err = q.translate(v, source.pd, localRead, key, be.Uint64(rest[8:]), size)
		}
		if errors.Is(err, errPageFault) {
			return awaitsPages
		} else if err != nil {
			return q.fail(errLocalProtection, "UMR: cannot read the list under key %#x: %v", key, err)
		}
		v.read(list)
	}
	var offset uint64
	if control[0]&umrHasOffset != 0 {
		offset = uint64(be.Uint32(control[16:]))<<16 | uint64(be.Uint16(control[6:]))
	}
	if !k.setList(offset, list) {
		return q.fail(errBind, "UMR: the list is longer than key %#x allows", k.num<<8)
	}
	return success
}

// update takes the fields in mask from a context.
func (k *mkey) update(mask uint64, mkc mlx5ifc.MKC) {
	if mask&umrLength != 0 {
		k.length, k.everywhere = mkc.Len().Get(), mkc.Length64().Get()
	}
	if mask&umrPageSize != 0 {
		k.logPage = uint8(mkc.LogPageSize().Get())
	}
	if mask&umrStart != 0 {
		k.start = mkc.StartAddr().Get()
	}
	if mask&umrPD != 0 {
		k.pd = mkc.PD().Get()
	}
	if mask&umrInvalidatable != 0 {
		k.invalidatable = mkc.EnRinval().Get()
	}
	if mask&umrVariant != 0 {
		k.variant = uint8(mkc.Mkey70().Get())
	}
	if mask&umrQP != 0 {
		k.qpn = mkc.QPN().Get()
	}
	if mask&umrFree != 0 {
		k.free = mkc.Free().Get()
	}
	changed := access(mask>>umrAccessShift) & (remoteAtomic<<1 - 1)
	k.access = k.access&^changed | accessOf(mkc)&changed
}
