package rcproto

import (
	"encoding/binary"
	"fmt"
	"time"

	"github.com/gouct/gouct/internal/fifo"
	"github.com/gouct/gouct/internal/rdma/ibpath"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct/internal/driver"
)

// A DynamicQueuePair is a queue pair that only the back end knows of. It borrows a send
// queue of the device's while it has work, and receives through the interface's one
// target. Credits, flush and fence work as on any other, but for this:
//
//   - Every post completes, signaled or not.
//   - The target takes messages from the start, so the two ends need not meet.
//   - The target outlives the endpoint, so the device cannot tell a peer that the endpoint
//     has closed. Each endpoint therefore has its own word for peers to probe.
//     One with uct.EndpointConfig.OwnTarget has a target that closes with it.
type DynamicQueuePair interface {
	// Target returns what a peer needs to reach this end.
	Target() Target
	// Aim sends all posts to a peer's Target.
	Aim(peer Target, path ibpath.Path) error
	// Echo returns where a read of the peer's Target.Word goes. The back end fails the
	// endpoint if that read finds the word changed.
	Echo() Segment
}

// A Target is one end of a dynamic connection.
type Target struct {
	// Number, which is QueuePair.Number, and Key name the interface to its device.
	Number uint32
	Key    uint64
	// Endpoint names the endpoint to its interface, and is not zero.
	Endpoint uint32
	// Word holds Endpoint until the endpoint closes.
	Word Remote
}

// A dynamic endpoint's address is an endpointAddress and then, little-endian:
//
//	key:8 endpoint:4
const targetSize = 12

func (t Target) append(b []byte) []byte {
	return binary.LittleEndian.AppendUint32(binary.LittleEndian.AppendUint64(b, t.Key), t.Endpoint)
}

func parseDynamicAddress(b []byte) (endpointAddress, Target, error) {
	if len(b) != endpointAddressSize+targetSize {
		return endpointAddress{}, Target{}, fmt.Errorf("%w: not a DC endpoint address of version %d", ucs.ErrInvalid, wireVersion)
	}
	a, err := parseEndpointAddress(b[:endpointAddressSize])
	b = b[endpointAddressSize:]
	return a, Target{a.qpn, binary.LittleEndian.Uint64(b), binary.LittleEndian.Uint32(b[8:]), a.probe}, err
}

// portAge is how long a dynamic interface believes what the kernel said of its port.
const portAge = 100 * time.Millisecond

// currentPort returns the port for a new endpoint. Asking takes firmware commands, which
// would be nearly all the cost of a dynamic endpoint, so those share an answer.
func (iface *Interface) currentPort(host *driver.EndpointHost) (port *ibpath.Local, err error) {
	if iface.limits.Dynamic && iface.port != nil && time.Since(iface.portAskedAt) <= portAge {
		return iface.port, nil
	}
	err = host.Command(func() (err error) {
		port, err = iface.device.Port().Current()
		return err
	})
	iface.port, iface.portAskedAt = port, time.Now()
	return port, err
}

func (ep *Endpoint) connectDynamic(qp DynamicQueuePair, peer driver.Peer) error {
	address, target, err := parseDynamicAddress(peer.Endpoint)
	if err != nil {
		return err
	}
	path, err := ep.iface.pathTo(ep.local, peer.Interface)
	if err != nil {
		return err
	}
	if err := ep.host.Command(func() error { return qp.Aim(target, path) }); err != nil {
		return err
	}
	ep.open(address)
	ep.doChores() // messages may have come already
	return nil
}

// Rest says that the endpoint has no work on the device. Once its operations have ended,
// it lends the memory that listed them to the next endpoint that calls Resume, so
// that this grows with the busy endpoints only.
func (ep *Endpoint) Rest() {
	ep.resting = true
	if ep.hasQueue && ep.waiting.Len() == 0 {
		ep.iface.spareQueues = append(ep.iface.spareQueues, ep.waiting)
		ep.waiting, ep.hasQueue = fifo.Queue[operation]{}, false
	}
}

// Resume comes before the first post, and the first after Rest.
func (ep *Endpoint) Resume() {
	iface := ep.iface
	if last := len(iface.spareQueues) - 1; last >= 0 && !ep.hasQueue && ep.waiting.Len() == 0 {
		ep.waiting, iface.spareQueues = iface.spareQueues[last], iface.spareQueues[:last]
	}
	ep.resting, ep.hasQueue = false, true
}
