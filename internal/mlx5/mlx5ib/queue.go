//go:build linux

package mlx5ib

import (
	"fmt"
	"math/bits"

	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/internal/rdma/uverbs"
	"github.com/gouct/gouct/internal/rdma/uverbs/abi"
)

// Queue is the mapped memory for which the kernel is to make a queue. It starts
// on a page of the device's, and must outlive the queue.
type Queue struct {
	Buf, Record []byte
	// Entries, a power of two, and Stride describe a CQ or a receive queue.
	Entries, Stride int
}

func (q *Queue) explain(err error) error {
	if err == nil {
		return nil
	}
	return uverbs.ExplainPin(err, mem.Addr(q.Buf), uint64(len(q.Buf)+len(q.Record)))
}

// CreateCQ makes a completion queue that is armed through a UAR. It sets the
// size in req.
func (c *Context) CreateCQ(req *abi.CreateCQ, q Queue, uarID uint32) (resp abi.CreateCQResp, cqn uint32, err error) {
	const flagUARPageIndex = 1 << 1
	req.CQE = uint32(q.Entries - 1) // the kernel adds one, and rounds up
	in := abi.MLX5CreateCQ{BufAddr: mem.Addr(q.Buf), DBAddr: mem.Addr(q.Record), CQESize: uint32(q.Stride), Flags: flagUARPageIndex, UARPageIndex: uint16(uarID)}
	if uint32(in.UARPageIndex) != uarID {
		return resp, 0, fmt.Errorf("create completion queue: UAR %d is beyond the 16 bits that the kernel takes", uarID)
	}
	var out [2]uint32 // the number, and padding
	resp, err = c.Context.CreateCQ(req, uverbs.DriverData{In: abi.Bytes(&in), Out: abi.Bytes(&out)})
	return resp, out[0], q.explain(err)
}

// CreateSRQ makes a shared receive queue in the form of a linked list. It sets
// the sizes in req. Only the CQEs of an XRC queue carry its userIndex.
func (c *Context) CreateSRQ(req *abi.CreateXSRQ, q Queue, userIndex uint32) (resp abi.CreateSRQResp, srqn uint32, err error) {
	req.MaxWR, req.MaxSGE = uint32(q.Entries-1), uint32(q.Stride/segment-1)
	in := abi.MLX5CreateSRQ{BufAddr: mem.Addr(q.Buf), DBAddr: mem.Addr(q.Record), UIdx: userIndex}
	var out abi.MLX5CreateSRQResp
	resp, err = c.Context.CreateSRQ(req, uverbs.DriverData{In: abi.Bytes(&in), Out: abi.Bytes(&out)})
	return resp, out.SRQN, q.explain(err)
}

const segment = 16

// QP is the driver's half of a request for a queue pair. Buf holds the receive
// queue, if any, and then the send queue.
type QP struct {
	Queue
	SendBlocks int
	UARID      uint32
	UserIndex  uint32
	// ScatterRecv lets small receives arrive inside their CQE. With it,
	// ScatterSend does so for replies, which must then all ask for a CQE.
	ScatterRecv, ScatterSend bool
}

// CreateQP makes a queue pair. It sets the queue lengths in req.
func (c *Context) CreateQP(req *abi.CreateQP, q QP) (abi.CreateQPResp, error) {
	const flagScatter, flagAllowScatter, flagUARPageIndex = 1 << 1, 1 << 8, 1 << 10
	req.MaxSendWR, req.MaxRecvWR, req.MaxRecvSGE = uint32(q.SendBlocks), uint32(q.Entries), uint32(q.Stride/segment)
	in := abi.MLX5CreateQP{
		BufAddr: mem.Addr(q.Buf), DBAddr: mem.Addr(q.Record), SQWQECount: uint32(q.SendBlocks), RQWQECount: uint32(q.Entries),
		Flags: flagUARPageIndex, BfregIndex: q.UARID, UIdx: q.UserIndex,
	}
	if q.Entries > 0 {
		in.RQWQEShift = uint32(bits.TrailingZeros(uint(q.Stride)))
	}
	if q.ScatterRecv {
		in.Flags |= flagScatter
	}
	if q.ScatterSend {
		in.Flags |= flagAllowScatter
	}
	resp, err := c.Context.CreateQP(req, uverbs.DriverData{In: abi.Bytes(&in), Out: abi.Bytes(&abi.MLX5CreateQPResp{})})
	return resp, q.explain(err)
}
