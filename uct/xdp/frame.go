package xdp

import (
	"encoding/binary"
	"hash/crc32"
	"net/netip"

	"github.com/gouct/gouct/internal/rdma/ibpath"
	"github.com/gouct/gouct/uct/internal/udproto"
)

// A RoCE v2 datagram is
//
//	Ethernet:14 IP:20|40 UDP:8 BTH:12 DETH:8 packet pad:0-3 ICRC:4
//
// where the InfiniBand headers are, big-endian,
//
//	BTH   opcode:1 (pad<<4|version):1 pkey:2 -:1 qpn:3 -:1 psn:3
//	DETH  qkey:4 -:1 source qpn:3
const (
	etherSize     = 14
	etherTypeAt   = 12
	ipv4Size      = 20
	ipv6Size      = 40
	transportSize = 28 // UDP, BTH and DETH
	icrcSize      = 4
	maxHeaders    = etherSize + ipv6Size + transportSize

	// Offsets from the UDP header.
	portAt      = 2
	udpLengthAt = 4
	udpSumAt    = 6
	opcodeAt    = 8
	padAt       = 9
	pkeyAt      = 10
	qpnAt       = 12
	psnAt       = 16
	qkeyAt      = 20
	sourceQPNAt = 24

	protocolUDP  = 17
	opcodeUDSend = 0x64
	defaultPkey  = 0xffff
)

// A queue pair number is firstQPN + 2*slot + role. RDMA cards count from the
// bottom, so one that shares the interface keeps its traffic. The numbers are
// the same in every run, so that a restarted process can refuse its old address.
const firstQPN = 0xfe0000

const (
	rocePort = 4791
	// ownPort takes rocePort's place between two ends of ud_xdp. A card that has RoCE turned
	// on keeps all frames to rocePort for itself, and XDP never sees them.
	ownPort = 14791
)

// portOf returns the UDP port at which a queue pair receives.
func portOf(qpn uint32) uint16 {
	if qpn-firstQPN < 2*maxInterfaces {
		return ownPort
	}
	return rocePort
}

func qpnOf(slot int, role udproto.Role) uint32 { return firstQPN + 2*uint32(slot) + uint32(role) }

var be = binary.BigEndian

// A family is an IP version, as the size of its header.
type family int

const (
	ipv4 family = ipv4Size
	ipv6 family = ipv6Size
)

func familyOf(ip netip.Addr) family {
	if ip.Is4() {
		return ipv4
	}
	return ipv6
}

func (f family) udpAt() int    { return etherSize + int(f) }
func (f family) packetAt() int { return f.udpAt() + transportSize }

// overhead is what an IP packet holds besides the protocol's packet.
func (f family) overhead() int { return int(f) + transportSize + icrcSize }

// A template holds the headers of the frames from one queue pair to one port.
type template struct {
	family  family
	psn     uint32
	headers [maxHeaders]byte
}

type mac [6]byte

// newTemplate leaves the destination MAC address for setNextHop.
func newTemplate(from mac, source netip.Addr, sourceQPN uint32, route ibpath.Route) template {
	t := template{family: familyOf(source)}
	copy(t.headers[6:], from[:])
	ip, udp := t.headers[etherSize:], t.headers[t.family.udpAt():]
	if t.family == ipv4 {
		be.PutUint16(t.headers[etherTypeAt:], 0x0800)
		ip[0], ip[1], ip[6], ip[8], ip[9] = 0x45, route.TrafficClass, 0x40 /* don't fragment */, route.HopLimit, protocolUDP
		copy(ip[12:], source.AsSlice())
		copy(ip[16:], route.DGID[12:])
	} else {
		be.PutUint16(t.headers[etherTypeAt:], 0x86dd)
		be.PutUint32(ip, 6<<28|uint32(route.TrafficClass)<<20|route.FlowLabel)
		ip[6], ip[7] = protocolUDP, route.HopLimit
		copy(ip[8:], source.AsSlice())
		copy(ip[24:], route.DGID[:])
	}
	be.PutUint16(udp, route.UDPSourcePort())
	udp[opcodeAt] = opcodeUDSend
	be.PutUint16(udp[pkeyAt:], defaultPkey)
	be.PutUint32(udp[qkeyAt:], udproto.QKey)
	be.PutUint32(udp[sourceQPNAt:], sourceQPN)
	return t
}

func (t *template) setNextHop(to mac) { copy(t.headers[:], to[:]) }

// encode writes the frame of a packet to frame, and returns its length.
func (t *template) encode(frame []byte, qpn uint32, packet []byte) int {
	f, pad := t.family, -len(packet)&3
	*(*[maxHeaders]byte)(frame) = t.headers
	end := f.packetAt() + copy(frame[f.packetAt():], packet)
	be.PutUint32(frame[end:], 0)
	end += pad

	ip, udp := frame[etherSize:], frame[f.udpAt():][:transportSize]
	udpLength := uint16(end + icrcSize - f.udpAt())
	if f == ipv4 {
		be.PutUint16(ip[2:], ipv4Size+udpLength)
		be.PutUint16(ip[10:], checksum(ip[:ipv4Size]))
	} else {
		be.PutUint16(ip[4:], udpLength)
	}
	be.PutUint16(udp[portAt:], portOf(qpn))
	be.PutUint16(udp[udpLengthAt:], udpLength)
	udp[padAt] = byte(pad << 4)
	be.PutUint32(udp[qpnAt:], qpn)
	t.psn++
	be.PutUint32(udp[psnAt:], t.psn&(1<<24-1))
	binary.LittleEndian.PutUint32(frame[end:], f.icrc(frame[:end]))
	return end + icrcSize
}

func checksum(header []byte) uint16 {
	var sum uint64
	for ; len(header) >= 4; header = header[4:] {
		sum += uint64(be.Uint32(header))
	}
	for sum > 0xffff {
		sum = sum&0xffff + sum>>16
	}
	return ^uint16(sum)
}

// icrc returns the invariant CRC of a frame, given without it. That covers eight
// bytes of ones, and then the IP packet with ones in every field that a router
// may change. Setting those in place lets one pass do it; the frame ends up as
// it was.
func (f family) icrc(frame []byte) uint32 {
	const start = etherSize - 8
	covered, udp := frame[start:], frame[f.udpAt():][:transportSize]
	head, variant := (*[20]byte)(covered), (*[8]byte)(udp[udpSumAt:])
	savedHead, savedVariant := *head, *variant

	be.PutUint64(head[:], 1<<64-1)
	if ip := head[8:]; f == ipv4 {
		ip[1], ip[8], ip[10], ip[11] = 0xff, 0xff, 0xff, 0xff // class, TTL, checksum
	} else {
		ip[0] |= 0x0f                                       // class and flow label
		ip[1], ip[2], ip[3], ip[7] = 0xff, 0xff, 0xff, 0xff // and the hop limit
	}
	udp[udpSumAt], udp[udpSumAt+1], udp[qpnAt] = 0xff, 0xff, 0xff
	sum := crc32.ChecksumIEEE(covered)

	*head, *variant = savedHead, savedVariant
	return sum
}

// decode returns the packet in a frame that the program has steered here, and
// its queue pair, or false if the frame is damaged.
func (f family) decode(frame []byte) (packet []byte, qpn uint32, ok bool) {
	if len(frame) < f.packetAt()+icrcSize {
		return nil, 0, false
	}
	udp := frame[f.udpAt():][:transportSize]
	// Ethernet may have padded the frame, so the length is UDP's.
	end := f.udpAt() + int(be.Uint16(udp[udpLengthAt:])) - icrcSize
	pad, version := int(udp[padAt]>>4&3), udp[padAt]&0x0f
	if end-pad < f.packetAt() || end+icrcSize > len(frame) || version != 0 ||
		f.icrc(frame[:end]) != binary.LittleEndian.Uint32(frame[end:]) {
		return nil, 0, false
	}
	return frame[f.packetAt() : end-pad], be.Uint32(udp[qpnAt:]) & (1<<24 - 1), true
}
