package mlx5sim

import (
	"fmt"
	"syscall"

	"github.com/gouct/gouct/devx"
	"github.com/gouct/gouct/internal/mlx5/mlx5ifc"
)

// residentPages stands in for the page list of an on-demand key in process. It
// holds the key's addresses that have been faulted in, and if they are writable.
type residentPages map[uint64]bool

// registerOnDemand makes a key that pins nothing. With no bytes and the address
// 0 it is implicit: it covers the whole address space.
func (d *driver) registerOnDemand(pd devx.Handle, addr uint64, n int, access devx.Access) (h devx.Handle, key uint32, err error) {
	if !d.adapter.pagesOnDemand() {
		return h, 0, fmt.Errorf("mlx5sim: the adapter has no on-demand paging: %w", syscall.EOPNOTSUPP)
	}
	if h, key, err = d.createKey(pd, mlx5ifc.KeyModePa, addr, n, access); err == nil {
		k := d.adapter.validKey(key)
		k.resident, k.everywhere = residentPages{}, n == 0
	}
	return h, key, err
}

// Prefetch faults in the n bytes at addr under an on-demand key, so that no
// request has to wait for them. It is verbs' ibv_advise_mr.
func (d *driver) Prefetch(pd devx.Handle, key uint32, addr uint64, n int, write bool) error {
	return d.call(func() error {
		domain, err := d.pd(pd)
		if err != nil {
			return err
		}
		k := d.adapter.validKey(key)
		switch {
		case k == nil || k.resident == nil:
			return fmt.Errorf("mlx5sim: no on-demand key %#x: %w", key, syscall.ENOENT)
		case k.pd != domain.num, write && k.access&localWrite == 0:
			return fmt.Errorf("mlx5sim: key %#x is of another PD, or not writable: %w", key, syscall.EPERM)
		case n <= 0 || !k.covers(addr-k.start, n) || !k.pageIn(addr, addr+uint64(n), write):
			return fmt.Errorf("mlx5sim: key %#x has no %d bytes at %#x: %w", key, n, addr, syscall.EFAULT)
		}
		return nil
	})
}

// requireResident is requirePages in process. Nothing tells the model when memory
// is unmapped, so it asks the kernel again at each use.
func (k *mkey) requireResident(addr uint64, n int, write bool) error {
	end := addr + uint64(n)
	if end < addr {
		return errOutOfRange
	}
	for page := addr &^ (pageSize - 1); page < end; page += pageSize {
		if writable, resident := k.resident[page]; !resident || write && !writable {
			return k.adapter.fault(k, page, end, write)
		}
	}
	if !populate(addr+k.shift, end-addr, write) {
		clear(k.resident)
		return k.adapter.fault(k, addr, end, write)
	}
	return nil
}

// pageIn makes the key's addresses from addr up to end resident, and reports
// whether the process has memory there.
func (k *mkey) pageIn(addr, end uint64, write bool) bool {
	if end < addr || !populate(addr+k.shift, end-addr, write) {
		return false
	}
	for page := addr &^ (pageSize - 1); page < end; page += pageSize {
		k.resident[page] = k.resident[page] || write
	}
	return true
}

func (p *process) requestPages(f pageFault) bool {
	if f.key.resident == nil {
		return false
	}
	p.faults = append(p.faults, f)
	return true
}

// serveFaults plays the kernel's handler, a pass after the faults.
func (p *process) serveFaults() (worked bool) {
	for _, f := range p.faults {
		f.key.adapter.resume(f.token, !f.key.pageIn(f.addr, f.addr+f.pages*pageSize, f.write))
		worked = true
	}
	p.faults = nil
	return worked
}
