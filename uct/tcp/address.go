package tcp

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"slices"

	"github.com/gouct/gouct/ucs"
)

// An address is that of an interface. Little-endian, it is
//
//	id:8 stack:8 (ip:16 port:2 class:1)...
//
// and that of an endpoint adds its number:8.
type address struct {
	id         uint64 // random, and checked in the handshake
	stack      uint64 // see networkStack
	candidates []candidate
}

// A candidate is a place where an interface listens.
type candidate struct {
	at    netip.AddrPort
	class class
}

const (
	addressFixed  = 16
	candidateSize = 19
	maxCandidates = 32
)

func (a address) pack() []byte {
	b := binary.LittleEndian.AppendUint64(nil, a.id)
	b = binary.LittleEndian.AppendUint64(b, a.stack)
	for _, c := range a.candidates {
		ip := c.at.Addr().As16()
		b = binary.LittleEndian.AppendUint16(append(b, ip[:]...), c.at.Port())
		b = append(b, byte(c.class))
	}
	return b
}

var errBadAddress = fmt.Errorf("%w: the tcp address is malformed", ucs.ErrInvalid)

func parseAddress(b []byte) (address, error) {
	if n := len(b) - addressFixed; n < 0 || n%candidateSize != 0 || n/candidateSize > maxCandidates {
		return address{}, errBadAddress
	}
	a := address{id: binary.LittleEndian.Uint64(b), stack: binary.LittleEndian.Uint64(b[8:])}
	for c := range slices.Chunk(b[addressFixed:], candidateSize) {
		ip, port := netip.AddrFrom16([16]byte(c)).Unmap(), binary.LittleEndian.Uint16(c[16:])
		if !ip.IsGlobalUnicast() && !ip.IsLoopback() && !isLinkLocal(ip) || port == 0 || class(c[18]) > classLoopback {
			return address{}, errBadAddress
		}
		a.candidates = append(a.candidates, candidate{netip.AddrPortFrom(ip, port), class(c[18])})
	}
	return a, nil
}

// A site is where in the network a domain is.
type site struct {
	stack        uint64
	own          []localAddress // of every device
	loopbackOnly bool
}

// routes returns the peer's candidates that are worth dialing, best first.
func (s site) routes(peer address) []netip.AddrPort {
	useful := slices.DeleteFunc(slices.Clone(peer.candidates), func(c candidate) bool { return s.rank(peer, c) < 0 })
	slices.SortStableFunc(useful, func(a, b candidate) int { return s.rank(peer, a) - s.rank(peer, b) })
	var routes, onLinks []netip.AddrPort
	for _, c := range useful {
		if !isLinkLocal(c.at.Addr()) {
			routes = append(routes, c.at)
			continue
		}
		// The address does not say which of our links it is on.
		for _, a := range s.own {
			if at := netip.AddrPortFrom(c.at.Addr().WithZone(a.zone), c.at.Port()); a.linkLocal() && len(onLinks) < maxLinkRoutes && !slices.Contains(onLinks, at) {
				onLinks = append(onLinks, at)
			}
		}
	}
	if len(routes) > 0 && (routes[0].Addr().IsLoopback() || s.routable(peer)) {
		return routes
	}
	return append(onLinks, routes...)
}

// maxLinkRoutes bounds the guesses at a peer's link.
const maxLinkRoutes = 64

// routable reports whether this host has an address that the peer could answer to.
func (s site) routable(peer address) bool {
	return slices.ContainsFunc(s.own, func(a localAddress) bool {
		ip := a.prefix.Addr()
		return ip.IsGlobalUnicast() && !slices.ContainsFunc(peer.candidates, func(c candidate) bool { return c.at.Addr() == ip })
	})
}

// rank is lower for a better candidate, and negative for a useless one.
func (s site) rank(peer address, c candidate) int {
	ip, known := c.at.Addr(), s.stack != 0 && peer.stack != 0
	ours := ip.IsLoopback() || slices.ContainsFunc(s.own, func(a localAddress) bool { return a.prefix.Addr() == ip })
	switch {
	case s.loopbackOnly && !ip.IsLoopback():
		return -1
	case ours && known && s.stack != peer.stack:
		return -1 // such as the container bridge that both hosts have
	case ip.IsLoopback() && known:
		return 0
	}
	rank := 2 + int(c.class)
	if c.class >= classVirtual || ours {
		rank += 4
	}
	if !ours && slices.ContainsFunc(s.own, func(a localAddress) bool { return a.prefix.Contains(ip) }) {
		rank -= 2 // a neighbour
	}
	return rank
}
