package abi

import "structs"

// IoctlHdr is struct ib_uverbs_ioctl_hdr.
type IoctlHdr struct {
	_        structs.HostLayout `btf:"ib_uverbs_ioctl_hdr"`
	Length   uint16
	ObjectID uint16
	MethodID uint16
	NumAttrs uint16
	_        uint64
	DriverID uint32
	_        uint32
}

// Attr is struct ib_uverbs_attr.
type Attr struct {
	_      structs.HostLayout `btf:"ib_uverbs_attr"`
	AttrID uint16
	Len    uint16
	Flags  uint16
	_      uint16
	Data   uint64
}

// QueryDeviceResp is struct ib_uverbs_query_device_resp.
type QueryDeviceResp struct {
	_               structs.HostLayout `btf:"ib_uverbs_query_device_resp"`
	FWVer           uint64
	NodeGUID        [8]byte
	SysImageGUID    [8]byte
	MaxMRSize       uint64
	PageSizeCap     uint64
	VendorID        uint32
	VendorPartID    uint32
	HWVer           uint32
	MaxQP           uint32
	MaxQPWR         uint32
	DeviceCapFlags  uint32
	MaxSGE          uint32
	MaxSGERd        uint32
	MaxCQ           uint32
	MaxCQE          uint32
	MaxMR           uint32
	MaxPD           uint32
	MaxQPRdAtom     uint32
	_               uint32
	MaxResRdAtom    uint32
	MaxQPInitRdAtom uint32
	_               uint32
	AtomicCap       uint32
	_               [8]uint32
	MaxAH           uint32
	_               [2]uint32
	MaxSRQ          uint32
	MaxSRQWR        uint32
	MaxSRQSGE       uint32
	MaxPkeys        uint16
	LocalCAAckDelay uint8
	PhysPortCnt     uint8
	_               [4]uint8
}

// ExQueryDevice is struct ib_uverbs_ex_query_device.
type ExQueryDevice struct {
	_        structs.HostLayout `btf:"ib_uverbs_ex_query_device"`
	CompMask uint32
	_        uint32
}

// ExQueryDeviceResp is struct ib_uverbs_ex_query_device_resp.
type ExQueryDeviceResp struct {
	_                structs.HostLayout `btf:"ib_uverbs_ex_query_device_resp"`
	Base             QueryDeviceResp
	CompMask         uint32
	ResponseLength   uint32
	ODPGeneralCaps   uint64 `btf:"odp_caps.general_caps"`
	ODPRCCaps        uint32 `btf:"odp_caps.per_transport_caps.rc_odp_caps"`
	_                [20]byte
	HCACoreClock     uint64
	DeviceCapFlagsEx uint64
	_                [56]byte
	MaxDMSize        uint64
	_                [8]byte
}

// QueryPortResp is struct ib_uverbs_query_port_resp.
type QueryPortResp struct {
	_            structs.HostLayout `btf:"ib_uverbs_query_port_resp"`
	PortCapFlags uint32
	MaxMsgSz     uint32
	_            uint32
	_            uint32
	GIDTblLen    uint32
	PkeyTblLen   uint16
	LID          uint16
	SMLID        uint16
	State        uint8
	MaxMTU       uint8
	ActiveMTU    uint8
	LMC          uint8
	_            [4]uint8
	ActiveWidth  uint8
	ActiveSpeed  uint8
	PhysState    uint8
	LinkLayer    uint8
	Flags        uint8
	_            uint8
}

// QueryPortRespEx is struct ib_uverbs_query_port_resp_ex.
type QueryPortRespEx struct {
	_             structs.HostLayout `btf:"ib_uverbs_query_port_resp_ex"`
	LegacyResp    QueryPortResp
	_             uint32
	ActiveSpeedEx uint32
}

// GIDEntry is struct ib_uverbs_gid_entry.
type GIDEntry struct {
	_             structs.HostLayout `btf:"ib_uverbs_gid_entry"`
	GID           [16]byte
	GIDIndex      uint32
	PortNum       uint32
	GIDType       uint32
	NetdevIfindex uint32
}

// AsyncEventDesc is struct ib_uverbs_async_event_desc.
type AsyncEventDesc struct {
	_         structs.HostLayout `btf:"ib_uverbs_async_event_desc"`
	Element   uint64
	EventType uint32
	_         uint32
}

// CompEventDesc is struct ib_uverbs_comp_event_desc.
type CompEventDesc struct {
	_        structs.HostLayout `btf:"ib_uverbs_comp_event_desc"`
	CQHandle uint64
}

// AllocPD is struct ib_uverbs_alloc_pd.
type AllocPD struct {
	_ structs.HostLayout `btf:"ib_uverbs_alloc_pd"`
	_ uint64
}

// AllocPDResp is struct ib_uverbs_alloc_pd_resp.
type AllocPDResp struct {
	_        structs.HostLayout `btf:"ib_uverbs_alloc_pd_resp"`
	PDHandle uint32
}

// OpenXRCD is struct ib_uverbs_open_xrcd.
type OpenXRCD struct {
	_      structs.HostLayout `btf:"ib_uverbs_open_xrcd"`
	_      uint64
	FD     int32
	Oflags uint32
}

// OpenXRCDResp is struct ib_uverbs_open_xrcd_resp.
type OpenXRCDResp struct {
	_          structs.HostLayout `btf:"ib_uverbs_open_xrcd_resp"`
	XRCDHandle uint32
}

// RegMR is struct ib_uverbs_reg_mr.
type RegMR struct {
	_           structs.HostLayout `btf:"ib_uverbs_reg_mr"`
	_           uint64
	Start       uint64
	Length      uint64
	HCAVA       uint64
	PDHandle    uint32
	AccessFlags uint32
}

// RegMRResp is struct ib_uverbs_reg_mr_resp.
type RegMRResp struct {
	_        structs.HostLayout `btf:"ib_uverbs_reg_mr_resp"`
	MRHandle uint32
	LKey     uint32
	RKey     uint32
}

// AllocMW is struct ib_uverbs_alloc_mw.
type AllocMW struct {
	_        structs.HostLayout `btf:"ib_uverbs_alloc_mw"`
	_        uint64
	PDHandle uint32
	MWType   uint8
	_        [3]uint8
}

// AllocMWResp is struct ib_uverbs_alloc_mw_resp.
type AllocMWResp struct {
	_        structs.HostLayout `btf:"ib_uverbs_alloc_mw_resp"`
	MWHandle uint32
	RKey     uint32
}

// SGE is struct ib_sge.
type SGE struct {
	_      structs.HostLayout `btf:"ib_sge"`
	Addr   uint64
	Length uint32
	LKey   uint32
}

// GlobalRoute is struct ib_uverbs_global_route.
type GlobalRoute struct {
	_            structs.HostLayout `btf:"ib_uverbs_global_route"`
	DGID         [16]byte
	FlowLabel    uint32
	SGIDIndex    uint8
	HopLimit     uint8
	TrafficClass uint8
	_            uint8
}

// AHAttr is struct ib_uverbs_ah_attr.
type AHAttr struct {
	_           structs.HostLayout `btf:"ib_uverbs_ah_attr"`
	GRH         GlobalRoute
	DLID        uint16
	SL          uint8
	SrcPathBits uint8
	StaticRate  uint8
	IsGlobal    uint8
	PortNum     uint8
	_           uint8
}

// CreateAH is struct ib_uverbs_create_ah.
type CreateAH struct {
	_          structs.HostLayout `btf:"ib_uverbs_create_ah"`
	_          uint64
	UserHandle uint64
	PDHandle   uint32
	_          uint32
	Attr       AHAttr
}

// CreateAHResp is struct ib_uverbs_create_ah_resp.
type CreateAHResp struct {
	_        structs.HostLayout `btf:"ib_uverbs_create_ah_resp"`
	AHHandle uint32
}
