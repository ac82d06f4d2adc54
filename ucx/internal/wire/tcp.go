package wire

import (
	"encoding/binary"
	"encoding/hex"
	"net/netip"
	"strings"
)

// Linux's address families, which go on the wire as they are.
const inet4, inet6 = 2, 10

// A Host names a network namespace of one boot of one machine. Loopback devices
// connect only within one (uct/base/uct_iface.c).
type Host struct {
	ID        uint64
	Namespace uint32 // its inode, or 0 for the machine's first
}

// NewHost derives a Host from the kernel's boot id and a namespace's inode.
func NewHost(bootID string, inode uint64) (Host, error) {
	id, err := hex.DecodeString(strings.ReplaceAll(strings.TrimSpace(bootID), "-", ""))
	if err != nil || len(id) != 16 {
		return Host{}, Malformed("boot id %q", bootID)
	}
	// UCX reads the id's first four groups as numbers, and the rest as bytes.
	be := binary.BigEndian
	low := uint64(be.Uint32(id)) | uint64(be.Uint16(id[4:]))<<32 | uint64(be.Uint16(id[6:]))<<48
	high := uint64(be.Uint16(id[8:])) | le.Uint64(id[8:])&^0xffff
	h := Host{ID: (low ^ high) &^ inNamespace}
	if inode != firstNamespace {
		h.ID, h.Namespace = h.ID|inNamespace, uint32(inode)
	}
	return h, nil
}

const (
	inNamespace    = 1 << 63
	firstNamespace = 0xf0000080
	loopback       = 1
)

// A TCPDevice is the address of a device of the tcp transport (uct/tcp/tcp.h).
type TCPDevice struct {
	IP   netip.Addr
	Host Host // if IP is a loopback address
}

// Bytes encodes the address.
func (d TCPDevice) Bytes() []byte {
	if !d.IP.IsLoopback() {
		return append([]byte{0, family(d.IP)}, d.IP.AsSlice()...)
	}
	// The inode has 8 bytes up to UCX 1.21 and 4 later. Both read these 8 rightly.
	b := le.AppendUint64([]byte{loopback, family(d.IP)}, d.Host.ID)
	return le.AppendUint64(b, uint64(d.Host.Namespace))
}

func family(ip netip.Addr) uint8 {
	if ip.Is4() {
		return inet4
	}
	return inet6
}

// ParseTCPDevice decodes what TCPDevice.Bytes returns.
func ParseTCPDevice(b []byte) (d TCPDevice, err error) {
	r := Reader{Rest: b}
	flags, family := r.Uint8(), r.Uint8()
	size, local := 4, netip.AddrFrom4([4]byte{127, 0, 0, 1})
	if family == inet6 {
		size, local = 16, netip.IPv6Loopback()
	}
	if flags&loopback != 0 {
		d.IP, d.Host.ID = local, r.Uint64()
		if d.Host.ID&inNamespace != 0 {
			d.Host.Namespace = r.Uint32()
		}
	} else {
		d.IP, _ = netip.AddrFromSlice(r.Bytes(size))
		d.IP = d.IP.Unmap()
	}
	if r.Short || family != inet4 && family != inet6 || d.IP.IsUnspecified() {
		return TCPDevice{}, Malformed("tcp device address %x", b)
	}
	return d, nil
}

// TCPPort encodes the address of a tcp interface: its port, big-endian.
func TCPPort(port uint16) []byte { return binary.BigEndian.AppendUint16(nil, port) }

// TCPEndpoint encodes the address of a tcp endpoint, which a dialer names by key.
func TCPEndpoint(port uint16, key uint64) []byte { return le.AppendUint64(TCPPort(port), key) }

// ParseTCPEndpoint decodes what TCPEndpoint returns, or what TCPPort does.
func ParseTCPEndpoint(b []byte) (port uint16, key uint64, err error) {
	switch len(b) {
	case 2:
	case 10:
		key = le.Uint64(b[2:])
	default:
		return 0, 0, Malformed("tcp address %x", b)
	}
	return binary.BigEndian.Uint16(b), key, nil
}

// Magic is the first thing that a dialer sends. All that follows is frames.
const Magic = "\x78\x56\x34\x12\xbe\xba\xfe\xca"

// An Event is the first field of a TCPEvent frame (uct/tcp/tcp_cm.c).
type Event uint32

// The events. A greeting says that its sender will send on the socket, and
// Finished that it no longer will.
const (
	Greet    Event = 1
	Welcome  Event = 2
	Finished Event = 4
)

// Append appends a frame that has only the event.
func (e Event) Append(b []byte) []byte {
	return le.AppendUint32(AppendHeader(b, TCPEvent, 4), uint32(e))
}

// A Greeting opens a socket.
type Greeting struct {
	// ToEndpoint says that ID is the key of the acceptor's endpoint, and that no
	// Welcome is due. Otherwise ID counts the sockets between two interfaces.
	ToEndpoint bool
	ID         uint64
}

// MaxGreeting is the longest payload of a greeting.
const MaxGreeting = 4 + 1 + 8 + 28

// Append appends the greeting's frame. from is where the sender listens.
func (g Greeting) Append(b []byte, from netip.AddrPort) []byte {
	p := append(le.AppendUint32(nil, uint32(Greet)), flagIf(g.ToEndpoint, 1))
	p = append(le.AppendUint64(p, g.ID), family(from.Addr()), 0)
	p = append(p, TCPPort(from.Port())...)
	if ip := from.Addr().AsSlice(); len(ip) == 4 { // the rest of a sockaddr_in or sockaddr_in6
		p = append(append(p, ip...), zeros[:8]...)
	} else {
		p = append(append(append(p, zeros[:4]...), ip...), zeros[:4]...)
	}
	return append(AppendHeader(b, TCPEvent, len(p)), p...)
}

// ParseGreeting decodes the payload of a greeting.
func ParseGreeting(b []byte) (Greeting, error) {
	r := Reader{Rest: b}
	event := Event(r.Uint32())
	g := Greeting{r.Uint8()&1 != 0, r.Uint64()}
	if r.Short || event != Greet {
		return Greeting{}, Malformed("a socket does not begin with a greeting")
	}
	return g, nil
}
