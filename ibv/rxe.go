package ibv

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/gouct/gouct/internal/rdma/uverbs"
	"github.com/gouct/gouct/internal/rdma/uverbs/abi"
)

// rxe is the provider for Soft-RoCE, Linux's software device. The kernel
// allocates each queue as a ring, which this side maps. It has no state for a
// context or a protection domain beyond the handles.
type rxe struct {
	kernel *uverbs.Context
	pd     uint32
}

func openRxe(d uverbs.Device) (*uverbs.Context, contextDriver, error) {
	// On 64-bit machines the two versions are the same.
	if d.ABI != 1 && d.ABI != 2 {
		return nil, nil, fmt.Errorf("%s: %w: rxe ABI version %d", d.Name, errors.ErrUnsupported, d.ABI)
	}
	kernel, err := uverbs.Open(d, uverbs.DriverRXE, uverbs.DriverData{})
	return kernel, rxe{kernel: kernel}, err
}

func (rxe) release() error { return nil }

// boundsWindows is false, since the kernel checks an access only against the region.
func (rxe) boundsWindows() bool { return false }

// windowAddr has no choice: Soft-RoCE's windows use their region's addresses.
func (rxe) windowAddr(addr, _ uint64) uint64 { return addr }

func (r rxe) allocPD() (uint32, pdDriver, error) {
	handle, err := r.kernel.AllocPD(uverbs.DriverData{})
	return handle, rxe{r.kernel, handle}, err
}

func (r rxe) createAH(route *Route) (handle uint32, av addressVector, err error) {
	var out abi.RxeCreateAHResp
	handle, err = r.kernel.CreateAH(r.pd, route, uverbs.DriverData{Out: abi.Bytes(&out)})
	if err == nil && out.AHNum == 0 {
		err = errors.Join(fmt.Errorf("%w: UD on rxe needs Linux 5.16 or later", errors.ErrUnsupported), r.kernel.Destroy(uverbs.AH, handle))
	}
	binary.NativeEndian.PutUint32(av[:], out.AHNum)
	return handle, av, err
}

func (r rxe) createCQ(req *abi.CreateCQ) (abi.CreateCQResp, cqDriver, error) {
	var out abi.RxeCreateCQResp
	resp, err := r.kernel.CreateCQ(req, uverbs.DriverData{Out: abi.Bytes(&out)})
	if err != nil {
		return resp, nil, err
	}
	cq := &rxeCQ{armAny: r.kernel.NotifyCommand(resp.CQHandle, false), armSolicited: r.kernel.NotifyCommand(resp.CQHandle, true)}
	if err := cq.mmap(r.kernel, out.MI); err != nil {
		return resp, nil, errors.Join(err, r.kernel.Destroy(uverbs.CQ, resp.CQHandle))
	}
	return resp, cq, nil
}

func (r rxe) createSRQ(req *abi.CreateXSRQ, _ *SRQConfig) (abi.CreateSRQResp, srqDriver, error) {
	var out abi.RxeCreateSRQResp
	resp, err := r.kernel.CreateSRQ(req, uverbs.DriverData{Out: abi.Bytes(&out)})
	if err != nil {
		return resp, nil, err
	}
	srq := &rxeSRQ{}
	if err := srq.mmap(r.kernel, out.MI); err != nil {
		return resp, nil, errors.Join(err, r.kernel.Destroy(uverbs.SRQ, resp.SRQHandle))
	}
	return resp, srq, nil
}

func (r rxe) createQP(req *abi.CreateQP, cfg *QPConfig) (abi.CreateQPResp, qpDriver, error) {
	var out abi.RxeCreateQPResp
	resp, err := r.kernel.CreateQP(req, uverbs.DriverData{Out: abi.Bytes(&out)})
	if err != nil {
		return resp, nil, err
	}
	qp := &rxeQP{doorbell: r.kernel.DoorbellCommand(resp.QPHandle), datagram: cfg.Type == UD}
	err = qp.send.mmap(r.kernel, out.SQMI)
	if err == nil && cfg.hasRecvQueue() {
		err = qp.recv.mmap(r.kernel, out.RQMI)
	}
	if err != nil {
		return resp, nil, errors.Join(err, r.kernel.Destroy(uverbs.QP, resp.QPHandle), qp.release())
	}
	return resp, qp, nil
}
