package wire

import (
	"iter"
	"math"
	"slices"
)

// An Address is a worker's, or an endpoint's while it connects
// (ucp/wireup/address.c).
type Address struct {
	UUID    uint64
	Devices []Device
}

// A Device is a network port, with the transports that run on it.
type Device struct {
	Domain     uint8 // the memory domain, which selects a part of a Key
	Address    []byte
	Interfaces []Interface
}

// An Interface is one transport on one device.
type Interface struct {
	Transport Transport
	// MaxFrame is the longest payload that the interface takes. It is 0 in a
	// version 1 address, which does not say.
	MaxFrame int
	// Bandwidth is in bytes a second. It is only sent.
	Bandwidth float64
	Address   []byte
	Endpoints []Endpoint
}

// An Endpoint is one end of a lane that connects point to point.
type Endpoint struct {
	Lane    uint8
	Address []byte
}

// A Transport is the CRC-16/X-25 of a transport's name.
type Transport uint16

// The transports that we speak.
const (
	TCP     Transport = 0x19cf
	RCVerbs Transport = 0x8a27
	RCMlx5  Transport = 0xd47a
)

// A Layout says which optional fields an address has. Its bytes do not.
type Layout uint8

const (
	// WithUUID is for all addresses but those sent through a listener's socket.
	WithUUID Layout = 1 << iota
	// WithResources adds a byte to each interface, in all addresses but a worker's.
	WithResources
)

// MaxLanes bounds the lane numbers of an endpoint.
const MaxLanes = 64

const (
	version1, version2 = 0, 1
	// release is the minor version that we claim. A peer sends later ones
	// protocols for failover and for staging GPU memory, which we lack.
	release = 20

	hasName, hasUUID, hasClientID = 1, 2, 4 // in the header

	noDevices     = 0xff
	maxInterfaces = 256

	noInterfaces, domainMask, legacyDomainMask = 0x80, 0x7f, 0x1f
	last                                       = 0x80
	hasPaths, hasSystemDevice, deviceLenMask   = 0x40, 0x20, 0x1f
	hasEndpoints, interfaceLenMask             = 0x40, 0x3f

	frameUnit = 64
	// resource stands where UCX numbers its own interface, which a peer only
	// compares. A server that expects no such byte reads this value as "the last
	// interface, with no address", and so refuses us rather than read on.
	resource = last
)

// ParseAddress decodes an address of either version, which must fill b. The
// result points into b.
func ParseAddress(b []byte, layout Layout) (Address, error) {
	p := addressParser{Reader: Reader{Rest: b}, layout: layout}
	a, err := p.address()
	switch {
	case err != nil:
		return Address{}, err
	case p.Short:
		return Address{}, Malformed("an address of %d bytes ends too soon", len(b))
	case len(p.Rest) > 0:
		return Address{}, Malformed("%d bytes follow an address", len(p.Rest))
	}
	return a, nil
}

type addressParser struct {
	Reader
	layout     Layout
	version    uint8
	interfaces int
}

func (p *addressParser) address() (a Address, err error) {
	header := p.Uint8()
	flags := header >> 4
	p.version = header & 0xf
	switch p.version {
	case version1:
		flags |= flagIf(p.layout&WithUUID != 0, hasUUID) // old releases leave the flag out
	case version2:
		flags = p.Uint8()
	default:
		return a, Malformed("an address of unknown version %d", p.version+1)
	}
	if flags&hasUUID != 0 {
		a.UUID = p.Uint64()
	}
	if flags&hasClientID != 0 {
		p.Uint64()
	}
	if flags&hasName != 0 && p.layout&WithUUID != 0 {
		p.Bytes(int(p.Uint8()))
	}
	if len(p.Rest) > 0 && p.Rest[0] == noDevices {
		p.Uint8()
		return a, nil
	}
	// Releases before 1.19 keep two flags in the domain's byte of version 1.
	legacy := p.version == version1
	for done := false; !done && !p.Short; {
		domainFlags, domain := p.field(domainMask)
		flags, length := p.field(deviceLenMask)
		if flags&hasPaths != 0 {
			p.Uint8()
		}
		if flags&hasSystemDevice != 0 {
			p.Uint8()
		}
		d := Device{Domain: uint8(domain), Address: p.Bytes(length)}
		done = flags&last != 0
		if domainFlags&noInterfaces != 0 {
			// An empty last device carries the release, modulo 16.
			legacy = legacy && (!done || domain&0xf <= 18%16)
			continue
		}
		if d.Interfaces, err = p.interfaceList(); err != nil {
			return a, err
		}
		a.Devices = append(a.Devices, d)
	}
	if legacy {
		for i := range a.Devices {
			a.Devices[i].Domain &= legacyDomainMask
		}
	}
	return a, nil
}

// field splits a byte into flags and a value. In version 2 a value of all ones
// says that the true one follows.
func (p *addressParser) field(mask uint8) (flags uint8, value int) {
	b := p.Uint8()
	if p.version == version2 && b&mask == mask {
		return b &^ mask, int(p.Uint8())
	}
	return b &^ mask, int(b & mask)
}

func (p *addressParser) interfaceList() (list []Interface, err error) {
	for done := false; !done && !p.Short; {
		p.interfaces++
		if p.interfaces > maxInterfaces {
			return nil, Malformed("an address has more than %d interfaces", maxInterfaces)
		}
		i := Interface{Transport: Transport(p.Uint16())}
		if p.version == version1 {
			p.Bytes(16)
		} else {
			p.Bytes(4)
			i.MaxFrame = int(p.Uint16()) * frameUnit
			p.Bytes(2)
		}
		if p.layout&WithResources != 0 {
			p.Uint8()
		}
		flags, length := p.field(interfaceLenMask)
		i.Address, done = p.Bytes(length), flags&last != 0
		for more := flags&hasEndpoints != 0; more && !p.Short; {
			if len(i.Endpoints) == MaxLanes {
				return nil, Malformed("an interface has more than %d endpoints", MaxLanes)
			}
			address := p.Bytes(int(p.Uint8()))
			lane := p.Uint8()
			i.Endpoints, more = append(i.Endpoints, Endpoint{lane % MaxLanes, address}), lane&last == 0
		}
		list = append(list, i)
	}
	return list, nil
}

// Append encodes the address in version 2, which tells the peer our frame limit.
// Every device has an interface.
func (a Address) Append(b []byte, layout Layout) []byte {
	b = append(b, release%16<<4|version2, flagIf(layout&WithUUID != 0, hasUUID))
	if layout&WithUUID != 0 {
		b = le.AppendUint64(b, a.UUID)
	}
	if len(a.Devices) == 0 {
		return append(b, noDevices)
	}
	for n, d := range a.Devices {
		b = appendField(b, 0, int(d.Domain), domainMask)
		b = appendField(b, flagIf(n == len(a.Devices)-1, last), len(d.Address), deviceLenMask)
		b = append(b, d.Address...)
		for n, i := range d.Interfaces {
			b = i.append(b, layout, flagIf(n == len(d.Interfaces)-1, last))
		}
	}
	return b
}

func appendField(b []byte, flags uint8, value int, mask uint8) []byte {
	if value < int(mask) {
		return append(b, flags|uint8(value))
	}
	return append(b, flags|mask, uint8(value))
}

// What an interface can do. UCX picks its lanes and protocols from these bits, so
// it never asks for what we leave out: messages on RC, or a get from the tcp
// transport itself.
const (
	connectsToInterface = 1 << 0
	carriesMessages     = 1 << 1
	carriesWireup       = 1 << 2
	takesPuts           = 1 << 3
	takesGets           = 1 << 4
	wakesOnReceive      = 1 << 7
)

func (i Interface) append(b []byte, layout Layout, flags uint8) []byte {
	overheadNs, latencyNs, abilities := 75.0, 800.0, uint16(takesPuts|takesGets|wakesOnReceive)
	if i.Transport == TCP {
		overheadNs, latencyNs = 4096, 10000
		abilities = connectsToInterface | carriesMessages | carriesWireup | takesPuts | wakesOnReceive
	}
	const priority = 1
	b = le.AppendUint16(b, uint16(i.Transport))
	b = append(b, float8(overheadNs, 0), float8(i.Bandwidth, 29), float8(latencyNs, 4), priority)
	b = le.AppendUint16(b, uint16(i.MaxFrame/frameUnit))
	b = le.AppendUint16(b, abilities)
	if layout&WithResources != 0 {
		b = append(b, resource)
	}
	b = appendField(b, flags|flagIf(len(i.Endpoints) > 0, hasEndpoints), len(i.Address), interfaceLenMask)
	b = append(b, i.Address...)
	for n, e := range i.Endpoints {
		b = append(append(b, uint8(len(e.Address))), e.Address...)
		b = append(b, e.Lane|flagIf(n == len(i.Endpoints)-1, last))
	}
	return b
}

// float8 encodes a value of at least 2^base as four bits of mantissa above four
// of exponent (ucs/type/float8.h).
func float8(value float64, base int) uint8 {
	const largestExponent = 14 // 15 is NaN
	fraction, exponent := math.Frexp(max(math.Ldexp(value, -base), 1))
	return uint8((fraction-0.5)*32)<<4 | uint8(min(exponent, largestExponent))
}

// On yields the interfaces of some transports, each with its device.
func (a Address) On(transports ...Transport) iter.Seq2[Device, Interface] {
	return func(yield func(Device, Interface) bool) {
		for _, d := range a.Devices {
			for _, i := range d.Interfaces {
				if slices.Contains(transports, i.Transport) && !yield(d, i) {
					return
				}
			}
		}
	}
}
