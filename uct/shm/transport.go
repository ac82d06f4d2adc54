package shm

import (
	"fmt"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/driver"
)

// Transport is the shm transport. The zero value reaches the processes of the
// same user in the same network namespace.
type Transport struct {
	// Directory, if set, also reaches peers in other network namespaces whose
	// Directory is the same one, under whatever path: a volume that containers
	// share, for one. Each interface keeps a socket there.
	Directory string
	// AnyUser lets in the processes of other users that have set it too.
	AnyUser bool
	// NoCrossMemory keeps this side from calling process_vm_readv,
	// process_vm_writev and membarrier, for sandboxes that kill a process that tries.
	NoCrossMemory bool
}

var device = uct.Device{Name: "memory", Description: "memory shared with the processes of this machine"}

// Name returns "shm".
func (Transport) Name() string { return "shm" }

// Capabilities implements uct.Transport.
func (t Transport) Capabilities() uct.Capabilities {
	return uct.Capabilities{Medium: uct.SharedMemory, Directory: t.Directory, AnyUser: t.AnyUser}
}

// Devices returns the one device, "memory".
func (t Transport) Devices() ([]uct.Device, error) {
	d := device
	domain, err := t.Open(d.Name)
	d.Unusable = err
	if err != nil {
		return []uct.Device{d}, nil
	}
	return []uct.Device{d}, domain.Close()
}

// Open opens a domain.
func (t Transport) Open(name string) (*uct.Domain, error) {
	if name != "" && name != device.Name {
		return nil, fmt.Errorf("%w: shm has the device %q, not %q", ucs.ErrInvalid, device.Name, name)
	}
	d, err := newDomain(t)
	if err != nil {
		return nil, fmt.Errorf("open shm: %w", err)
	}
	return driver.NewDomain(t.Name(), device, d), nil
}
