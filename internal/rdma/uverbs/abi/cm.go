package abi

import "structs"

// CMCmdHdr is struct rdma_ucm_cmd_hdr.
type CMCmdHdr struct {
	_   structs.HostLayout `btf:"rdma_ucm_cmd_hdr"`
	Cmd uint32
	In  uint16
	Out uint16
}

// CMCreateID is struct rdma_ucm_create_id.
type CMCreateID struct {
	_        structs.HostLayout `btf:"rdma_ucm_create_id"`
	UID      uint64
	Response uint64
	PS       uint16
	QPType   uint8
	_        [5]uint8
}

// CMCreateIDResp is struct rdma_ucm_create_id_resp.
type CMCreateIDResp struct {
	_  structs.HostLayout `btf:"rdma_ucm_create_id_resp"`
	ID uint32
}

// CMBind is struct rdma_ucm_bind.
type CMBind struct {
	_        structs.HostLayout `btf:"rdma_ucm_bind"`
	ID       uint32
	AddrSize uint16
	_        uint16
	Addr     [128]byte
}

// CMResolveAddr is struct rdma_ucm_resolve_addr.
type CMResolveAddr struct {
	_         structs.HostLayout `btf:"rdma_ucm_resolve_addr"`
	ID        uint32
	TimeoutMs uint32
	SrcSize   uint16
	DstSize   uint16
	_         uint32
	SrcAddr   [128]byte
	DstAddr   [128]byte
}

// CMResolveRoute is struct rdma_ucm_resolve_route.
type CMResolveRoute struct {
	_         structs.HostLayout `btf:"rdma_ucm_resolve_route"`
	ID        uint32
	TimeoutMs uint32
}

// CMQuery is struct rdma_ucm_query.
type CMQuery struct {
	_        structs.HostLayout `btf:"rdma_ucm_query"`
	Response uint64
	ID       uint32
	Option   uint32
}

// CMQueryAddrResp is struct rdma_ucm_query_addr_resp.
type CMQueryAddrResp struct {
	_          structs.HostLayout `btf:"rdma_ucm_query_addr_resp"`
	NodeGUID   [8]byte
	PortNum    uint8
	_          uint8
	Pkey       uint16
	SrcSize    uint16
	DstSize    uint16
	SrcAddr    [128]byte
	DstAddr    [128]byte
	IbdevIndex uint32
	_          uint32
}

// CMConnParam is struct rdma_ucm_conn_param.
type CMConnParam struct {
	_                  structs.HostLayout `btf:"rdma_ucm_conn_param"`
	QPNum              uint32
	QKey               uint32
	PrivateData        [256]byte
	PrivateDataLen     uint8
	SRQ                uint8
	ResponderResources uint8
	InitiatorDepth     uint8
	FlowControl        uint8
	RetryCount         uint8
	RNRRetryCount      uint8
	Valid              uint8
}

// CMConnect is struct rdma_ucm_connect.
type CMConnect struct {
	_         structs.HostLayout `btf:"rdma_ucm_connect"`
	ConnParam CMConnParam
	ID        uint32
	_         [3]uint32
}

// CMListen is struct rdma_ucm_listen.
type CMListen struct {
	_       structs.HostLayout `btf:"rdma_ucm_listen"`
	ID      uint32
	Backlog uint32
}

// CMAccept is struct rdma_ucm_accept.
type CMAccept struct {
	_         structs.HostLayout `btf:"rdma_ucm_accept"`
	UID       uint64
	ConnParam CMConnParam
	ID        uint32
	_         [3]uint32
}

// CMReject is struct rdma_ucm_reject.
type CMReject struct {
	_              structs.HostLayout `btf:"rdma_ucm_reject"`
	ID             uint32
	PrivateDataLen uint8
	Reason         uint8
	_              [2]uint8
	PrivateData    [256]byte
}

// CMDisconnect is struct rdma_ucm_disconnect.
type CMDisconnect struct {
	_  structs.HostLayout `btf:"rdma_ucm_disconnect"`
	ID uint32
}

// CMInitQPAttr is struct rdma_ucm_init_qp_attr.
type CMInitQPAttr struct {
	_        structs.HostLayout `btf:"rdma_ucm_init_qp_attr"`
	Response uint64
	ID       uint32
	QPState  uint32
}

// CMGetEvent is struct rdma_ucm_get_event.
type CMGetEvent struct {
	_        structs.HostLayout `btf:"rdma_ucm_get_event"`
	Response uint64
}

// CMEventResp is struct rdma_ucm_event_resp.
type CMEventResp struct {
	_      structs.HostLayout `btf:"rdma_ucm_event_resp"`
	UID    uint64
	ID     uint32
	Event  uint32
	Status int32
	Conn   CMConnParam `btf:"param.conn"`
	_      [44]byte
}

// CMSetOption is struct rdma_ucm_set_option.
type CMSetOption struct {
	_       structs.HostLayout `btf:"rdma_ucm_set_option"`
	Optval  uint64
	ID      uint32
	Level   uint32
	Optname uint32
	Optlen  uint32
}

// CMMigrateID is struct rdma_ucm_migrate_id.
type CMMigrateID struct {
	_        structs.HostLayout `btf:"rdma_ucm_migrate_id"`
	Response uint64
	ID       uint32
	FD       uint32
}

// CMMigrateResp is struct rdma_ucm_migrate_resp.
type CMMigrateResp struct {
	_              structs.HostLayout `btf:"rdma_ucm_migrate_resp"`
	EventsReported uint32
}

// PathRecData is struct ib_path_rec_data.
type PathRecData struct {
	_       structs.HostLayout `btf:"ib_path_rec_data"`
	Flags   uint32
	_       uint32
	PathRec [64]byte
}

// CMQueryPathResp is struct rdma_ucm_query_path_resp, which PathRecData follow.
type CMQueryPathResp struct {
	_        structs.HostLayout `btf:"rdma_ucm_query_path_resp"`
	NumPaths uint32
	_        uint32
}

// CMDestroyID is struct rdma_ucm_destroy_id.
type CMDestroyID struct {
	_        structs.HostLayout `btf:"rdma_ucm_destroy_id"`
	Response uint64
	ID       uint32
	_        uint32
}

// CMDestroyIDResp is struct rdma_ucm_destroy_id_resp.
type CMDestroyIDResp struct {
	_              structs.HostLayout `btf:"rdma_ucm_destroy_id_resp"`
	EventsReported uint32
}
