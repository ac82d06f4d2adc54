package rcproto

import (
	"encoding/binary"
	"fmt"
	"io"
	"math"
	"math/bits"

	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/internal/rdma/ibpath"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/driver"
	"github.com/gouct/gouct/uct/internal/rdmaport"
)

// Every message starts with a header, little-endian:
//
//	0:1 id:1 credits:2
//
// The zero tells a tag matching device that the message has no tag. id is an
// active message's, idHello or idGrant. credits are returned to the receiver's window.
const (
	HeaderSize = 4
	idHello    = 0xfe
	idGrant    = 0xff
)

func header(id uint8, credits uint32) uint32 { return uint32(id)<<8 | credits<<16 }

const (
	wireVersion = 2
	numberMask  = 1<<24 - 1 // of queue pairs and packets
)

// An endpointAddress is, little-endian:
//
//	version:1 qpn:4 psn:4 window:4 tag qpn:4 probe address:8 probe key:4 flags:1
//
// The tag qpn is zero without tag offload.
type endpointAddress struct {
	qpn, psn, window, tagQPN uint32
	probe                    Remote
	flags                    uint8
}

// The flags of an endpointAddress.
const (
	flagConnected = 1 << iota // the queue pair takes packets already
	flagRelaxed               // Limits.RelaxedKeys
	flagPackets               // Limits.PacketSize
)

const endpointAddressSize = 30

func (a endpointAddress) encode() []byte {
	b := []byte{wireVersion}
	for _, word := range []uint32{a.qpn, a.psn, a.window, a.tagQPN} {
		b = binary.LittleEndian.AppendUint32(b, word)
	}
	return append(appendRemote(b, a.probe), a.flags)
}

func parseEndpointAddress(b []byte) (endpointAddress, error) {
	if len(b) != endpointAddressSize || b[0] != wireVersion {
		return endpointAddress{}, fmt.Errorf("%w: not an RC endpoint address of version %d", ucs.ErrInvalid, wireVersion)
	}
	le := binary.LittleEndian
	a := endpointAddress{le.Uint32(b[1:]), le.Uint32(b[5:]), le.Uint32(b[9:]), le.Uint32(b[13:]), parseRemote(b[17:]), b[29]}
	if a.qpn|a.psn|a.tagQPN > numberMask || a.window == 0 || a.window > math.MaxInt32 || a.flags > flagConnected|flagRelaxed|flagPackets {
		return endpointAddress{}, fmt.Errorf("%w: the RC endpoint address has a field out of range", ucs.ErrInvalid)
	}
	return a, nil
}

const remoteSize = 12

func appendRemote(b []byte, r Remote) []byte {
	return binary.LittleEndian.AppendUint32(binary.LittleEndian.AppendUint64(b, r.Addr), r.Key)
}

func parseRemote(b []byte) Remote {
	return Remote{binary.LittleEndian.Uint64(b), binary.LittleEndian.Uint32(b[8:])}
}

// PackKey returns the driver.Registration.Packed of a region that starts at start.
func PackKey(start Remote) []byte { return appendRemote([]byte{wireVersion}, start) }

// NewRegistration returns the record of a region that the device knows by localKey,
// and by start to peers. Its address is start.Addr under both.
func NewRegistration(region *uct.Region, localKey uint32, start Remote, handle io.Closer) driver.Registration {
	return driver.Registration{
		LocalKey: localKey, SwappedKey: bits.ReverseBytes32(localKey), Shift: start.Addr - mem.Addr(region.Bytes()),
		Packed: PackKey(start), Handle: handle,
	}
}

// ImplicitRegistration returns the record of a region under the device's key to the whole
// address space. Peers are not told that key.
func ImplicitRegistration(localKey uint32, prefetch func(buf []byte, write bool) error) driver.Registration {
	return driver.Registration{LocalKey: localKey, SwappedKey: bits.ReverseBytes32(localKey), Packed: PackKey(Remote{}), Prefetch: prefetch}
}

// UnpackKey is the driver.Domain.UnpackKey that goes with PackKey.
func UnpackKey(key *uct.RemoteKey, packed []byte) (driver.Binding, error) {
	if len(packed) != 1+remoteSize || packed[0] != wireVersion {
		return driver.Binding{}, fmt.Errorf("%w: not an RDMA key of version %d", ucs.ErrInvalid, wireVersion)
	}
	start := parseRemote(packed[1:])
	if start.Addr+uint64(key.Len()) < start.Addr {
		return driver.Binding{}, fmt.Errorf("%w: the key's region wraps around the address space", ucs.ErrInvalid)
	}
	return start.binding(), nil
}

func (r Remote) binding() driver.Binding {
	return driver.Binding{Base: r.Addr, Key: r.Key, SwappedKey: bits.ReverseBytes32(r.Key)}
}

// pathTo returns the path to the port that an interface's address names.
func (iface *Interface) pathTo(port *ibpath.Local, address []byte) (ibpath.Path, error) {
	remote, err := ibpath.ParseAddress(address)
	if err != nil {
		return ibpath.Path{}, err
	}
	path, err := port.PathTo(remote)
	if ours := iface.device.Port().Opened.Address.MTU; err == nil && iface.limits.Dynamic && remote.MTU != ours {
		return path, fmt.Errorf("%w: DC needs one MTU at both ends, but ours is %v and the peer's %v: set Path.MTU to the smaller", ucs.ErrUnreachable, ours, remote.MTU)
	}
	return path, err
}

// Resolve is the seam.Port.Resolve of a domain on port.
func Resolve(port *rdmaport.Port, peer driver.Peer) error {
	remote, err := ibpath.ParseAddress(peer.Interface)
	if err != nil {
		return err
	}
	return port.Resolve(remote)
}
