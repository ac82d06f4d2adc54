// Package locality says where this process is: how its host routes to a peer, and
// on which NUMA nodes it runs.
package locality

import (
	"net"
	"net/netip"
)

// SourceFor returns the address from which the host would send to peer, or the zero
// one if it has no route. Connecting a UDP socket finds that and sends nothing.
func SourceFor(peer netip.Addr) netip.Addr {
	const anyPort = 9
	if !peer.IsValid() {
		return netip.Addr{}
	}
	conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(peer, anyPort)))
	if err != nil {
		return netip.Addr{}
	}
	defer func() { _ = conn.Close() }() // nothing was written
	local, _ := conn.LocalAddr().(*net.UDPAddr)
	return local.AddrPort().Addr().Unmap().WithZone("")
}
