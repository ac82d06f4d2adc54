package ibv

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/gouct/gouct/internal/rdma/uverbs"
	"github.com/gouct/gouct/internal/rdma/uverbs/abi"
	"github.com/gouct/gouct/ucs"
)

// ErrNoDevice matches the error for a device that the machine lacks.
var ErrNoDevice = uverbs.ErrNoDevice

// Device is one of the machine's RDMA devices.
type Device struct {
	Name   string // such as "mlx5_0"
	Driver string // such as "mlx5" or "rxe"
	GUID   uint64
	// Err says why the device cannot be opened, and what to do about it. It
	// matches [errors.ErrUnsupported] if this package lacks the driver.
	Err error
}

// Devices lists the machine's RDMA devices by name, unusable ones too.
func Devices() ([]Device, error) {
	found, err := uverbs.List()
	devices := make([]Device, len(found))
	for i, d := range found {
		devices[i] = Device{Name: d.Name, Driver: d.Driver, GUID: d.GUID, Err: checkDevice(d)}
	}
	return devices, err
}

func checkDevice(d uverbs.Device) error {
	if providers[d.Driver] == nil {
		return fmt.Errorf("%s: %w: its driver is %s, and gouct drives only %s",
			d.Name, errors.ErrUnsupported, d.Driver, strings.Join(slices.Sorted(maps.Keys(providers)), " and "))
	}
	return d.Err
}

// Context is an open device.
type Context struct {
	kernel *uverbs.Context
	driver contextDriver
	attr   DeviceAttr
	events eventQueue

	// life is held for reading by every call that uses kernel but is not under
	// an object's lock, and for writing by Close.
	life   sync.RWMutex
	closed bool

	tree    sync.Mutex // guards objects, lastID and each object's users
	objects map[uint64]*object
	lastID  uint64
}

// Open opens the device of that name, or with "" the first that has a usable
// port.
func Open(name string) (*Context, error) {
	name = strings.TrimSpace(name)
	if name == "" {
		return openFirst()
	}
	d, err := uverbs.Find(name)
	if err != nil {
		return nil, err
	}
	return open(d)
}

func openFirst() (*Context, error) {
	devices, err := uverbs.List()
	if err != nil {
		return nil, err
	}
	if len(devices) == 0 {
		return nil, fmt.Errorf("%w on this machine; load its driver, or add a software one (rdma link add rxe0 type rxe netdev NAME)", ErrNoDevice)
	}
	var errs []error
	for _, d := range devices {
		c, err := open(d)
		if err == nil {
			if _, err = c.Port(0, PortOptions{}); err == nil {
				return c, nil
			}
			err = errors.Join(err, c.Close())
		}
		errs = append(errs, err)
	}
	return nil, errors.Join(errs...)
}

func open(d uverbs.Device) (*Context, error) {
	if err := checkDevice(d); err != nil {
		return nil, err
	}
	kernel, driver, err := providers[d.Driver](d)
	if err != nil {
		return nil, err
	}
	c := &Context{kernel: kernel, driver: driver, objects: map[uint64]*object{}}
	resp, err := kernel.QueryDevice(uverbs.DriverData{})
	if err == nil {
		c.attr = deviceAttr(&resp, kernel.CompVectors)
		c.attr.PartialWindows = c.attr.Windows && driver.boundsWindows()
		err = c.startEvents()
	}
	if err != nil {
		return nil, c.named(errors.Join(err, driver.release(), kernel.Close()))
	}
	return c, nil
}

// Name returns the device's name.
func (c *Context) Name() string { return c.kernel.Device.Name }

// Driver returns the name of the device's driver.
func (c *Context) Driver() string { return c.kernel.Device.Driver }

// Attr returns the device's limits and capabilities.
func (c *Context) Attr() DeviceAttr { return c.attr }

// Close closes every object of the device, dependants first, and then the
// device. Sleeping calls return [ucs.ErrClosed].
func (c *Context) Close() error {
	c.life.Lock()
	defer c.life.Unlock()
	if c.closed {
		return nil
	}
	c.closed = true
	var errs []error
	var stuck []*object
	for _, o := range c.closingOrder() {
		if err := o.destroy(); err != nil {
			errs = append(errs, err)
			if !o.closed.Swap(true) {
				stuck = append(stuck, o)
			}
		}
	}
	errs = append(errs, c.stopEvents(), c.driver.release(), c.kernel.Close())
	for _, o := range stuck { // they end with the kernel's context
		errs = append(errs, o.locked(o.release))
	}
	return errors.Join(errs...)
}

func (c *Context) named(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", c.Name(), err)
}

func (c *Context) errClosed() error { return c.named(ucs.ErrClosed) }

func invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ucs.ErrInvalid, fmt.Sprintf(format, args...))
}

func (c *Context) lacks(feature string) error {
	return c.named(fmt.Errorf("%w: this %s device or kernel has no %s", errors.ErrUnsupported, c.Driver(), feature))
}

// checkRange checks a count that a user gave against a device's limit.
func checkRange(what string, n, limit int) error {
	if n < 0 {
		return invalid("%s is negative (%d)", what, n)
	}
	if n > limit {
		return &ucs.LimitError{What: what, Need: n, Limit: limit}
	}
	return nil
}

// DeviceAttr holds a device's identity, limits and capabilities.
type DeviceAttr struct {
	Firmware         string
	VendorID, PartID uint32
	Ports            int
	CompVectors      int // interrupt vectors, for CQConfig.Vector

	MaxPD, MaxMR, MaxCQ, MaxQP, MaxSRQ, MaxAH int // objects of each kind

	MaxMRSize    uint64
	MaxCQEntries int
	MaxWR        int // requests in one queue of a queue pair
	MaxSGE       int // buffers in one request
	MaxReadSGE   int // buffers in one read
	MaxSRQWR     int
	MaxSRQSGE    int
	MaxReadDepth int // reads and atomics in flight on one queue pair

	Atomics        bool
	XRC            bool
	PathMigration  bool
	Windows        bool // [QP.AllocMW] works
	PartialWindows bool // a window can be bound to less than its whole region
	OnDemand       bool // every RC operation works on an [OnDemand] region
	Implicit       bool // [PD.RegisterImplicit] works
}

func deviceAttr(ex *abi.ExQueryDeviceResp, vectors int) DeviceAttr {
	const capPathMigration, capXRC, capType2Windows = 1 << 4, 1 << 20, 3 << 23
	const paging, implicitPaging, sendReceiveWriteReadAtomic = 1, 2, 0x1f
	r := &ex.Base
	onDemand := ex.ODPGeneralCaps&paging != 0 && ex.ODPRCCaps&sendReceiveWriteReadAtomic == sendReceiveWriteReadAtomic
	return DeviceAttr{
		Firmware: fmt.Sprintf("%d.%d.%d", uint16(r.FWVer>>32), uint16(r.FWVer>>16), uint16(r.FWVer)),
		VendorID: r.VendorID, PartID: r.VendorPartID, Ports: int(r.PhysPortCnt), CompVectors: vectors,
		MaxPD: int(r.MaxPD), MaxMR: int(r.MaxMR), MaxCQ: int(r.MaxCQ), MaxQP: int(r.MaxQP), MaxSRQ: int(r.MaxSRQ), MaxAH: int(r.MaxAH),
		MaxMRSize: r.MaxMRSize, MaxCQEntries: int(r.MaxCQE) - drainMarkers,
		MaxWR: int(r.MaxQPWR), MaxSGE: int(r.MaxSGE), MaxReadSGE: int(r.MaxSGERd),
		MaxSRQWR: int(r.MaxSRQWR), MaxSRQSGE: int(r.MaxSRQSGE),
		MaxReadDepth:  int(min(r.MaxQPRdAtom, r.MaxQPInitRdAtom)),
		Atomics:       r.AtomicCap != 0,
		XRC:           r.DeviceCapFlags&capXRC != 0,
		PathMigration: r.DeviceCapFlags&capPathMigration != 0,
		Windows:       r.DeviceCapFlags&capType2Windows != 0,
		OnDemand:      onDemand,
		Implicit:      onDemand && ex.ODPGeneralCaps&implicitPaging != 0,
	}
}
