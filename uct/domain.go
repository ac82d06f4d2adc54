package uct

import (
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"sync"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct/internal/seam"
)

// A Domain is an open device: it registers memory, unpacks keys and opens
// interfaces. It is safe for any number of goroutines.
type Domain struct {
	transport string
	protocol  string // the name in addresses and keys
	device    Device
	id        uint64
	driver    domainDriver

	openInterface interfaceOpener

	mu         sync.Mutex
	closed     bool
	interfaces int
	commands   int       // that run without the lock
	quiet      sync.Cond // when none does
	closing    bool
	regions    map[*Region]struct{}
	keys       map[*RemoteKey]struct{} // those that hold something of the driver's
}

// openDomains keeps a forgotten domain and its regions from being collected
// while a device may still write to them.
var openDomains sync.Map

func newDomain(transport string, device Device, driver domainDriver, open interfaceOpener) *Domain {
	d := &Domain{
		transport:     transport,
		protocol:      transport,
		device:        device,
		driver:        driver,
		openInterface: open,
		regions:       map[*Region]struct{}{},
		keys:          map[*RemoteKey]struct{}{},
	}
	d.quiet.L = &d.mu
	if shared, ok := driver.(seam.SharedProtocol); ok {
		d.protocol = shared.Protocol()
	}
	for d.id == 0 {
		var id [8]byte
		_, _ = rand.Read(id[:]) // documented never to fail
		d.id = binary.LittleEndian.Uint64(id[:])
	}
	openDomains.Store(d, nil)
	return d
}

// Transport returns the name of the domain's transport.
func (d *Domain) Transport() string { return d.transport }

// Device returns the domain's device.
func (d *Domain) Device() Device { return d.device }

// ID returns the random number that tells this domain from all others, earlier
// lives of the same process included. Its addresses and keys carry it.
func (d *Domain) ID() uint64 { return d.id }

func (d *Domain) String() string { return d.transport + "/" + d.device.Name }

// Close closes the domain's regions and keys, and then the device. It returns
// ucs.ErrBusy while an interface is open. Closing twice does nothing.
func (d *Domain) Close() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	for d.commands > 0 {
		d.quiet.Wait()
	}
	if d.closed {
		return nil
	}
	if d.interfaces > 0 {
		return fmt.Errorf("%v is %w: close its interfaces first (%d open)", d, ucs.ErrBusy, d.interfaces)
	}
	d.closing = true
	defer func() { d.closing = false }()
	var errs []error
	for key := range d.keys {
		errs = append(errs, key.release())
	}
	for _, windows := range []bool{true, false} { // since they keep their parents open
		for region := range d.regions {
			if (region.parent != nil) == windows {
				errs = append(errs, region.release())
			}
		}
	}
	if len(d.regions) > 0 {
		return errors.Join(errs...) // the device may still reach them
	}
	d.closed = true
	openDomains.Delete(d)
	return errors.Join(append(errs, d.driver.Close())...)
}

// lock locks the domain if it is open.
func (d *Domain) lock() error {
	d.mu.Lock()
	if d.closed {
		d.mu.Unlock()
		return fmt.Errorf("domain %v: %w", d, ucs.ErrClosed)
	}
	return nil
}

// runCommand opens an interface, or registers or deregisters memory. The caller holds the lock,
// which an RDMA device does without meanwhile: pinning a large region takes it hundreds of milliseconds.
func (d *Domain) runCommand(command func() error) error {
	if _, rdma := d.driver.(seam.Port); !rdma || d.closing {
		return command()
	}
	d.commands++
	d.mu.Unlock()
	defer func() {
		d.mu.Lock()
		d.commands--
		d.quiet.Broadcast()
	}()
	return command()
}
