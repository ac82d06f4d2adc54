package mlx5hw

import (
	"encoding/binary"

	"github.com/gouct/gouct/internal/rdma/ibpath"
)

// A Destination is where a datagram goes.
type Destination struct {
	QPN, QKey uint32
	RoCE      bool
	Rate, SL  uint8
	PathBits  uint8
	// LID is the destination's, or on RoCE the UDP source port.
	LID uint16

	// Compact leaves out all that follows. It needs a device that has compact
	// address vectors, and an InfiniBand route without a GRH.
	Compact bool
	// GRH asks for a global route header on InfiniBand.
	GRH                              bool
	MAC                              [6]byte
	TrafficClass, HopLimit, GIDIndex uint8
	FlowLabel                        uint32
	GID                              [16]byte
}

// DestinationOf returns the full form of a route from a GID of the given type,
// without its QPN, QKey and Rate. mac is the next hop on RoCE.
func DestinationOf(route ibpath.Route, gid ibpath.GIDType, mac [6]byte) Destination {
	d := Destination{RoCE: gid != ibpath.GIDInfiniBand, SL: route.SL, MAC: mac}
	switch gid {
	case ibpath.GIDInfiniBand:
		d.LID, d.PathBits, d.GRH = route.DLID, route.SrcPathBits&0x7f, route.Global
	case ibpath.GIDRoCEv2:
		d.LID = route.UDPSourcePort()
	}
	if route.Global {
		d.TrafficClass, d.HopLimit, d.GIDIndex = route.TrafficClass, route.HopLimit, route.SGIDIndex
		d.FlowLabel, d.GID = route.FlowLabel, route.DGID
	}
	return d
}

// An AddressVector is a Destination in the device's format.
type AddressVector [3]Segment

const (
	extendedAddress = 1 << 31 // in the word of the QPN
	grhPresent      = 1 << 30 // in the word of the flow label
)

// Encode returns the address vector.
func (d Destination) Encode() (av AddressVector) {
	var b [len(av) * SegmentSize]byte
	qpn, sl := d.QPN&0xffffff, d.SL&0xf
	if d.RoCE {
		sl = sl << 1 & 0xf
	}
	if !d.Compact {
		qpn |= extendedAddress
		route := uint32(d.GIDIndex)<<20 | d.FlowLabel&0xfffff
		if d.GRH {
			route |= grhPresent
		}
		copy(b[20:], d.MAC[:])
		b[26], b[27] = d.TrafficClass, d.HopLimit
		binary.BigEndian.PutUint32(b[28:], route)
		copy(b[32:], d.GID[:])
	}
	binary.BigEndian.PutUint32(b[0:], d.QKey)
	binary.BigEndian.PutUint32(b[8:], qpn)
	b[12], b[13] = d.Rate<<4|sl, d.PathBits
	binary.BigEndian.PutUint16(b[14:], d.LID)
	for i := range av {
		av[i].setBytes(b[i*SegmentSize:])
	}
	return av
}

// Compact reports whether only the first segment is in use.
func (av *AddressVector) Compact() bool { return av[0].bytes()[8]&(extendedAddress>>24) == 0 }

// SetTarget sets the QP and key that the vector names.
func (av *AddressVector) SetTarget(qpn, qkey uint32) {
	b := av[0].bytes()
	binary.BigEndian.PutUint32(b[0:], qkey)
	binary.BigEndian.PutUint32(b[8:], uint32(b[8])<<24|qpn&0xffffff)
}

// SetDCTarget sets the DC target that the vector names, and its access key.
func (av *AddressVector) SetDCTarget(number uint32, key uint64) {
	av.SetTarget(number, 0)
	binary.BigEndian.PutUint64(av[0].bytes()[:], key)
}

// Address appends the address vector of a datagram or of a DC request.
func (w *WQE) Address(av *AddressVector) {
	*w.add() = av[0]
	if !av.Compact() {
		*w.add() = av[1]
		*w.add() = av[2]
	}
}
