package ibv

import (
	"errors"
	"math"
	"sync"

	"github.com/gouct/gouct/internal/mlx5/mlx5hw"
	"github.com/gouct/gouct/internal/mlx5/mlx5ib"
	"github.com/gouct/gouct/internal/mlx5/mlx5mem"
	"github.com/gouct/gouct/internal/rdma/uverbs/abi"
)

type mlx5SRQ struct {
	device    *mlx5Device
	memory    mlx5mem.Queue
	userIndex uint32
	cq        *mlx5CQ // of an XRC queue

	// Any number of completion queues give slots back while receives are posted.
	mu      sync.Mutex
	ring    *mlx5hw.SharedQueue
	ids     []uint64 // by slot
	scratch []mlx5hw.Data
}

func (pd mlx5PD) createSRQ(req *abi.CreateXSRQ, cfg *SRQConfig) (resp abi.CreateSRQResp, _ srqDriver, err error) {
	q := mlx5ib.Queue{Entries: mlx5mem.CeilPow2(cfg.MaxWR + 1), Stride: mlx5mem.RecvStride(mlx5mem.LinkSize, cfg.MaxSGE)}
	srq := &mlx5SRQ{device: pd.mlx5Device, ids: make([]uint64, q.Entries), scratch: make([]mlx5hw.Data, q.Stride/mlx5hw.SegmentSize)}
	srq.memory, err = pd.memory.Alloc(q.Entries * q.Stride)
	if err != nil {
		return resp, nil, err
	}
	q.Buf, q.Record = srq.memory.Buf.Bytes, srq.memory.RecvRecord()
	srq.ring = mlx5hw.NewSharedQueue(mlx5Ring(q))
	srq.userIndex = pd.owners.add(&mlx5Owner{srq: srq})
	resp, _, err = pd.kernel.CreateSRQ(req, q, srq.userIndex)
	if err != nil {
		return resp, nil, errors.Join(err, srq.release())
	}
	srq.cq = mlx5CQOf(cfg.CQ)
	resp.MaxWR, resp.MaxSGE = req.MaxWR, req.MaxSGE
	return resp, srq, nil
}

func (srq *mlx5SRQ) release() error {
	srq.cq.settle()
	srq.device.owners.remove(srq.userIndex)
	return srq.device.memory.Free(srq.memory)
}

// mlx5Data keeps a length's top bit, which is a flag, clear. The device's
// messages are at most 1 GiB, so that shortens none that could succeed.
func mlx5Data(sge SGE) mlx5hw.Data {
	return mlx5hw.Data{Addr: sge.Addr, Length: min(sge.Length, math.MaxInt32), Key: sge.LKey}
}

// mlx5Buffers converts a list into scratch, which is long enough.
func mlx5Buffers(scratch []mlx5hw.Data, sgl []SGE) []mlx5hw.Data {
	for i, sge := range sgl {
		scratch[i] = mlx5Data(sge)
	}
	return scratch[:len(sgl)]
}

func (srq *mlx5SRQ) postRecv(wrs []RecvWR) (n int) {
	srq.mu.Lock()
	defer srq.mu.Unlock()
	for ; n < len(wrs) && !srq.ring.Full(); n++ {
		srq.ids[srq.ring.Post(mlx5Buffers(srq.scratch, wrs[n].SGL)...)] = wrs[n].ID
	}
	srq.ring.Ring()
	return n
}

func (srq *mlx5SRQ) complete(counter uint16) (id uint64) {
	srq.mu.Lock()
	defer srq.mu.Unlock()
	srq.ring.Free(counter)
	return srq.ids[srq.ring.Index(counter)]
}
