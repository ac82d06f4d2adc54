package mlx5

import (
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/rcproto"
	"github.com/gouct/gouct/uct/rc"
)

// Transport is rc_mlx5: reliable connections with every operation of uct. The
// zero value is right.
type Transport struct {
	Hardware
	// RC sizes the queues and the flow control window.
	RC rc.Config
	// NoDeviceMemory keeps short operations within the inline limit, rather than
	// send those of up to 2 KiB through the device's own memory.
	NoDeviceMemory bool
	// TagOffload has the device match tagged messages. It needs DEVX, and locks
	// 0.6 MiB more for an interface.
	TagOffload bool
	// MultiPacket is TagOffload with receive buffers that take a packet each, rather than a
	// message. Between two interfaces that have it, TagZcopy sends up to 32 KiB. It locks
	// 1.5 MiB more than TagOffload, and not all firmware has it.
	MultiPacket bool
}

// Name returns "rc_mlx5".
func (Transport) Name() string { return "rc_mlx5" }

// Capabilities implements uct.Transport.
func (Transport) Capabilities() uct.Capabilities {
	return uct.Capabilities{Medium: uct.Fabric}
}

// Open implements uct.Transport. An empty name never chooses the model.
func (t Transport) Open(device string) (_ *uct.Domain, err error) {
	t.RC, err = rcproto.Complete(t.RC)
	if err != nil {
		return nil, err
	}
	if t.MultiPacket {
		t.TagOffload, t.RC.ReceiveBuffers = true, strideCount(t.RC.ReceiveBuffers)
	}
	return t.openDomain(t.Name(), device, t.newInterface)
}
