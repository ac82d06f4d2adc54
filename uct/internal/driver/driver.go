// Package driver is what a transport is written against. A transport implements
// [Domain], [Interface] and [Endpoint], and calls back through [InterfaceHost]
// and [EndpointHost]. Package seam, which uct imports too, has the rules of each
// method.
package driver

import (
	"fmt"
	"unsafe"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/seam"
)

// A Domain is a transport's side of a uct.Domain.
type Domain interface {
	seam.Domain[uct.Region, uct.RemoteKey]
	OpenInterface(host *InterfaceHost, config uct.InterfaceConfig) (Interface, error)
}

// An Interface is a transport's side of a uct.Interface.
type Interface interface {
	seam.Interface[uct.Attributes]
	NewEndpoint(host *EndpointHost) (Endpoint, error)
}

// These are package seam's types, with uct's filled in.
type (
	Endpoint       = seam.Endpoint[uct.AmID, uct.Packer, uct.IOV, uct.RemoteKey, uct.Atomic, uct.FlushScope]
	FastPath       = seam.FastPath[uct.AmID, uct.Region, uct.RemoteKey, uct.AtomicOp, uct.BatchOp]
	CopyPath       = seam.CopyPath[uct.AmID, uct.Region, uct.RemoteKey, uct.AtomicOp, uct.BatchOp, uct.Words, uct.Packer]
	TagSender      = seam.TagSender[uct.Packer, uct.IOV, uct.RendezvousID]
	TagReceiver    = seam.TagReceiver[uct.TagReceive]
	Allocator      = seam.Allocator[uct.Access]
	SharedProtocol = seam.SharedProtocol
	Keeper         = seam.Keeper
	Batcher        = seam.Batcher
	Peer           = seam.Peer
	Registration   = seam.Registration
	Binding        = seam.Binding
)

// NewDomain wraps a driver. It is for a Transport's Open.
func NewDomain(transport string, device uct.Device, d Domain) *uct.Domain {
	return host.NewDomain(transport, device, d, func(iface *uct.Interface, config uct.InterfaceConfig) (seam.Interface[uct.Attributes], func(*uct.Endpoint) (Endpoint, error), error) {
		opened, err := d.OpenInterface((*InterfaceHost)(iface), config)
		return opened, func(ep *uct.Endpoint) (Endpoint, error) { return opened.NewEndpoint((*EndpointHost)(ep)) }, err
	})
}

// KeyOf returns the driver's view of a key, or nil for nil.
func KeyOf(key *uct.RemoteKey) *seam.KeyState { return (*seam.KeyState)(unsafe.Pointer(key)) }

// RegionOf returns the driver's view of a region, or nil for nil.
func RegionOf(region *uct.Region) *seam.RegionState {
	return (*seam.RegionState)(unsafe.Pointer(region))
}

// Pack runs a packer and checks its answer. The driver must be left as it was
// if the packer fails or panics.
func Pack(pack uct.Packer, dst []byte) (int, error) {
	n := pack(dst[:len(dst):len(dst)])
	if uint(n) > uint(len(dst)) {
		return 0, BadPackedLength(n, len(dst))
	}
	return n, nil
}

// BadPackedLength returns the error of a Packer that answered n for size bytes.
func BadPackedLength(n, size int) error {
	return fmt.Errorf("%w: the packer returned %d for a buffer of %d bytes", ucs.ErrInvalid, n, size)
}

// A DMABuf is a place in a dma-buf.
type DMABuf = seam.DMABuf
