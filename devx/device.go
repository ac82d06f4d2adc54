package devx

import (
	"cmp"
	"errors"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/gouct/gouct/internal/mlx5/mlx5ifc"
	"github.com/gouct/gouct/internal/mlx5/mlx5mem"
	"github.com/gouct/gouct/internal/rdma/ibpath"
)

// The description of ports and paths is shared with package ibv.
type (
	// PortAttr describes a port.
	PortAttr = ibpath.PortAttr
	// PathOptions overrides the choices made for a port. The zero value is right
	// for most fabrics.
	PathOptions = ibpath.Options
	// Local is a port with its address and partition chosen. Its Address field
	// goes to peers, and its PathTo method takes theirs.
	Local = ibpath.Local
	// Path is what a connected QP needs to know of the network.
	Path = ibpath.Path
	// Route is how packets get to one remote port.
	Route = ibpath.Route
)

// Device is an open DEVX context.
type Device struct {
	driver   Driver
	caps     Caps
	memory   mlx5mem.Pool
	fallback error
	noPaging error  // why caps.OnDemand is false
	cqStart  uint32 // see Ring.Start
	wqStart  uint16

	bondedPorts uint32 // 0 if a QP cannot choose its physical port
	nextBonded  atomic.Uint32
	ece         atomic.Uint32

	// Calls hold inUse for reading, so that Close waits for them.
	inUse  sync.RWMutex
	closed bool

	mu      sync.Mutex
	objects map[*object]uint64 // in order of creation
	created uint64
}

// openDevices keeps a device that was dropped without Close from the garbage
// collector: the hardware may still write to the Go memory that it pins.
var openDevices sync.Map

// Open reads a device's capabilities. The Device owns the driver from here on,
// and closes it even if Open fails.
func Open(driver Driver) (*Device, error) {
	d := &Device{driver: driver, objects: map[*object]uint64{}}
	d.memory.Register = d.registerUMEM
	// Processes with few QPs must not all start on one port of a bond.
	d.nextBonded.Store(rand.Uint32())
	if aged, ok := driver.(AgedDriver); ok {
		d.cqStart, d.wqStart = aged.StartCounters()
	}
	if err := d.loadCaps(); err != nil {
		return nil, errors.Join(err, driver.Close())
	}
	openDevices.Store(d, nil)
	return d, nil
}

// Caps returns the device's capabilities.
func (d *Device) Caps() Caps { return d.caps }

// Port describes a port, counting from 1.
func (d *Device) Port(num int) (attr PortAttr, err error) {
	if num < 1 || num > d.caps.Ports {
		return attr, invalid("no port %d: the device has %d", num, d.caps.Ports)
	}
	err = d.do(func() (err error) {
		attr, err = d.driver.Port(num)
		return stepError("query port", err)
	})
	return attr, err
}

// Local chooses the address and partition with which QPs use an active port.
func (d *Device) Local(port int, opts PathOptions) (*Local, error) {
	attr, err := d.Port(port)
	if err != nil {
		return nil, err
	}
	return ibpath.NewLocal(&attr, d.caps.MaxReadDepth, opts)
}

// Close destroys the objects that remain, newest first, and closes the driver.
// Closing again does nothing.
func (d *Device) Close() error {
	d.inUse.Lock()
	defer d.inUse.Unlock()
	if d.closed {
		return nil
	}
	d.closed = true
	err := errors.Join(d.destroyObjects(), stepError("close", d.driver.Close()))
	// Whatever refused to be destroyed went with the context.
	for o := range d.objects {
		o.pinner.Unpin()
	}
	openDevices.Delete(d)
	return errors.Join(err, d.memory.Abandon())
}

// destroyObjects needs the device to itself.
func (d *Device) destroyObjects() (first error) {
	newestFirst := func(a, b *object) int { return cmp.Compare(d.objects[b], d.objects[a]) }
	for _, o := range slices.SortedFunc(maps.Keys(d.objects), newestFirst) {
		first = cmp.Or(first, o.destroy())
	}
	return first
}

// do runs f unless the device is closed, and keeps it open meanwhile. Calls
// must not nest.
func (d *Device) do(f func() error) error {
	d.inUse.RLock()
	defer d.inUse.RUnlock()
	if d.closed {
		return errClosed
	}
	return f()
}

func (d *Device) registerUMEM(pages []byte) (id uint32, deregister func() error, err error) {
	h, id, err := d.driver.RegisterUMEM(pages)
	return id, func() error { return stepError("deregister UMEM", d.driver.Destroy(h)) }, stepError("register UMEM", err)
}

func (d *Device) command(in, out []byte) error {
	return commandError(in, out, d.driver.Command(in, out))
}

func newCommand(opcode uint32, size int) []byte {
	in := make(mlx5ifc.MboxIn, size)
	in.Opcode().Set(opcode)
	return in
}
