package ibpath

import (
	"encoding/binary"
	"fmt"

	"github.com/gouct/gouct/ucs"
)

var errBadAddress = fmt.Errorf("%w: malformed RDMA port address", ucs.ErrInvalid)

// Address is what a port tells its peers about itself.
type Address struct {
	Type        GIDType
	GID         GID
	LID         uint16 // InfiniBand only
	Pkey        uint16
	MTU         MTU
	ReadDepth   uint8 // reads and atomics in flight, in each direction
	GRHRequired bool
}

// AddressLen is the size of an encoded [Address].
const AddressLen = 25

const addressVersion = 1

// Append appends the encoded address to b.
func (a Address) Append(b []byte) []byte {
	var grh byte
	if a.GRHRequired {
		grh = 1
	}
	b = append(b, addressVersion, byte(a.Type), byte(a.MTU), a.ReadDepth, grh)
	b = binary.BigEndian.AppendUint16(b, a.LID)
	b = binary.BigEndian.AppendUint16(b, a.Pkey)
	return append(b, a.GID[:]...)
}

// ParseAddress decodes exactly the [AddressLen] bytes that [Address.Append]
// wrote.
func ParseAddress(b []byte) (Address, error) {
	switch {
	case len(b) > 0 && b[0] != addressVersion:
		return Address{}, fmt.Errorf("%w: version %d, want %d", errBadAddress, b[0], addressVersion)
	case len(b) != AddressLen:
		return Address{}, fmt.Errorf("%w: %d bytes, want %d", errBadAddress, len(b), AddressLen)
	case b[4] > 1:
		return Address{}, fmt.Errorf("%w: unknown flags %#x", errBadAddress, b[4])
	}
	a := Address{
		Type:        GIDType(b[1]),
		MTU:         MTU(b[2]),
		ReadDepth:   b[3],
		GRHRequired: b[4] == 1,
		LID:         binary.BigEndian.Uint16(b[5:]),
		Pkey:        binary.BigEndian.Uint16(b[7:]),
		GID:         GID(b[9:]),
	}
	if err := a.validate(); err != nil {
		return Address{}, err
	}
	return a, nil
}

// LIDs from this one up are multicast.
const firstMulticastLID = 0xc000

func (a Address) validate() error {
	switch {
	case a.Type > GIDRoCEv2:
		return fmt.Errorf("%w: unknown %v", errBadAddress, a.Type)
	case !a.MTU.Valid():
		return fmt.Errorf("%w: unknown %v", errBadAddress, a.MTU)
	case a.Type == GIDInfiniBand && (a.LID == 0 || a.LID >= firstMulticastLID):
		return fmt.Errorf("%w: LID %#x is not a port's", errBadAddress, a.LID)
	case a.Type != GIDInfiniBand && a.GID == GID{}:
		return fmt.Errorf("%w: %v without a GID", errBadAddress, a.Type)
	}
	return nil
}

func (a Address) String() string {
	if a.Type == GIDInfiniBand {
		return fmt.Sprintf("LID %d (%v, MTU %v)", a.LID, a.Type, a.MTU)
	}
	return fmt.Sprintf("%v (%v, MTU %v)", a.GID, a.Type, a.MTU)
}

// Reach returns nil if a can talk to remote, as far as the two addresses show.
// Otherwise the error gives the reason, and matches [ucs.ErrUnreachable] or
// [ucs.ErrInvalid].
func (a Address) Reach(remote Address) error {
	if err := remote.validate(); err != nil {
		return err
	}
	var reason string
	switch {
	case a.Type != remote.Type:
		reason = "they use different protocols"
	case a.Type == GIDRoCEv2 && a.GID.IP().Is4() != remote.GID.IP().Is4():
		reason = "one uses IPv4 and the other IPv6; select GIDs of one family"
	case a.Type == GIDInfiniBand && remote.GID != GID{} && a.GID.subnet() != remote.GID.subnet():
		reason = "they are on different InfiniBand subnets"
	case partition(a.Pkey) != partition(remote.Pkey):
		reason = fmt.Sprintf("they are in different partitions, %#04x and %#04x", a.Pkey, remote.Pkey)
	case (a.Pkey|remote.Pkey)&pkeyFullMember == 0:
		reason = fmt.Sprintf("both are limited members of partition %#04x", a.Pkey)
	default:
		return nil
	}
	return fmt.Errorf("%w: from %v to %v: %s", ucs.ErrUnreachable, a, remote, reason)
}
