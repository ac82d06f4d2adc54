package devx

import (
	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/internal/rdma/iova"
)

// PD is a protection domain: a QP can use only the memory keys of its own.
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

// MKey is memory that the device can reach.
type MKey struct {
	object
	// Key serves as both the local and the remote key.
	Key uint32
	// Addr is the address of Bytes[0] under Key, for local use too. With any remote
	// right it is random, which is what keeps out peers that were not told it.
	Addr  uint64
	Bytes []byte
}

// Register makes a key for exactly the bytes of b, which may be Go memory or a
// mapping. Go memory is pinned until the key is closed; a mapping must outlive
// the key. Remote writes and atomics imply [LocalWrite].
func (pd *PD) Register(b []byte, access Access) (*MKey, error) {
	switch {
	case len(b) == 0:
		return nil, invalid("cannot register 0 bytes")
	case access&^(LocalWrite|RemoteWrite|RemoteRead|RemoteAtomic|RelaxedOrdering) != 0:
		return nil, invalid("unknown access flags in %#x", uint32(access))
	case access&(RemoteWrite|RemoteAtomic) != 0:
		access |= LocalWrite
	}
	if pd.dev.caps.RelaxedKeysOnly {
		access |= RelaxedOrdering
	}
	k := &MKey{Bytes: b[:len(b):len(b)]}
	return orNil(k, pd.dev.build(&k.object, "memory key", []*object{&pd.object}, func() (err error) {
		k.pinner.Pin(&b[0])
		k.Addr = mem.Addr(b)
		if access&(RemoteWrite|RemoteRead|RemoteAtomic) != 0 {
			k.Addr = iova.Random(k.Addr, uint64(len(b)))
		}
		k.handle, k.Key, err = pd.dev.driver.RegisterMemory(pd.handle, b, k.Addr, access)
		return stepError("register memory", err)
	}))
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
