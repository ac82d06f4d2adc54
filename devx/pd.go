package devx

import (
	"errors"
	"fmt"

	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/internal/rdma/iova"
)

// PD is a protection domain. A QP can use only the memory keys that belong to the same
// domain.
type PD struct{ object }

// AllocPD makes a protection domain.
func (d *Device) AllocPD() (*PD, error) {
	pd := new(PD)
	return orNil(pd, d.build(&pd.object, "PD", nil, func() (err error) {
		pd.handle, pd.number, err = d.driver.AllocPD()
		return stepError("allocate PD", err)
	}))
}

// orNil keeps a constructor from returning an object together with an error.
func orNil[T any](v *T, err error) (*T, error) {
	if err != nil {
		return nil, err
	}
	return v, nil
}

// ResolveMAC returns the Ethernet address of a RoCE route's next hop. It may
// wait for ARP or neighbour discovery.
func (pd *PD) ResolveMAC(route Route) (mac [6]byte, err error) {
	err = pd.do(func() (err error) {
		mac, err = pd.resolveMAC(route)
		return err
	})
	return mac, err
}

func (pd *PD) resolveMAC(route Route) ([6]byte, error) {
	mac, err := pd.dev.driver.ResolveMAC(pd.handle, route)
	return mac, stepError("resolve the MAC address of "+route.DGID.String(), err)
}

// MKey is a memory key: a range of registered memory, which the device can access.
type MKey struct {
	object
	// Key serves as both the local and the remote key.
	Key uint32
	// Addr is the address of Bytes[0] under Key, for local use too. With any remote
	// right it is random, which is what keeps out peers that were not told it.
	Addr  uint64
	Bytes []byte

	pd     *PD
	access Access
}

// Register makes a key for exactly the bytes of b, which may be Go memory or a
// mapping. Go memory is pinned until the key is closed; a mapping must outlive
// the key. Remote writes and atomics imply [LocalWrite].
func (pd *PD) Register(b []byte, access Access) (*MKey, error) {
	if len(b) == 0 {
		return nil, invalid("cannot register 0 bytes")
	}
	return pd.newKey(access, func(k *MKey) (err error) {
		k.pinner.Pin(&b[0])
		k.Bytes, k.Addr = b[:len(b):len(b)], k.access.address(mem.Addr(b), uint64(len(b)))
		k.handle, k.Key, err = pd.dev.driver.RegisterMemory(pd.handle, b, k.Addr, k.access)
		return stepError("register memory", err)
	})
}

// RegisterDMABuf is Register for size bytes at offset in a dma-buf, such as a GPU's
// memory. The key has no Bytes. fd may be closed afterwards.
func (pd *PD) RegisterDMABuf(fd int, offset, size uint64, access Access) (*MKey, error) {
	driver, ok := pd.dev.driver.(DMABufDriver)
	switch {
	case fd < 0 || size == 0 || size > 1<<62 || access&OnDemand != 0:
		return nil, invalid("cannot register %d bytes of descriptor %d with access %#x", size, fd, uint32(access))
	case !ok:
		return nil, fmt.Errorf("devx: %w: only Linux's own driver takes dma-bufs", errors.ErrUnsupported)
	}
	return pd.newKey(access, func(k *MKey) (err error) {
		k.Addr = k.access.address(offset, size)
		k.handle, k.Key, err = driver.RegisterDMABuf(pd.handle, fd, offset, size, k.Addr, k.access)
		return stepError("register a dma-buf", err)
	})
}

// newKey checks and completes the access, and has register make the key.
func (pd *PD) newKey(access Access, register func(*MKey) error) (*MKey, error) {
	switch {
	case access&^(LocalWrite|remoteAccess|OnDemand|RelaxedOrdering) != 0:
		return nil, invalid("unknown access flags in %#x", uint32(access))
	case access&OnDemand != 0 && !pd.dev.caps.OnDemand:
		return nil, pd.dev.noPaging
	case access&(RemoteWrite|RemoteAtomic) != 0:
		access |= LocalWrite
	}
	if pd.dev.caps.RelaxedKeysOnly {
		access |= RelaxedOrdering
	}
	k := &MKey{pd: pd, access: access}
	return orNil(k, pd.dev.build(&k.object, "memory key", []*object{&pd.object}, func() error { return register(k) }))
}

const remoteAccess = RemoteWrite | RemoteRead | RemoteAtomic

// address returns the address under a key for size bytes at start.
func (a Access) address(start, size uint64) uint64 {
	if a&remoteAccess == 0 {
		return start
	}
	return iova.Random(start, size)
}

// AllocDeviceMemory returns at least size bytes of the device's own memory,
// from which it sends without a read across PCIe. The mapping is
// write-combining: store whole aligned words in ascending order, never use
// copy on it, and flush before ringing the doorbell.
func (pd *PD) AllocDeviceMemory(size int) (*MKey, error) {
	const granule = 64
	if most := pd.dev.caps.DeviceMemory; size < 1 || size > most {
		return nil, invalid("%d bytes of device memory; this device has %d", size, most)
	}
	k := new(MKey)
	return orNil(k, pd.dev.build(&k.object, "device memory", []*object{&pd.object}, func() (err error) {
		k.handle, k.Key, k.Bytes, err = pd.dev.driver.AllocDeviceMemory(pd.handle, (size+granule-1)&^(granule-1))
		return stepError("allocate device memory", err)
	}))
}
