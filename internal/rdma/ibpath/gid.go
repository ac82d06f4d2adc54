package ibpath

import (
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/gouct/gouct/internal/rdma/enum"
	"github.com/gouct/gouct/ucs"
)

// GID is a port's 128-bit global address. On RoCE it is an IPv6 address, or an
// IPv4 address mapped into IPv6.
type GID [16]byte

// IP returns the GID as an IP address, IPv4 where it holds one.
func (g GID) IP() netip.Addr { return netip.AddrFrom16(g).Unmap() }

func (g GID) String() string { return g.IP().String() }

// subnet returns the InfiniBand subnet prefix.
func (g GID) subnet() [8]byte { return [8]byte(g[:8]) }

// GIDType is the packet format that goes with a GID. The values are the
// kernel's.
type GIDType uint8

// The GID types.
const (
	GIDInfiniBand GIDType = iota
	GIDRoCEv1
	GIDRoCEv2
)

func (t GIDType) String() string { return enum.Name(t, "GID type", "InfiniBand", "RoCE v1", "RoCE v2") }

// GIDEntry is one row of a port's GID table.
type GIDEntry struct {
	GID   GID
	Index uint8
	Type  GIDType
	// Netdev is the network interface that owns a RoCE address. It is empty on
	// InfiniBand, and for an interface in another network namespace.
	Netdev string
	// PrefixLen is the length of the IP subnet's prefix, or 0 if unknown.
	PrefixLen uint8
}

func (e GIDEntry) String() string {
	s := fmt.Sprintf("GID %d: %v, %v", e.Index, e.GID, e.Type)
	if e.Netdev != "" {
		s += " on " + e.Netdev
	}
	return s
}

// usable reports whether this process can send from the entry.
func (e GIDEntry) usable() bool {
	return e.GID != GID{} && (e.Type == GIDInfiniBand || e.Netdev != "")
}

// penalty orders entries, best first: reach matters most, then RoCE v2 over
// v1, then IPv4, which both ends of a fabric are likeliest to have.
func (e GIDEntry) penalty() int {
	if e.Type == GIDInfiniBand {
		return 0
	}
	n := 0
	ip := e.GID.IP()
	if !ip.IsGlobalUnicast() { // private ranges count as global
		n += 4
	}
	if e.Type != GIDRoCEv2 {
		n += 2
	}
	if !ip.Is4() {
		n++
	}
	return n
}

// matches reports whether the selector is empty or names the entry's index,
// address or interface.
func (e GIDEntry) matches(selector string) bool {
	if index, err := strconv.Atoi(selector); err == nil {
		return index == int(e.Index)
	}
	if ip, err := netip.ParseAddr(selector); err == nil {
		return ip.Unmap().WithZone("") == e.GID.IP() && (ip.Zone() == "" || ip.Zone() == e.Netdev)
	}
	return selector == "" || selector == e.Netdev
}

// ChooseGID returns the best entry among those that the selector names: see
// [Options.GID].
func (p *PortAttr) ChooseGID(selector string) (GIDEntry, error) {
	selector = strings.TrimSpace(selector)
	var usable []string
	var candidates []GIDEntry
	for _, e := range p.GIDs {
		if !e.usable() {
			continue
		}
		usable = append(usable, e.String())
		if e.matches(selector) {
			candidates = append(candidates, e)
		}
	}
	switch {
	case len(candidates) > 0:
		return slices.MinFunc(candidates, func(a, b GIDEntry) int { return a.penalty() - b.penalty() }), nil
	case len(usable) > 0:
		return GIDEntry{}, fmt.Errorf("%w: port %d has no GID with the index, address or interface %q; it has %s",
			ucs.ErrInvalid, p.Num, selector, strings.Join(usable, "; "))
	case p.Link == Ethernet:
		return GIDEntry{}, fmt.Errorf("%w: port %d has no GID in this network namespace; give its interface an IP address here", ucs.ErrDevice, p.Num)
	}
	return GIDEntry{}, fmt.Errorf("%w: port %d has no GID; check the subnet manager", ucs.ErrDevice, p.Num)
}
