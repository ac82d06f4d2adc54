package ibv

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/gouct/gouct/internal/rdma/ibpath"
)

// These types are shared with gouct's other RDMA drivers. docs/verbs.md lists
// their fields.
type (
	// PortAttr is a port's State, Link layer, ActiveMTU, LID, GIDs and Pkeys.
	PortAttr = ibpath.PortAttr
	// GID is a port's 128-bit address.
	GID = ibpath.GID
	// GIDEntry is a GID with its Index, Type and Netdev.
	GIDEntry = ibpath.GIDEntry
	// MTU is a packet size, in InfiniBand's encoding.
	MTU = ibpath.MTU
	// PortOptions overrides the choice of GID, Pkey, MTU, ReadDepth, SL,
	// TrafficClass, HopLimit, timeouts and retries. The zero value is right for
	// most fabrics.
	PortOptions = ibpath.Options
	// Port is an active port with its GID and partition chosen. Its Address is
	// for peers, and its PathTo method returns the Path to a peer's.
	Port = ibpath.Local
	// PortAddress is what a port tells its peers about itself.
	PortAddress = ibpath.Address
	// Route is how packets get to a remote port.
	Route = ibpath.Route
	// Path is a Route with the MTU, read depth, timeouts and retries for it.
	Path = ibpath.Path
)

// The values of MTU, and of a port's state, link layer and GID types.
const (
	MTU256, MTU512, MTU1024, MTU2048, MTU4096 = ibpath.MTU256, ibpath.MTU512, ibpath.MTU1024, ibpath.MTU2048, ibpath.MTU4096
	PortDown, PortInit, PortArmed, PortActive = ibpath.PortDown, ibpath.PortInit, ibpath.PortArmed, ibpath.PortActive
	InfiniBand, Ethernet                      = ibpath.InfiniBand, ibpath.Ethernet
	GIDInfiniBand, GIDRoCEv1, GIDRoCEv2       = ibpath.GIDInfiniBand, ibpath.GIDRoCEv1, ibpath.GIDRoCEv2
)

// ErrPortDown matches the error for a port that cannot carry traffic now.
var ErrPortDown = ibpath.ErrPortDown

// QueryPort returns the present state of a port. Ports count from 1.
func (c *Context) QueryPort(num uint8) (PortAttr, error) {
	c.life.RLock()
	defer c.life.RUnlock()
	if c.closed {
		return PortAttr{}, c.errClosed()
	}
	if num == 0 || int(num) > c.attr.Ports {
		return PortAttr{}, invalid("%s has ports 1 to %d, and no port %d", c.Name(), c.attr.Ports, num)
	}
	attr, err := c.kernel.QueryPort(num)
	return attr, c.named(err)
}

// Port chooses the source address (GID), partition and other network settings for a port,
// or for the first usable port if num is 0. The result does not need to be closed.
func (c *Context) Port(num uint8, opts PortOptions) (*Port, error) {
	if num == 0 {
		var errs []error
		for n := range max(c.attr.Ports, 1) {
			port, err := c.Port(uint8(n+1), opts)
			if err == nil {
				return port, nil
			}
			errs = append(errs, err)
		}
		return nil, errors.Join(errs...)
	}
	attr, err := c.QueryPort(num)
	if err != nil {
		return nil, err
	}
	port, err := ibpath.NewLocal(&attr, c.attr.MaxReadDepth, opts)
	return port, c.named(err)
}

// QPAddress is what a peer needs to reach a queue pair.
type QPAddress struct {
	Port PortAddress
	QPN  uint32
	PSN  uint32 // of the first packet that the queue pair sends
}

// QPAddressLen is the size of an encoded [QPAddress].
const QPAddressLen = ibpath.AddressLen + 8

// Queue pair and packet numbers have 24 bits.
const max24 = 1<<24 - 1

// Bytes encodes the address, with a version.
func (a QPAddress) Bytes() []byte {
	b := binary.BigEndian.AppendUint32(a.Port.Append(make([]byte, 0, QPAddressLen)), a.QPN)
	return binary.BigEndian.AppendUint32(b, a.PSN)
}

// ParseQPAddress decodes what [QPAddress.Bytes] returned.
func ParseQPAddress(b []byte) (QPAddress, error) {
	if len(b) != QPAddressLen {
		return QPAddress{}, invalid("a queue pair address has %d bytes, not %d", QPAddressLen, len(b))
	}
	port, err := ibpath.ParseAddress(b[:ibpath.AddressLen])
	if err != nil {
		return QPAddress{}, err
	}
	a := QPAddress{port, binary.BigEndian.Uint32(b[ibpath.AddressLen:]), binary.BigEndian.Uint32(b[ibpath.AddressLen+4:])}
	if err := check24(a.QPN, a.PSN); err != nil {
		return QPAddress{}, err
	}
	return a, nil
}

func check24(qpn, psn uint32) error {
	if qpn > max24 || psn > max24 {
		return invalid("QPN %#x and PSN %#x must each fit 24 bits", qpn, psn)
	}
	return nil
}

func (a QPAddress) String() string { return fmt.Sprintf("QP %#x at %v", a.QPN, a.Port) }
