// Package ibpath decides how two RDMA ports talk to each other: which GID and
// partition a port uses, what it tells its peers, whether a peer is reachable,
// and the parameters of the path to it. It makes no system calls, so the
// kernel's verbs, firmware commands and tests all share the one policy.
//
// Fill a [PortAttr] from the device, call [NewLocal], send [Local.Address] to
// the peer, and program the queue pair from [Local.PathTo].
package ibpath

import (
	"fmt"
	"net/netip"

	"github.com/gouct/gouct/internal/rdma/enum"
	"github.com/gouct/gouct/ucs"
)

// ErrPortDown matches the error for a port that cannot carry traffic now.
var ErrPortDown = fmt.Errorf("%w: port is not active", ucs.ErrDevice)

// LinkLayer is the kind of network that a port is on. The values are the
// kernel's.
type LinkLayer uint8

// The link layers.
const (
	InfiniBand LinkLayer = 1
	Ethernet   LinkLayer = 2
)

func (l LinkLayer) String() string {
	return enum.Name(l, "link layer", "", "InfiniBand", "Ethernet")
}

// PortState is the logical state of a port. The values are InfiniBand's.
type PortState uint8

// The port states.
const (
	PortDown PortState = iota + 1
	PortInit
	PortArmed
	PortActive
	PortActiveDefer
)

func (s PortState) String() string {
	return enum.Name(s, "state", "", "down", "initializing", "armed", "active", "active (deferred)")
}

// MTU is the largest payload of one packet, in InfiniBand's encoding.
type MTU uint8

// The MTUs.
const (
	MTU256 MTU = iota + 1
	MTU512
	MTU1024
	MTU2048
	MTU4096
)

// Bytes returns the MTU in bytes.
func (m MTU) Bytes() int { return 128 << m }

// Valid reports whether m is one of the five MTUs.
func (m MTU) Valid() bool { return m >= MTU256 && m <= MTU4096 }

func (m MTU) String() string {
	return enum.Name(m, "MTU code", "", "256", "512", "1024", "2048", "4096")
}

// PortAttr describes one port of a device.
type PortAttr struct {
	Num         uint8 // ports count from 1
	State       PortState
	Link        LinkLayer
	ActiveMTU   MTU
	MaxMTU      MTU
	MaxMessage  uint32  // bytes in one message
	LID         uint16  // InfiniBand only
	LMC         uint8   // the port answers to 2^LMC LIDs
	GRHRequired bool    // every packet needs a global route header
	Gbps        float64 // the link's data rate; 0 if unknown
	NUMANode    int     // of the device; -1 if unknown
	// TrafficClass is the one that an administrator has set for RoCE, if
	// HasTrafficClass.
	TrafficClass    uint8
	HasTrafficClass bool

	GIDs  []GIDEntry // the entries in use, by ascending index
	Pkeys []uint16   // the partition table, by index; unused entries are 0
	// IPoIB has the addresses of an InfiniBand port's network interfaces.
	IPoIB []netip.Prefix
}

// Check returns an error that matches [ErrPortDown], with the remedy, unless
// the port is active.
func (p *PortAttr) Check() error {
	remedy := "check the cable and the switch port"
	switch {
	case p.State == PortActive || p.State == PortActiveDefer:
		return nil
	case p.Link == Ethernet:
		remedy = "bring its network interface up (ip link set NAME up) and check the cable"
	case p.State == PortInit || p.State == PortArmed:
		remedy = "start a subnet manager, such as opensm, on the fabric"
	}
	return fmt.Errorf("%w: port %d is %v; %s", ErrPortDown, p.Num, p.State, remedy)
}

// The top bit of a partition key marks full membership; the rest names the
// partition.
const pkeyFullMember = 0x8000

func partition(pkey uint16) uint16 { return pkey &^ pkeyFullMember }

// choosePkey finds the wanted partition, or any if want is 0. It prefers full
// membership, since two limited members cannot talk.
func (p *PortAttr) choosePkey(want uint16) (index uint16, err error) {
	best := -1
	for i, pkey := range p.Pkeys {
		if partition(pkey) == 0 || want != 0 && partition(pkey) != partition(want) {
			continue
		}
		if pkey&pkeyFullMember != 0 {
			return uint16(i), nil
		}
		if best < 0 {
			best = i
		}
	}
	switch {
	case best >= 0:
		return uint16(best), nil
	case want != 0:
		return 0, fmt.Errorf("%w: port %d is not in partition %#04x; have the subnet manager add it, or leave Pkey 0", ucs.ErrInvalid, p.Num, want)
	}
	return 0, fmt.Errorf("%w: port %d is in no partition; check the subnet manager's partition settings", ucs.ErrDevice, p.Num)
}
