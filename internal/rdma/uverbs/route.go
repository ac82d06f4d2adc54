package uverbs

import (
	"github.com/gouct/gouct/internal/rdma/ibpath"
	"github.com/gouct/gouct/internal/rdma/uverbs/abi"
)

// The kernel has two encodings of a route: one for address handles and the
// connection manager, one for queue pairs.

// AHAttr encodes a route for an address handle.
func AHAttr(r *ibpath.Route) abi.AHAttr {
	return abi.AHAttr{
		GRH:  abi.GlobalRoute{DGID: r.DGID, FlowLabel: r.FlowLabel, SGIDIndex: r.SGIDIndex, HopLimit: r.HopLimit, TrafficClass: r.TrafficClass},
		DLID: r.DLID, SL: r.SL, SrcPathBits: r.SrcPathBits, StaticRate: r.StaticRate, IsGlobal: Flag(r.Global), PortNum: r.Port,
	}
}

// RouteOfAH is the inverse of [AHAttr].
func RouteOfAH(a *abi.AHAttr) ibpath.Route {
	return ibpath.Route{
		Port: a.PortNum, DLID: a.DLID, SL: a.SL, SrcPathBits: a.SrcPathBits, StaticRate: a.StaticRate, Global: a.IsGlobal != 0,
		DGID: a.GRH.DGID, SGIDIndex: a.GRH.SGIDIndex, HopLimit: a.GRH.HopLimit, TrafficClass: a.GRH.TrafficClass, FlowLabel: a.GRH.FlowLabel,
	}
}

// QPDest encodes a route for a queue pair.
func QPDest(r *ibpath.Route) abi.QPDest {
	return abi.QPDest{
		DGID: r.DGID, FlowLabel: r.FlowLabel, SGIDIndex: r.SGIDIndex, HopLimit: r.HopLimit, TrafficClass: r.TrafficClass,
		DLID: r.DLID, SL: r.SL, SrcPathBits: r.SrcPathBits, StaticRate: r.StaticRate, IsGlobal: Flag(r.Global), PortNum: r.Port,
	}
}

// RouteOfQP is the inverse of [QPDest].
func RouteOfQP(d *abi.QPDest) ibpath.Route {
	return ibpath.Route{
		Port: d.PortNum, DLID: d.DLID, SL: d.SL, SrcPathBits: d.SrcPathBits, StaticRate: d.StaticRate, Global: d.IsGlobal != 0,
		DGID: d.DGID, SGIDIndex: d.SGIDIndex, HopLimit: d.HopLimit, TrafficClass: d.TrafficClass, FlowLabel: d.FlowLabel,
	}
}

// Flag returns a boolean as the kernel's structures hold it.
func Flag(b bool) uint8 {
	if b {
		return 1
	}
	return 0
}
