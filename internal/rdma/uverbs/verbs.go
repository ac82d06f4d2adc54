package uverbs

import (
	"errors"
	"fmt"
	"math"

	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/rdma/ibpath"
	"github.com/gouct/gouct/internal/rdma/uverbs/abi"
)

// The numbers of the commands that predate the ioctl interface, which carries
// them too.
const (
	cmdAllocPD           = 3
	cmdCreateAH          = 5
	cmdRegMR             = 9
	cmdAllocMW           = 14
	cmdCreateCompChannel = 17
	cmdCreateCQ          = 18
	cmdReqNotifyCQ       = 23
	cmdCreateQP          = 24
	cmdQueryQP           = 25
	cmdModifyQP          = 26
	cmdPostSend          = 28
	cmdModifySRQ         = 33
	cmdOpenXRCD          = 37
	cmdCreateXSRQ        = 39
	cmdOpenQP            = 40
	cmdExQueryDevice     = 0x80000001
)

// noResponse is the response of a command that has none.
type noResponse struct{}

func commandAttrs(command uint32, req, resp []byte, data DriverData) []Attr {
	const coreIn, coreOut, number = 0, 1, 2
	attrs := []Attr{Uint64(number, uint64(command)), In(coreIn, req)}
	if len(resp) > 0 {
		attrs = append(attrs, Out(coreOut, resp))
	}
	return data.appendTo(attrs)
}

func invoke[Resp, Req any](c *Context, what string, command uint32, req *Req, data DriverData) (Resp, error) {
	var resp Resp
	if err := c.Call(objectDevice, methodInvokeWrite, commandAttrs(command, abi.Bytes(req), abi.Bytes(&resp), data)...); err != nil {
		return resp, fmt.Errorf("%s: %w", what, err)
	}
	return resp, nil
}

// QueryDevice returns the device's limits and capabilities.
func (c *Context) QueryDevice(data DriverData) (abi.ExQueryDeviceResp, error) {
	return invoke[abi.ExQueryDeviceResp](c, "query device", cmdExQueryDevice, &abi.ExQueryDevice{}, data)
}

// AllocPD makes a protection domain.
func (c *Context) AllocPD(data DriverData) (handle uint32, err error) {
	resp, err := invoke[abi.AllocPDResp](c, "allocate protection domain", cmdAllocPD, &abi.AllocPD{}, data)
	return resp.PDHandle, err
}

// OpenXRCD opens the XRC domain of the file fd, with O_CREAT and O_EXCL as in
// open(2). With fd -1 it makes a private one.
func (c *Context) OpenXRCD(fd, flags int) (handle uint32, err error) {
	resp, err := invoke[abi.OpenXRCDResp](c, "open XRC domain", cmdOpenXRCD, &abi.OpenXRCD{FD: int32(fd), Oflags: uint32(flags)}, DriverData{})
	return resp.XRCDHandle, err
}

// RegMR registers memory that the caller keeps pinned or mapped, to be addressed
// from iova.
func (c *Context) RegMR(pd uint32, addr, size, iova uint64, access uint32) (abi.RegMRResp, error) {
	req := abi.RegMR{Start: addr, Length: size, HCAVA: iova, PDHandle: pd, AccessFlags: access}
	resp, err := invoke[abi.RegMRResp](c, fmt.Sprintf("register %d bytes", size), cmdRegMR, &req, DriverData{})
	if access&accessOnDemand != 0 { // which pins nothing
		return resp, err
	}
	return resp, ExplainPin(err, addr, size)
}

const accessOnDemand = 1 << 6

// RegImplicitMR registers the whole address space, to be paged in on demand.
func (c *Context) RegImplicitMR(pd, access uint32) (abi.RegMRResp, error) {
	req := abi.RegMR{Length: math.MaxUint64, PDHandle: pd, AccessFlags: access | accessOnDemand}
	return invoke[abi.RegMRResp](c, "register the address space", cmdRegMR, &req, DriverData{})
}

// Prefetch pages in size bytes at addr of an on-demand region, and waits for that.
func (c *Context) Prefetch(pd, lkey uint32, addr, size uint64, write bool) error {
	const method, wait, step = 2, 1, 1 << 30
	for done := uint64(0); done < size; done += step {
		sge := abi.SGE{Addr: addr + done, Length: uint32(min(size-done, step)), LKey: lkey}
		if err := c.Call(MR.object, method, Handle(0, pd), Uint64(1, uint64(Flag(write))), Uint32(2, wait), In(3, abi.Bytes(&sge))); err != nil {
			return fmt.Errorf("prefetch %d bytes: %w", size, err)
		}
	}
	return nil
}

// AllocMW makes a memory window of type 2, which serves one queue pair.
func (c *Context) AllocMW(pd uint32) (abi.AllocMWResp, error) {
	return invoke[abi.AllocMWResp](c, "allocate memory window", cmdAllocMW, &abi.AllocMW{PDHandle: pd, MWType: 2}, DriverData{})
}

// RegDMABuf registers part of a dma-buf, to be addressed from iova.
func (c *Context) RegDMABuf(pd uint32, fd int, offset, size, iova uint64, access uint32) (abi.RegMRResp, error) {
	const method = 4
	var resp abi.RegMRResp
	err := c.Call(MR.object, method, New(0, &resp.MRHandle), Handle(1, pd), Uint64(2, offset), Uint64(3, size), Uint64(4, iova),
		Uint32(5, uint32(fd)), Uint32(6, access), Out(7, abi.Bytes(&resp.LKey)), Out(8, abi.Bytes(&resp.RKey)))
	switch {
	case err == nil:
		return resp, nil
	case errors.Is(err, unix.EOPNOTSUPP) || errors.Is(err, unix.EPROTONOSUPPORT):
		err = fmt.Errorf("%w: this %s device or kernel takes no dma-bufs: %w", errors.ErrUnsupported, c.Device.Driver, err)
	case errors.Is(err, unix.EINVAL):
		err = fmt.Errorf("%w: descriptor %d is not a dma-buf, or does not have those bytes at offset %d", err, fd, offset)
	}
	return resp, fmt.Errorf("register %d bytes of a dma-buf: %w", size, err)
}

// CreateAH makes an address handle. On RoCE the kernel resolves the next hop,
// which can take a second.
func (c *Context) CreateAH(pd uint32, route *ibpath.Route, data DriverData) (handle uint32, err error) {
	resp, err := invoke[abi.CreateAHResp](c, "create address handle", cmdCreateAH, &abi.CreateAH{PDHandle: pd, Attr: AHAttr(route)}, data)
	return resp.AHHandle, err
}

// CreateCompChannel returns a file of [abi.CompEventDesc] records.
func (c *Context) CreateCompChannel() (*EventFile, error) {
	resp, err := invoke[abi.CreateCompChannelResp](c, "create completion channel", cmdCreateCompChannel, &abi.CreateCompChannel{}, DriverData{})
	if err != nil {
		return nil, err
	}
	return NewEventFile(int(resp.FD), "completion channel")
}

// CreateCQ makes a completion queue. CompChannel is -1 for none.
func (c *Context) CreateCQ(req *abi.CreateCQ, data DriverData) (abi.CreateCQResp, error) {
	return invoke[abi.CreateCQResp](c, "create completion queue", cmdCreateCQ, req, data)
}

// CreateSRQ makes a shared receive queue of any type.
func (c *Context) CreateSRQ(req *abi.CreateXSRQ, data DriverData) (abi.CreateSRQResp, error) {
	return invoke[abi.CreateSRQResp](c, "create shared receive queue", cmdCreateXSRQ, req, data)
}

// SetSRQLimit asks for one event when fewer than limit receives are left.
func (c *Context) SetSRQLimit(handle, limit uint32, data DriverData) error {
	const maskLimit = 2
	_, err := invoke[noResponse](c, "set receive limit", cmdModifySRQ, &abi.ModifySRQ{SRQHandle: handle, AttrMask: maskLimit, SRQLimit: limit}, data)
	return err
}

// CreateQP makes a queue pair.
func (c *Context) CreateQP(req *abi.CreateQP, data DriverData) (abi.CreateQPResp, error) {
	return invoke[abi.CreateQPResp](c, "create queue pair", cmdCreateQP, req, data)
}

// OpenQP takes a reference to an XRC receive queue pair. PDHandle is the XRC
// domain's.
func (c *Context) OpenQP(req *abi.OpenQP) (abi.CreateQPResp, error) {
	return invoke[abi.CreateQPResp](c, "open queue pair", cmdOpenQP, req, DriverData{})
}

// ModifyQP changes the attributes that req.AttrMask names.
func (c *Context) ModifyQP(req *abi.ModifyQP) error {
	_, err := invoke[noResponse](c, "modify queue pair", cmdModifyQP, req, DriverData{})
	return err
}

// QueryQP returns a queue pair's state and attributes.
func (c *Context) QueryQP(handle uint32) (abi.QueryQPResp, error) {
	const allAttrs = 1<<21 - 1
	return invoke[abi.QueryQPResp](c, "query queue pair", cmdQueryQP, &abi.QueryQP{QPHandle: handle, AttrMask: allAttrs}, DriverData{})
}

// NotifyCommand returns the command that arms a completion queue, for drivers
// that have no doorbell for it.
func (c *Context) NotifyCommand(cq uint32, solicitedOnly bool) *Command {
	req := abi.ReqNotifyCQ{CQHandle: cq, SolicitedOnly: uint32(Flag(solicitedOnly))}
	return c.prepare(objectDevice, methodInvokeWrite, commandAttrs(cmdReqNotifyCQ, abi.Bytes(&req), nil, DriverData{}))
}

// DoorbellCommand returns the empty post that makes a software device look at
// a mapped send queue.
func (c *Context) DoorbellCommand(qp uint32) *Command {
	req := abi.PostSend{QPHandle: qp, WQESize: uint32(abi.Size[abi.SendWR]())}
	return c.prepare(objectDevice, methodInvokeWrite, commandAttrs(cmdPostSend, abi.Bytes(&req), abi.Bytes(&abi.PostSendResp{}), DriverData{}))
}

// Kind is a type of object that has a handle.
type Kind struct {
	name           string
	object, method uint16
	respSize       int // of the event counts that destroying it returns
}

// The kinds.
var (
	PD   = Kind{"protection domain", 1, 0, 0}
	CQ   = Kind{"completion queue", 3, 1, 8}
	QP   = Kind{"queue pair", 4, 1, 4}
	SRQ  = Kind{"shared receive queue", 5, 1, 4}
	AH   = Kind{"address handle", 6, 0, 0}
	MR   = Kind{"memory region", 7, 1, 0}
	MW   = Kind{"memory window", 8, 0, 0}
	XRCD = Kind{"XRC domain", 10, 0, 0}
)

func (k Kind) String() string { return k.name }

// Destroy destroys an object. The kernel drops its unread events.
func (c *Context) Destroy(kind Kind, handle uint32) error {
	attrs := []Attr{Handle(0, handle)}
	if kind.respSize > 0 {
		attrs = append(attrs, Out(1, make([]byte, kind.respSize)))
	}
	if err := c.Call(kind.object, kind.method, attrs...); err != nil {
		return fmt.Errorf("destroy %v: %w", kind, err)
	}
	return nil
}
