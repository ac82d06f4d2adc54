package mlx5sim

import (
	"fmt"
	"slices"
	"syscall"

	"github.com/gouct/gouct/devx"
	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/internal/mlx5/mlx5ifc"
)

// sendDoorbells is where the send registers start, which fill the rest of a UAR
// page.
const sendDoorbells = 0x800

// create runs a create command of the driver's own.
func (d *driver) create(in []byte, destroyedBy uint32) (devx.Handle, *handle, error) {
	made, err := d.run(in, nil)
	if err != nil {
		return devx.NoHandle, nil, err
	}
	h := d.keep(made, mlx5ifc.MboxIn(in).Opcode().Get(), destroyedBy)
	return h, d.handles[h], nil
}

func (d *driver) AllocPD() (h devx.Handle, pdn uint32, err error) {
	err = d.call(func() (err error) {
		var pd *handle
		if h, pd, err = d.create(newCommand(mlx5ifc.OpAllocPD, headerSize), mlx5ifc.OpDeallocPD); err == nil {
			pdn = pd.object.num
		}
		return err
	})
	return h, pdn, err
}

func (d *driver) AllocUAR(kind devx.UARKind) (h devx.Handle, id uint32, page []byte, err error) {
	if kind == devx.BlueFlame && d.adapter.cfg.NoBlueFlame {
		return h, 0, nil, fmt.Errorf("mlx5sim: the adapter has no BlueFlame: %w", syscall.EOPNOTSUPP)
	}
	if page, err = mem.Map(pageSize); err != nil {
		return h, 0, nil, err
	}
	err = d.call(func() (err error) {
		var uar *handle
		if h, uar, err = d.create(newCommand(mlx5ifc.OpAllocUAR, headerSize), mlx5ifc.OpDeallocUAR); err == nil {
			id, uar.memory, d.uarPages[uar.object.num] = uar.object.num, page, page
			uar.then(func() error { delete(d.uarPages, id); return mem.Unmap(uar.memory) })
		}
		return err
	})
	if err != nil {
		_ = mem.Unmap(page) // the first error is the one to report
		return h, 0, nil, err
	}
	return h, id, page, nil
}

// checkDoorbell catches software that posts without ringing, which the polling
// of doorbell records would otherwise forgive. Queue pairs share the register
// and overwrite it, so all that is sure is that it cannot still be blank.
func (d *driver) checkDoorbell(q *qp) {
	if q.sq.ring.size == 0 || q.sq.fetched == d.adapter.cfg.WQCounter {
		return
	}
	if !slices.ContainsFunc(d.uarPages[q.uar][sendDoorbells:], func(b byte) bool { return b != 0 }) {
		d.adapter.violate("QP %#x: entries were posted, but no doorbell of UAR %#x was ever rung", q.num, q.uar)
	}
}

func (d *driver) RegisterUMEM(pages []byte) (h devx.Handle, id uint32, err error) {
	addr, count := mem.Addr(pages), len(pages)/pageSize
	if count == 0 || addr%pageSize != 0 || len(pages)%pageSize != 0 {
		return h, 0, invalid("%d bytes at %#x are not whole pages", len(pages), addr)
	}
	in := newCommand(mlx5ifc.OpCreateUMEM, mlx5ifc.CreateUMEMInSize)
	mlx5ifc.CreateUMEMIn(in).UMEM().NumOfMTT().Set(uint64(count))
	for i := range uint64(count) {
		in = be.AppendUint64(in, addr+i*pageSize)
	}
	err = d.call(func() (err error) {
		var u *handle
		if h, u, err = d.create(in, mlx5ifc.OpDestroyUMEM); err == nil {
			id, u.memory = u.object.num, pages
		}
		return err
	})
	return h, id, err
}

func (d *driver) pd(h devx.Handle) (*object, error) {
	kept, err := d.lookup(h)
	if err != nil {
		return nil, err
	}
	if kept.createdBy != mlx5ifc.OpAllocPD {
		return nil, invalid("handle %d is not a PD", h)
	}
	return kept.object, nil
}

// createKey makes a key for n bytes at addr. Its low byte differs from that of
// the keys just before it, as the kernel's does.
func (d *driver) createKey(pd devx.Handle, mode uint32, addr uint64, n int, access devx.Access) (h devx.Handle, key uint32, err error) {
	domain, err := d.pd(pd)
	if err != nil {
		return h, 0, err
	}
	d.host.keyVariant++
	in := newCommand(mlx5ifc.OpCreateMkey, mlx5ifc.CreateMkeyInSize)
	mkc := mlx5ifc.CreateMkeyIn(in).MemoryKeyMkeyEntry()
	mkc.AccessMode10().Set(mode & 3)
	mkc.AccessMode42().Set(mode >> 2)
	mkc.PD().Set(domain.num)
	mkc.QPN().Set(anyQP)
	mkc.Mkey70().Set(uint32(d.host.keyVariant))
	mkc.StartAddr().Set(addr)
	mkc.Len().Set(uint64(n))
	mkc.Lr().Set(true)
	mkc.Lw().Set(access&devx.LocalWrite != 0)
	mkc.Rw().Set(access&devx.RemoteWrite != 0)
	mkc.Rr().Set(access&devx.RemoteRead != 0)
	mkc.RelaxedOrderingWrite().Set(access&devx.RelaxedOrdering != 0)
	mkc.A().Set(access&devx.RemoteAtomic != 0)
	h, k, err := d.create(in, mlx5ifc.OpDestroyMkey)
	if err != nil {
		return h, 0, err
	}
	return h, k.object.num<<8 | uint32(d.host.keyVariant), nil
}

func (d *driver) RegisterMemory(pd devx.Handle, b []byte, addr uint64, access devx.Access) (h devx.Handle, key uint32, err error) {
	if (addr^mem.Addr(b))%pageSize != 0 {
		return h, 0, invalid("the address %#x has another offset in its page than the memory", addr)
	}
	implicit := b == nil && addr == 0 && access&devx.OnDemand != 0
	if len(b) == 0 && !implicit || access&(devx.RemoteWrite|devx.RemoteAtomic) != 0 && access&devx.LocalWrite == 0 {
		return h, 0, invalid("cannot register %d bytes with access %#x", len(b), access)
	}
	err = d.call(func() (err error) {
		if access&devx.OnDemand != 0 {
			h, key, err = d.registerOnDemand(pd, addr, len(b), access)
		} else if h, key, err = d.createKey(pd, mlx5ifc.KeyModePa, addr, len(b), access); err == nil {
			d.handles[h].memory = b
		}
		if err == nil {
			d.adapter.validKey(key).shift = mem.Addr(b) - addr
		}
		return err
	})
	return h, key, err
}

func (d *driver) AllocDeviceMemory(pd devx.Handle, size int) (h devx.Handle, key uint32, mapped []byte, err error) {
	if d.adapter.cfg.NoDeviceMemory {
		return h, 0, nil, fmt.Errorf("mlx5sim: the adapter has no device memory: %w", syscall.EOPNOTSUPP)
	}
	err = d.call(func() error {
		start, free, err := d.allocMemic(size)
		if err != nil {
			return err
		}
		if h, key, err = d.createKey(pd, mlx5ifc.KeyModeMemic, start, size, devx.LocalWrite); err != nil {
			_ = free() // the first error is the one to report
			return err
		}
		d.handles[h].then(free)
		mapped = d.adapter.memic.bytes[start-memicOffset:][:size:size]
		return nil
	})
	return h, key, mapped, err
}

// allocMemic takes device memory from the first pages that are free.
func (d *driver) allocMemic(size int) (start uint64, free func() error, err error) {
	if size <= 0 || size%memicUnit != 0 {
		return 0, nil, invalid("%d bytes of device memory are not a multiple of %d", size, memicUnit)
	}
	for start = memicOffset; d.adapter.memic.overlaps(memicBlock{start, start + uint64(size)}); {
		start += pageSize
	}
	if start+uint64(size) > memicOffset+memicSize {
		return 0, nil, fmt.Errorf("mlx5sim: no room for %d bytes of device memory: %w", size, syscall.ENOMEM)
	}
	alloc := mlx5ifc.AllocMemicIn(newCommand(mlx5ifc.OpAllocMemic, mlx5ifc.AllocMemicInSize))
	alloc.RangeStartAddr().Set(start)
	setAll(uint32(size), alloc.RangeSize(), alloc.MemicSize())
	_, err = d.run(alloc, nil)
	return start, func() error {
		dealloc := mlx5ifc.DeallocMemicIn(newCommand(mlx5ifc.OpDeallocMemic, mlx5ifc.DeallocMemicInSize))
		dealloc.MemicStartAddr().Set(start)
		dealloc.MemicSize().Set(uint32(size))
		_, err := d.run(dealloc, nil)
		return err
	}, err
}
