//go:build linux

// Package mlx5ib speaks the private formats of Linux's mlx5_ib driver: the
// requests that need no DEVX, on which both package devx and the mlx5 provider
// of package ibv are built.
package mlx5ib

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/rdma/ibpath"
	"github.com/gouct/gouct/internal/rdma/uverbs"
	"github.com/gouct/gouct/internal/rdma/uverbs/abi"
)

// DriverName is what [uverbs.Device] calls the driver.
const DriverName = "mlx5"

// Context is an open mlx5 device.
type Context struct {
	*uverbs.Context
	Info abi.MLX5AllocContextResp
}

// Open makes a context whose UARs the caller allocates, and whose CQEs carry a
// user index if the device's can.
func Open(d uverbs.Device, devx bool) (*Context, error) {
	const version, flagDEVX, lib4KUAR, libDynamicUAR = 1, 1, 1, 2
	if d.Err == nil && d.ABI != version {
		return nil, fmt.Errorf("%s: the kernel's mlx5 interface has version %d, not %d: %w", d.Name, d.ABI, version, errors.ErrUnsupported)
	}
	// The kernel checks the count of registers even though it allocates none.
	req := abi.MLX5AllocContext{TotalNumBfregs: 2, MaxCQEVersion: 1, LibCaps: lib4KUAR | libDynamicUAR}
	if devx {
		req.Flags = flagDEVX
	}
	c := new(Context)
	var err error
	if c.Context, err = uverbs.Open(d, uverbs.DriverMLX5, uverbs.DriverData{In: abi.Bytes(&req), Out: abi.Bytes(&c.Info)}); err != nil {
		return nil, err
	}
	return c, nil
}

// AllocPD makes a protection domain, and returns the device's number for it too.
func (c *Context) AllocPD() (handle, pdn uint32, err error) {
	var resp abi.MLX5AllocPDResp
	handle, err = c.Context.AllocPD(uverbs.DriverData{Out: abi.Bytes(&resp)})
	return handle, resp.PDN, err
}

// CreateAH makes an address handle. On RoCE it returns the next hop too.
func (c *Context) CreateAH(pd uint32, route *ibpath.Route) (handle uint32, mac [6]byte, err error) {
	var resp abi.MLX5CreateAHResp
	handle, err = c.Context.CreateAH(pd, route, uverbs.DriverData{Out: abi.Bytes(&resp)})
	return handle, resp.DMAC, err
}

// GIDType returns the type of the address that a route leaves from.
func (c *Context) GIDType(route *ibpath.Route) (ibpath.GIDType, error) {
	const objectDevice, methodQueryGID = 0, 6
	if !route.Global {
		return ibpath.GIDInfiniBand, nil
	}
	var entry abi.GIDEntry
	if err := c.Call(objectDevice, methodQueryGID, uverbs.Uint64(0, uint64(route.Port)), uverbs.Uint64(1, uint64(route.SGIDIndex)),
		uverbs.Uint32(2, 0), uverbs.Out(3, abi.Bytes(&entry))); err != nil {
		return 0, fmt.Errorf("query GID %d of port %d: %w", route.SGIDIndex, route.Port, err)
	}
	return ibpath.GIDType(entry.GIDType), nil
}

// Private is the first number of an object, method or attribute that belongs to
// the driver rather than to the core.
const Private = 0x1000

const objectUAR = Private + 8

// UAR is a mapped page of doorbell registers.
type UAR struct {
	ID   uint32
	Page []byte

	handle uint32
}

// AllocUAR maps a write-combining or a non-cached page. The kernel answers
// EOPNOTSUPP where it has found that write-combining does not work.
func (c *Context) AllocUAR(writeCombining bool) (*UAR, error) {
	var u UAR
	var offset uint64
	var length uint32
	err := c.Call(objectUAR, Private, uverbs.New(Private, &u.handle), uverbs.Uint64(Private+1, uint64(uverbs.Flag(!writeCombining))),
		uverbs.Out(Private+2, abi.Bytes(&offset)), uverbs.Out(Private+3, abi.Bytes(&length)), uverbs.Out(Private+4, abi.Bytes(&u.ID)))
	if err != nil {
		return nil, err
	}
	if u.Page, err = c.Mmap(offset, int(length), unix.PROT_WRITE); err != nil {
		return nil, errors.Join(err, c.DestroyUAR(&u))
	}
	return &u, nil
}

// DestroyUAR releases a UAR that no queue uses any more. The device gets it back
// when the caller has also unmapped its page.
func (c *Context) DestroyUAR(u *UAR) error { return c.DestroyPrivate(objectUAR, u.handle) }

// DestroyPrivate destroys an object of one of the driver's own types.
func (c *Context) DestroyPrivate(object uint16, handle uint32) error {
	return c.Call(object, Private+1, uverbs.Handle(Private, handle))
}
