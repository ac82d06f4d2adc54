package wire

import (
	"bytes"

	"github.com/gouct/gouct/internal/rdma/ibpath"
)

// The flags of an RDMA port's address (uct/ib/base/ib_device.h).
const (
	hasGIDIndex, hasMTU, hasPkey, onEthernet = 1, 2, 4, 8

	roceIPv6, roceVersionShift, roceV2       = 16, 5, 2
	hasSubnet16, hasSubnet64, hasInterfaceID = 16, 32, 64

	defaultPkey = 0xffff
)

var linkLocal, siteLocal = [8]byte{0xfe, 0x80}, [8]byte{0xfe, 0xc0}

// RDMAPort encodes the address of a device of an RC transport.
func RDMAPort(a ibpath.Address) []byte {
	b := []byte{hasMTU}
	if a.Type == ibpath.GIDInfiniBand {
		b = le.AppendUint16(b, a.LID)
		if a.GRHRequired {
			b[0] |= hasInterfaceID
			b = append(b, a.GID[8:]...)
		}
		if !bytes.Equal(a.GID[:8], linkLocal[:]) {
			b[0] |= hasSubnet64
			b = append(b, a.GID[:8]...)
		}
	} else {
		b[0] |= onEthernet | flagIf(!a.GID.IP().Is4(), roceIPv6) | flagIf(a.Type == ibpath.GIDRoCEv2, roceV2<<roceVersionShift)
		b = append(b, a.GID[:]...)
	}
	b = append(b, uint8(a.MTU))
	if a.Pkey != defaultPkey {
		b[0] |= hasPkey
		b = le.AppendUint16(b, a.Pkey)
	}
	return b
}

// ParseRDMAPort decodes what RDMAPort returns. UCX does not send its read depth,
// which is left 0.
func ParseRDMAPort(b []byte) (ibpath.Address, error) {
	r := Reader{Rest: b}
	a := ibpath.Address{MTU: ibpath.MTU4096, Pkey: defaultPkey}
	flags := r.Uint8()
	if flags&onEthernet != 0 {
		a.Type = ibpath.GIDRoCEv1
		if flags>>roceVersionShift == roceV2 {
			a.Type = ibpath.GIDRoCEv2
		}
		copy(a.GID[:], r.Bytes(16))
	} else {
		a.LID = r.Uint16()
		if flags&hasInterfaceID != 0 {
			a.GRHRequired = true
			copy(a.GID[8:], r.Bytes(8))
		}
		switch {
		case flags&hasSubnet16 != 0:
			copy(a.GID[:], siteLocal[:])
			copy(a.GID[6:], r.Bytes(2))
		case flags&hasSubnet64 != 0:
			copy(a.GID[:], r.Bytes(8))
		default:
			copy(a.GID[:], linkLocal[:])
		}
	}
	if flags&hasMTU != 0 {
		a.MTU = ibpath.MTU(r.Uint8())
	}
	if flags&hasGIDIndex != 0 {
		r.Uint8()
	}
	if flags&hasPkey != 0 {
		a.Pkey = r.Uint16()
	}
	if r.Short || !a.MTU.Valid() {
		return ibpath.Address{}, Malformed("RDMA port address %x", b)
	}
	return a, nil
}

// RCInterface returns the address of an RC interface. That of rc_mlx5 says that
// it has no tag offload.
func RCInterface(t Transport) []byte {
	if t == RCMlx5 {
		return []byte{0}
	}
	return nil
}

// RCEndpoint encodes the address of a queue pair (uct/ib/mlx5/rc/rc_mlx5.h,
// uct/ib/rc/verbs/rc_verbs.h). The zeros decline tag offload and atomics.
func RCEndpoint(t Transport, qpn uint32) []byte {
	if t == RCMlx5 {
		return le.AppendUint64(nil, uint64(qpn))[:7]
	}
	return le.AppendUint32(nil, qpn<<8)
}

// ParseRCEndpoint returns the number of a peer's queue pair.
func ParseRCEndpoint(t Transport, b []byte) (uint32, error) {
	switch {
	case len(b) < 4:
		return 0, Malformed("queue pair address %x", b)
	case t == RCMlx5:
		return le.Uint32(b) & 0xffffff, nil
	}
	return le.Uint32(b) >> 8, nil
}
