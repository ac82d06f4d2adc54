package rdmacm

import (
	"context"
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/ibv"
	"github.com/gouct/gouct/internal/rdma/uverbs/abi"
	"github.com/gouct/gouct/ucs"
)

// lookup returns the addresses of "host:port", and none for an empty host.
func lookup(ctx context.Context, address string) (ips []netip.Addr, port uint16, err error) {
	host, service, err := net.SplitHostPort(strings.TrimSpace(address))
	if err != nil {
		return nil, 0, fmt.Errorf("%w: %w", ucs.ErrInvalid, err)
	}
	n, err := strconv.ParseUint(service, 10, 16)
	if err != nil {
		return nil, 0, fmt.Errorf("%w: the port in %q is not a number from 0 to 65535", ucs.ErrInvalid, address)
	}
	if ip, err := netip.ParseAddr(host); err == nil { // the resolver would drop a zone
		return []netip.Addr{ip}, uint16(n), nil
	} else if host == "" {
		return nil, uint16(n), nil
	}
	ips, err = net.DefaultResolver.LookupNetIP(ctx, "ip", host)
	return ips, uint16(n), err
}

// putSockaddr writes a sockaddr_in or sockaddr_in6, and returns its size.
func putSockaddr(b *[128]byte, a netip.AddrPort) (size uint16, err error) {
	ip := a.Addr().Unmap()
	binary.BigEndian.PutUint16(b[2:], a.Port())
	if ip.Is4() {
		binary.NativeEndian.PutUint16(b[:], unix.AF_INET)
		copy(b[4:], ip.AsSlice())
		return unix.SizeofSockaddrInet4, nil
	}
	binary.NativeEndian.PutUint16(b[:], unix.AF_INET6)
	copy(b[8:], ip.AsSlice())
	scope, err := zoneIndex(ip.Zone())
	binary.NativeEndian.PutUint32(b[24:], scope)
	return unix.SizeofSockaddrInet6, err
}

func zoneIndex(zone string) (uint32, error) {
	if index, err := strconv.ParseUint(zone, 10, 32); err == nil || zone == "" {
		return uint32(index), nil
	}
	ifi, err := net.InterfaceByName(zone)
	if err != nil {
		return 0, fmt.Errorf("%w: zone %q: %w", ucs.ErrInvalid, zone, err)
	}
	return uint32(ifi.Index), nil
}

func parseSockaddr(b *[128]byte) netip.AddrPort {
	ip := netip.AddrFrom16([16]byte(b[8:]))
	if binary.NativeEndian.Uint16(b[:]) == unix.AF_INET {
		ip = netip.AddrFrom4([4]byte(b[4:]))
	} else if ip.IsLinkLocalUnicast() {
		ip = ip.WithZone(strconv.Itoa(int(binary.NativeEndian.Uint32(b[24:]))))
	}
	return netip.AddrPortFrom(ip, binary.BigEndian.Uint16(b[2:]))
}

// binding is where the kernel has put a connection.
type binding struct {
	local, remote netip.AddrPort
	device        string
	port          uint8
	pkey          uint16
}

func (i *id) binding() (binding, error) {
	addr, err := query[abi.CMQueryAddrResp](i, queryAddr)
	if err != nil {
		return binding{}, err
	}
	b := binding{local: parseSockaddr(&addr.SrcAddr), remote: parseSockaddr(&addr.DstAddr), port: addr.PortNum, pkey: addr.Pkey}
	devices, err := ibv.Devices()
	if err != nil {
		return binding{}, err
	}
	guid := binary.BigEndian.Uint64(addr.NodeGUID[:])
	devices = slices.DeleteFunc(devices, func(d ibv.Device) bool { return d.GUID != guid })
	for _, d := range devices {
		// Virtual functions often share the GUID 0.
		if len(devices) == 1 || i.isOn(d.Name, b.port) {
			b.device = d.Name
			return b, d.Err
		}
	}
	return binding{}, fmt.Errorf("%w with the GUID %016x, which has the address %v", ibv.ErrNoDevice, guid, b.local.Addr())
}

// isOn reports whether a port has the connection's source GID.
func (i *id) isOn(device string, port uint8) bool {
	addr, err := query[abi.CMQueryAddrResp](i, queryGID)
	if err != nil {
		return false
	}
	c, err := ibv.Open(device)
	if err != nil {
		return false
	}
	defer func() { _ = c.Close() }() // it was only looked at
	attr, err := c.QueryPort(port)
	source := ibv.GID(addr.SrcAddr[8:]) // in a sockaddr_ib
	return err == nil && slices.ContainsFunc(attr.GIDs, func(e ibv.GIDEntry) bool { return e.GID == source })
}
