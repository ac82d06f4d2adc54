package abi

import "structs"

// RxeMMInfo is struct mminfo.
type RxeMMInfo struct {
	_      structs.HostLayout `btf:"mminfo"`
	Offset uint64
	Size   uint32
	_      uint32
}

// RxeCreateCQResp is struct rxe_create_cq_resp.
type RxeCreateCQResp struct {
	_  structs.HostLayout `btf:"rxe_create_cq_resp"`
	MI RxeMMInfo
}

// RxeCreateQPResp is struct rxe_create_qp_resp.
type RxeCreateQPResp struct {
	_    structs.HostLayout `btf:"rxe_create_qp_resp"`
	RQMI RxeMMInfo
	SQMI RxeMMInfo
}

// RxeCreateSRQResp is struct rxe_create_srq_resp.
type RxeCreateSRQResp struct {
	_      structs.HostLayout `btf:"rxe_create_srq_resp"`
	MI     RxeMMInfo
	SRQNum uint32
	_      uint32
}

// RxeCreateAHResp is struct rxe_create_ah_resp.
type RxeCreateAHResp struct {
	_     structs.HostLayout `btf:"rxe_create_ah_resp"`
	AHNum uint32
	_     uint32
}

// RxeQueueBuf is struct rxe_queue_buf.
type RxeQueueBuf struct {
	_             structs.HostLayout `btf:"rxe_queue_buf"`
	Log2ElemSize  uint32
	IndexMask     uint32
	_             [30]uint32
	ProducerIndex uint32
	_             [31]uint32
	ConsumerIndex uint32
	_             [31]uint32
}

// RxeSGE is struct rxe_sge.
type RxeSGE struct {
	_      structs.HostLayout `btf:"rxe_sge"`
	Addr   uint64
	Length uint32
	LKey   uint32
}

// RxeDMAInfo is struct rxe_dma_info.
type RxeDMAInfo struct {
	_         structs.HostLayout `btf:"rxe_dma_info"`
	Length    uint32
	Resid     uint32
	CurSGE    uint32
	NumSGE    uint32
	SGEOffset uint32
	_         uint32
}

// RxeRecvWQE is struct rxe_recv_wqe.
type RxeRecvWQE struct {
	_    structs.HostLayout `btf:"rxe_recv_wqe"`
	WRID uint64
	_    uint64
	DMA  RxeDMAInfo
}

// RxeSendWR is struct rxe_send_wr.
type RxeSendWR struct {
	_         structs.HostLayout `btf:"rxe_send_wr"`
	WRID      uint64
	_         uint32
	Opcode    uint32
	SendFlags uint32
	ImmData   [4]byte `btf:"ex.imm_data"`
	WR        [120]byte
}

// RxeRDMA is struct rxe_send_wr.wr.rdma.
type RxeRDMA struct {
	_          structs.HostLayout `btf:"rxe_send_wr.wr.rdma"`
	RemoteAddr uint64
	RKey       uint32
	_          uint32
}

// RxeAtomic is struct rxe_send_wr.wr.atomic.
type RxeAtomic struct {
	_          structs.HostLayout `btf:"rxe_send_wr.wr.atomic"`
	RemoteAddr uint64
	CompareAdd uint64
	Swap       uint64
	RKey       uint32
	_          uint32
}

// RxeBind is struct rxe_send_wr.wr.mw.
type RxeBind struct {
	_      structs.HostLayout `btf:"rxe_send_wr.wr.mw"`
	Addr   uint64
	Length uint64
	MRLKey uint32
	MWRKey uint32
	RKey   uint32
	Access uint32
}

// RxeUD is struct rxe_send_wr.wr.ud.
type RxeUD struct {
	_          structs.HostLayout `btf:"rxe_send_wr.wr.ud"`
	RemoteQPN  uint32
	RemoteQKey uint32
	PkeyIndex  uint16
	_          uint16
	AHNum      uint32
	_          [104]byte
}

// RxeSendWQE is struct rxe_send_wqe.
type RxeSendWQE struct {
	_      structs.HostLayout `btf:"rxe_send_wqe"`
	WR     RxeSendWR
	Status uint32
	State  uint32
	IOVA   uint64
	_      [6]uint32
	DMA    RxeDMAInfo
}
