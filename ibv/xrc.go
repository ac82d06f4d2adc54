package ibv

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/rdma/uverbs"
	"github.com/gouct/gouct/internal/rdma/uverbs/abi"
)

// XRCD is a domain of XRC (extended reliable connected), with which the processes of a
// host can share connections. The domain's receiving queue pairs deliver each message to
// whichever of its shared receive queues the sender names, in any process.
type XRCD struct{ obj object }

// OpenXRCD opens the XRC domain that a file stands for, making it if need be.
// Processes that pass the same file share the domain. With nil it is private.
func (c *Context) OpenXRCD(file *os.File) (*XRCD, error) {
	if !c.attr.XRC {
		return nil, c.errNoXRC()
	}
	x := &XRCD{}
	open := func(fd int) (err error) {
		x.obj.handle, err = c.kernel.OpenXRCD(fd, unix.O_CREAT)
		return err
	}
	return made(x, c.create(&x.obj, kindXRCD, nil, func() error {
		if file == nil {
			return open(-1)
		}
		return uverbs.WithFD(file, open)
	}))
}

// Close gives up this reference to the domain.
func (x *XRCD) Close() error { return x.obj.close() }

func (c *Context) errNoXRC() error {
	return c.named(fmt.Errorf("%w: the device has no XRC", errors.ErrUnsupported))
}

// SharedQP is a reference to an XRCRecv queue pair, which lives until every
// process has closed its own.
type SharedQP struct{ obj object }

// OpenQP takes a reference to one of the domain's XRCRecv queue pairs.
func (x *XRCD) OpenQP(qpn uint32) (*SharedQP, error) {
	c, qp := x.obj.ctx, &SharedQP{}
	return made(qp, c.create(&qp.obj, kindSharedQP, []*object{&x.obj}, func() error {
		resp, err := c.kernel.OpenQP(&abi.OpenQP{UserHandle: qp.obj.id, PDHandle: x.obj.handle, QPN: qpn, QPType: kernelQPTypes[XRCRecv]})
		qp.obj.handle = resp.QPHandle
		return err
	}))
}

// Close gives up the reference.
func (qp *SharedQP) Close() error { return qp.obj.close() }
