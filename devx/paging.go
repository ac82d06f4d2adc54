package devx

import (
	"errors"
	"fmt"

	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/internal/mlx5/mlx5ifc"
)

func (d *Device) loadPagingCaps(general mlx5ifc.CmdHCACap) {
	if reason := d.whyNoPaging(general); reason != "" {
		d.noPaging = fmt.Errorf("devx: %w: no on-demand paging: %s", errors.ErrUnsupported, reason)
		return
	}
	d.caps.OnDemand, d.caps.Implicit = true, general.NullMkey().Get()
}

func (d *Device) whyNoPaging(general mlx5ifc.CmdHCACap) string {
	if _, ok := d.driver.(PagingDriver); !ok || !general.Pg().Get() {
		return "the device lacks it, or was opened without DEVX"
	}
	raw, err := d.queryCaps(mlx5ifc.CapOdp)
	if err != nil {
		return err.Error()
	}
	// A fault of the older kind names a queue's entry, and the kernel knows no queues of DEVX.
	caps := mlx5ifc.OdpCap(raw)
	if !caps.MemPageFault().Get() {
		return "the firmware or the kernel lacks the memory fault scheme, which queues made by DEVX need"
	}
	scheme := caps.MemoryPageFaultSchemeCap()
	if !pagesEverything(scheme.RCOdpCaps()) || general.DCT().Get() && !pagesEverything(scheme.DCOdpCaps()) {
		return "some operations of RC or DC cannot wait for pages"
	}
	return ""
}

func pagesEverything(c mlx5ifc.OdpPerTransportServiceCap) bool {
	return c.Send().Get() && c.SRQReceive().Get() && c.Write().Get() && c.Read().Get() && c.Atomic().Get()
}

// RegisterImplicit makes an [OnDemand] key for the process's whole address space, under
// which memory has its own address. The key has no Bytes and pins nothing, so Go memory
// that the device is using must be kept pinned by the caller. It cannot have a remote
// right, since that would open all memory to peers.
func (pd *PD) RegisterImplicit(access Access) (*MKey, error) {
	switch caps := &pd.dev.caps; {
	case access&remoteAccess != 0:
		return nil, invalid("a remote right to an implicit key would let peers reach all of the process's memory")
	case caps.OnDemand && !caps.Implicit:
		return nil, fmt.Errorf("devx: %w: the device has on-demand paging, but not the implicit kind", errors.ErrUnsupported)
	}
	return pd.newKey(access|OnDemand, func(k *MKey) (err error) {
		k.handle, k.Key, err = pd.dev.driver.RegisterMemory(pd.handle, nil, 0, k.access)
		return stepError("register the address space", err)
	})
}

// Prefetch pages in b, a part of an [OnDemand] key's memory, for reading or for writing
// too, so that the device's first access does not wait for that. It returns when that is
// done. The kernel may take the pages back later.
func (k *MKey) Prefetch(b []byte, write bool) error {
	driver, ok := k.dev.driver.(PagingDriver)
	offset, size := mem.Addr(b)-mem.Addr(k.Bytes), uint64(len(k.Bytes))
	switch implicit := k.Bytes == nil; {
	case !ok || k.access&OnDemand == 0 || write && k.access&LocalWrite == 0:
		return invalid("a prefetch needs a key with OnDemand, and one for writing also LocalWrite")
	case len(b) == 0 || !implicit && (offset > size || uint64(len(b)) > size-offset):
		return invalid("a buffer of %d bytes is empty, or lies outside its key", len(b))
	}
	return k.do(func() error {
		return stepError("prefetch", driver.Prefetch(k.pd.handle, k.Key, k.Addr+offset, len(b), write))
	})
}
