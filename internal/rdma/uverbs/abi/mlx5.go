package abi

import "structs"

// MLX5AllocContext is struct mlx5_ib_alloc_ucontext_req_v2.
type MLX5AllocContext struct {
	_                   structs.HostLayout `btf:"mlx5_ib_alloc_ucontext_req_v2"`
	TotalNumBfregs      uint32
	NumLowLatencyBfregs uint32
	Flags               uint32
	_                   uint32
	MaxCQEVersion       uint8
	_                   [7]uint8
	LibCaps             uint64
}

// MLX5AllocContextResp is struct mlx5_ib_alloc_ucontext_resp.
type MLX5AllocContextResp struct {
	_            structs.HostLayout `btf:"mlx5_ib_alloc_ucontext_resp"`
	QPTabSize    uint32
	BFRegSize    uint32
	_            [2]uint32
	MaxSQDescSz  uint16
	MaxRQDescSz  uint16
	MaxSendWQEBB uint32
	MaxRecvWR    uint32
	MaxSRQRecvWR uint32
	NumPorts     uint16
	_            [10]uint8
	CQEVersion   uint8
	_            [3]uint8
	_            [3]uint64
}

// MLX5AllocPDResp is struct mlx5_ib_alloc_pd_resp.
type MLX5AllocPDResp struct {
	_   structs.HostLayout `btf:"mlx5_ib_alloc_pd_resp"`
	PDN uint32
}

// MLX5CreateAHResp is struct mlx5_ib_create_ah_resp.
type MLX5CreateAHResp struct {
	_              structs.HostLayout `btf:"mlx5_ib_create_ah_resp"`
	ResponseLength uint32
	DMAC           [6]byte
	_              [6]byte
}

// MLX5CreateCQ is struct mlx5_ib_create_cq.
type MLX5CreateCQ struct {
	_            structs.HostLayout `btf:"mlx5_ib_create_cq"`
	BufAddr      uint64
	DBAddr       uint64
	CQESize      uint32
	_            uint16
	Flags        uint16
	UARPageIndex uint16
	_            [6]uint8
}

// MLX5CreateSRQ is struct mlx5_ib_create_srq.
type MLX5CreateSRQ struct {
	_       structs.HostLayout `btf:"mlx5_ib_create_srq"`
	BufAddr uint64
	DBAddr  uint64
	_       [2]uint32
	UIdx    uint32
	_       uint32
}

// MLX5CreateSRQResp is struct mlx5_ib_create_srq_resp.
type MLX5CreateSRQResp struct {
	_    structs.HostLayout `btf:"mlx5_ib_create_srq_resp"`
	SRQN uint32
	_    uint32
}

// MLX5CreateQP is struct mlx5_ib_create_qp.
type MLX5CreateQP struct {
	_          structs.HostLayout `btf:"mlx5_ib_create_qp"`
	BufAddr    uint64
	DBAddr     uint64
	SQWQECount uint32
	RQWQECount uint32
	RQWQEShift uint32
	Flags      uint32
	UIdx       uint32
	BfregIndex uint32
	_          [2]uint64
}

// MLX5CreateQPResp is struct mlx5_ib_create_qp_resp.
type MLX5CreateQPResp struct {
	_          structs.HostLayout `btf:"mlx5_ib_create_qp_resp"`
	BfregIndex uint32
	_          [7]uint32
	_          uint64
}
