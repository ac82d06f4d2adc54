package ibv

import (
	"github.com/gouct/gouct/internal/rdma/uverbs"
	"github.com/gouct/gouct/internal/rdma/uverbs/abi"
)

// This file is the seam between the package and the kernel drivers' private
// formats. The package checks arguments, locks, tracks what depends on what,
// changes states and destroys kernel objects. A provider adds its private data
// to the commands that create objects, and runs their queues.
//
// A method that creates something makes the kernel call itself, with req as it
// is or amended, and leaves nothing behind if it fails. Such methods may be
// called concurrently.

// providers maps a driver's name to the function that opens its devices.
var providers = map[string]func(uverbs.Device) (*uverbs.Context, contextDriver, error){
	"rxe": openRxe,
}

type contextDriver interface {
	allocPD() (handle uint32, pd pdDriver, err error)
	createCQ(req *abi.CreateCQ) (abi.CreateCQResp, cqDriver, error)
	// boundsWindows reports whether the device keeps peers within a window's bytes.
	boundsWindows() bool
	// windowAddr returns the address for a window onto size bytes at addr in a region.
	windowAddr(addr, size uint64) uint64
	// release comes after every object's, and before the device is closed.
	release() error
}

type pdDriver interface {
	// The configurations have their defaults filled in, and lead to the drivers
	// of the queues that they name. The responses hold the granted capacities.
	createSRQ(req *abi.CreateXSRQ, cfg *SRQConfig) (abi.CreateSRQResp, srqDriver, error)
	createQP(req *abi.CreateQP, cfg *QPConfig) (abi.CreateQPResp, qpDriver, error)
	createAH(route *Route) (handle uint32, av addressVector, err error)
}

// addressVector is an address handle as its provider puts it in a work request.
type addressVector [48]byte

// A queue's release frees its memory, once the kernel has destroyed it.

// A cqDriver's calls are made under the queue's lock.
type cqDriver interface {
	// poll sets every field of the completions that it returns.
	poll(wcs []WC) (int, error)
	arm(solicitedOnly bool) error
	// notified is called for each event that arming has caused.
	notified()
	release() error
}

// A post is made under its queue's lock, with at least one request, all checked
// against the granted capacities. The requests may be on the caller's stack, so
// a driver must never store them or their slices. It posts as many as fit, and
// returns how many.

type srqDriver interface {
	postRecv(wrs []RecvWR) int
	release() error
}

// A srqModifier is a srqDriver whose kernel side wants private data with a change.
type srqModifier interface {
	modifyData() uverbs.DriverData
}

type qpDriver interface {
	// To.AH is nil on a UD queue pair only if that is in the error state.
	postSend(wrs []SendWR) (int, error)
	postWindow(wr *windowWR) (int, error)
	postRecv(wrs []RecvWR) int
	// reset follows the kernel's move to the reset state. It and release are
	// called under the locks of both queues and of both completion queues.
	reset()
	release() error
}

// A qpModifier is a qpDriver that corrects a change before the kernel sees it.
type qpModifier interface {
	amend(req *abi.ModifyQP)
}
