package ibpath

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"github.com/gouct/gouct/ucs"
)

// Options overrides the choices made for a port. The zero value is right for
// most fabrics.
type Options struct {
	// GID selects the source address by table index ("3"), IP address
	// ("10.0.0.1") or network interface ("eth0"). Among the entries selected,
	// or all if it is empty, a routable RoCE v2 address wins and link-local
	// ones come last.
	GID string
	// Pkey selects a partition. 0 takes the first of which the port is a full
	// member.
	Pkey uint16
	// MTU caps the path MTU. 0 takes the port's.
	MTU MTU
	// ReadDepth caps the reads and atomics in flight. 0 takes the device's limit.
	ReadDepth uint8
	// SL is the service level, 0 to 15 on InfiniBand and 0 to 7 on RoCE.
	SL uint8
	// TrafficClass is the IP header's DSCP and ECN byte, or the GRH's class. On
	// RoCE v2, 0 takes the class that an administrator has set for the port, or
	// else [DefaultTrafficClass]. For DSCP 0, give 2, which sets only an ECN bit.
	TrafficClass uint8
	// HopLimit bounds the routers crossed. 0 means 255. On RoCE, Linux puts the
	// IP route's limit in its place.
	HopLimit uint8
	// AckTimeout is how long a packet may go unacknowledged before it is sent
	// again, rounded up to 4.096 µs times a power of two. 0 means about 1 s.
	AckTimeout time.Duration
	// Retries is how often a packet is sent again before the connection fails,
	// at most 7. 0 means 7, and a negative number none.
	Retries int
	// RNRDelay is how long a sender is told to wait when no receive is posted,
	// at most 655 ms. 0 means 0.64 ms.
	RNRDelay time.Duration
	// RNRRetries is how often a sender waits so, at most 6. 0 means without
	// limit, and a negative number never.
	RNRRetries int
}

// DefaultRNRDelay is what an [Options.RNRDelay] of 0 stands for.
const DefaultRNRDelay = 640 * time.Microsecond

// DefaultTrafficClass is DSCP 26 with ECN, which RoCE fabrics usually map to their
// lossless queue.
const DefaultTrafficClass = 106

const (
	defaultAckTimeout = time.Second
	maxRetries        = 7 // as an RNR count it means "without limit"
)

func (o *Options) validate(link LinkLayer) error {
	maxSL := uint8(15)
	if link == Ethernet {
		maxSL = 7
	}
	switch {
	case o.MTU != 0 && !o.MTU.Valid():
		return fmt.Errorf("option MTU: unknown %v; use one of the MTU constants", o.MTU)
	case o.SL > maxSL:
		return fmt.Errorf("option SL is %d; the most on %v is %d", o.SL, link, maxSL)
	case o.AckTimeout < 0 || o.AckTimeout > maxAckTimeout.Duration():
		return fmt.Errorf("option AckTimeout is %v; the range is 0 to %v", o.AckTimeout, maxAckTimeout.Duration())
	case o.Retries > maxRetries:
		return fmt.Errorf("option Retries is %d; the most is %d", o.Retries, maxRetries)
	case o.RNRDelay < 0 || o.RNRDelay > longestRNRTimer.Duration():
		return fmt.Errorf("option RNRDelay is %v; the range is 0 to %v", o.RNRDelay, longestRNRTimer.Duration())
	case o.RNRRetries >= maxRetries:
		return fmt.Errorf("option RNRRetries is %d; the most is %d, and 0 means without limit", o.RNRRetries, maxRetries-1)
	}
	return nil
}

func retryCount(option int) uint8 { return uint8(max(cmp.Or(option, maxRetries), 0)) }

// Local is a port with its source address and partition chosen.
type Local struct {
	Port      uint8
	GID       GIDEntry
	PkeyIndex uint16
	Address   Address // to be sent to peers

	opts Options
}

// NewLocal makes the choices for an active port. readDepth is the smaller of
// the device's limits, as requester and as responder, on reads and atomics in
// flight on one queue pair.
func NewLocal(port *PortAttr, readDepth int, opts Options) (*Local, error) {
	if err := opts.validate(port.Link); err != nil {
		return nil, fmt.Errorf("%w: %w", ucs.ErrInvalid, err)
	}
	if err := port.Check(); err != nil {
		return nil, err
	}
	gid, err := port.ChooseGID(opts.GID)
	if err != nil {
		return nil, err
	}
	pkeyIndex, err := port.choosePkey(opts.Pkey)
	if err != nil {
		return nil, err
	}
	if gid.Type == GIDRoCEv2 && opts.TrafficClass == 0 {
		opts.TrafficClass = DefaultTrafficClass
		if port.HasTrafficClass {
			opts.TrafficClass = port.TrafficClass
		}
	}
	l := &Local{Port: port.Num, GID: gid, PkeyIndex: pkeyIndex, opts: opts, Address: Address{
		Type:        gid.Type,
		GID:         gid.GID,
		Pkey:        port.Pkeys[pkeyIndex],
		MTU:         min(port.ActiveMTU, cmp.Or(opts.MTU, MTU4096)),
		ReadDepth:   uint8(min(readDepth, int(cmp.Or(opts.ReadDepth, 255)))),
		GRHRequired: port.GRHRequired,
	}}
	if port.Link == InfiniBand {
		l.Address.LID = port.LID
	}
	if err := l.Address.validate(); err != nil {
		return nil, fmt.Errorf("port %d: %w", port.Num, err)
	}
	return l, nil
}

// Refresh returns l as the port stands now. The address stays the same, but it and
// the partition may have moved in their tables. If the port no longer has them,
// the error matches [ucs.ErrDeviceChanged].
func (l *Local) Refresh(port *PortAttr) (*Local, error) {
	if err := port.Check(); err != nil {
		return nil, err
	}
	// An address may be on several interfaces, and then ours is the one to keep.
	same := func(e GIDEntry) bool { return e.usable() && e.GID == l.GID.GID && e.Type == l.GID.Type }
	gid := slices.IndexFunc(port.GIDs, func(e GIDEntry) bool { return same(e) && e.Netdev == l.GID.Netdev })
	if gid < 0 {
		gid = slices.IndexFunc(port.GIDs, same)
	}
	pkey := slices.Index(port.Pkeys, l.Address.Pkey)
	var change string
	switch {
	case gid < 0:
		change = fmt.Sprintf("no longer has the address %v", l.GID.GID)
	case pkey < 0:
		change = fmt.Sprintf("has left partition %#04x", l.Address.Pkey)
	case port.Link == InfiniBand && port.LID != l.Address.LID:
		change = fmt.Sprintf("has LID %d in place of %d", port.LID, l.Address.LID)
	case port.ActiveMTU < l.Address.MTU:
		change = fmt.Sprintf("has an MTU of %v in place of %v", port.ActiveMTU, l.Address.MTU)
	default:
		now := *l
		now.GID, now.PkeyIndex = port.GIDs[gid], uint16(pkey)
		return &now, nil
	}
	return nil, fmt.Errorf("%w: port %d %s", ucs.ErrDeviceChanged, l.Port, change)
}

// Outdone returns an error that matches [ucs.ErrDeviceChanged] if the port has
// gained an address of a better kind than l's, such as a routable one where it had
// only a link-local one.
func (l *Local) Outdone(port *PortAttr) error {
	if best, err := port.ChooseGID(l.opts.GID); err == nil && best.penalty() < l.GID.penalty() {
		return fmt.Errorf("%w: port %d has gained the address %v, which reaches more than %v", ucs.ErrDeviceChanged, l.Port, best.GID, l.GID.GID)
	}
	return nil
}

// Alternatives returns the port's IP addresses that l's options allow, l's own first.
func (l *Local) Alternatives(port *PortAttr) []GIDEntry {
	if l.GID.Type == GIDInfiniBand {
		return nil
	}
	entries := []GIDEntry{l.GID}
	for _, e := range port.GIDs {
		if e.usable() && e.Type == l.GID.Type && e.GID != l.GID.GID && e.matches(strings.TrimSpace(l.opts.GID)) {
			entries = append(entries, e)
		}
	}
	return entries
}

func (l *Local) String() string {
	return fmt.Sprintf("port %d, %v, pkey %#04x, MTU %v", l.Port, l.GID, l.Address.Pkey, l.Address.MTU)
}

// Route is how packets get to one remote port: an address vector.
type Route struct {
	Port        uint8
	DLID        uint16 // InfiniBand only
	SL          uint8
	SrcPathBits uint8
	StaticRate  uint8 // 0 is the port's rate

	// Global adds a GRH, or on RoCE an IP header, with the fields below.
	Global       bool
	DGID         GID
	SGIDIndex    uint8
	HopLimit     uint8
	TrafficClass uint8
	FlowLabel    uint32 // 20 bits
}

// UDPSourcePort returns the RoCE v2 source port, derived from the flow label as
// Linux does. Switches hash it to spread connections over their links.
func (r *Route) UDPSourcePort() uint16 {
	return 0xc000 | uint16(r.FlowLabel&0x3fff^r.FlowLabel>>14&0x3f)
}

// Path is everything that a connected queue pair needs to know of the network.
// The fields hold the values that hardware takes.
type Path struct {
	Route
	MTU        MTU
	PkeyIndex  uint16
	ReadDepth  uint8 // as requester and as responder
	AckTimeout AckTimeout
	Retries    uint8
	RNRTimer   RNRTimer
	RNRRetries uint8 // 7 means without limit
}

// InRange reports whether the path's codes fit their fields in hardware, which
// would cut a larger one short without a word.
func (p *Path) InRange() bool {
	return p.MTU.Valid() && p.SL <= 15 && p.FlowLabel < 1<<20 && p.AckTimeout <= maxAckTimeout && p.RNRTimer <= 31 &&
		p.Retries <= maxRetries && p.RNRRetries <= maxRetries
}

// PathTo returns the path to a remote port, or why there is none. Both ends
// arrive at the same MTU and read depth. Each call draws a new flow label.
func (l *Local) PathTo(remote Address) (Path, error) {
	if err := l.Address.Reach(remote); err != nil {
		return Path{}, err
	}
	o := &l.opts
	route := Route{Port: l.Port, SL: o.SL}
	if remote.Type == GIDInfiniBand {
		route.DLID = remote.LID
	}
	if remote.Type != GIDInfiniBand || l.Address.GRHRequired || remote.GRHRequired {
		route.Global = true
		route.DGID = remote.GID
		route.SGIDIndex = l.GID.Index
		route.HopLimit = cmp.Or(o.HopLimit, 255)
		route.TrafficClass = o.TrafficClass
	}
	if remote.Type == GIDRoCEv2 {
		route.FlowLabel = 1 + rand.Uint32N(1<<20-1) // 0 would mean "none"
	}
	return Path{
		Route:      route,
		MTU:        min(l.Address.MTU, remote.MTU),
		PkeyIndex:  l.PkeyIndex,
		ReadDepth:  min(l.Address.ReadDepth, remote.ReadDepth),
		AckTimeout: AckTimeoutFor(cmp.Or(o.AckTimeout, defaultAckTimeout)),
		Retries:    retryCount(o.Retries),
		RNRTimer:   RNRTimerFor(cmp.Or(o.RNRDelay, DefaultRNRDelay)),
		RNRRetries: retryCount(o.RNRRetries),
	}, nil
}

// RandomPSN returns a first packet sequence number, so that packets left over
// from an earlier connection are not taken for this one's.
func RandomPSN() uint32 { return rand.Uint32N(1 << 24) }
