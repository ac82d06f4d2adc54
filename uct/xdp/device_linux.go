package xdp

import (
	"errors"
	"fmt"
	"net"
	"sync"

	"github.com/cilium/ebpf/ringbuf"
	"golang.org/x/sync/errgroup"

	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/udproto"
)

// A device is a network interface with our program and sockets on it. An
// interface takes only one of each, so all domains of the process share them.
type device struct {
	*netdev
	settings
	kernel  *rtnetlink
	program program
	frames  []byte
	queues  []queue
	inboxes []inbox // by queue pair, from firstQPN
	reading sync.WaitGroup
	users   int // under devices.mu
}

var devices = struct {
	mu   sync.Mutex
	open map[netdevID]*device
}{open: map[netdevID]*device{}}

func listDevices(s settings) (list []uct.Device, err error) {
	all, err := net.Interfaces()
	if err != nil {
		return nil, err
	}
	kernel, err := dialRTNetlink()
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, kernel.Close()) }()
	devices.mu.Lock()
	defer devices.mu.Unlock()
	for _, iface := range all {
		if !isEthernet(iface) {
			continue
		}
		entry := uct.Device{Name: iface.Name}
		var n *netdev
		n, entry.Unusable = inspect(kernel, iface, s)
		if entry.Unusable == nil {
			entry.Description = n.String() + "; used only when named"
			_, entry.Unusable = admit(n, s)
		}
		list = append(list, entry)
	}
	return list, nil
}

// admit returns why n cannot be opened, or its device if it is open already.
func admit(n *netdev, s settings) (*device, error) {
	switch d := devices.open[n.id]; {
	case d != nil && d.settings != s:
		return nil, fmt.Errorf("%w: this process has the interface open with other settings", ucs.ErrInvalid)
	case d != nil:
		return d, nil
	case n.hasProgram:
		return nil, errHasProgram
	}
	return nil, checkCapabilities()
}

func openDevice(name string, s settings) (udproto.Backend, string, error) {
	iface, err := net.InterfaceByName(name)
	if err != nil {
		return nil, "", fmt.Errorf("%w: %w", ucs.ErrInvalid, err)
	}
	kernel, err := dialRTNetlink()
	if err != nil {
		return nil, "", err
	}
	devices.mu.Lock()
	defer devices.mu.Unlock()
	var d *device
	n, err := inspect(kernel, *iface, s)
	if err == nil {
		d, err = admit(n, s)
	}
	if err != nil {
		return nil, "", errors.Join(err, kernel.Close())
	}
	if d != nil {
		_ = kernel.Close() // it has only asked questions
	} else {
		d = &device{netdev: n, settings: s, kernel: kernel, inboxes: make([]inbox, 2*s.slots)}
		if err := d.start(); err != nil {
			return nil, "", errors.Join(err, d.stop())
		}
		devices.open[n.id] = d
	}
	d.users++
	return d, d.describe(), nil
}

// start may leave the device for stop when it fails.
func (d *device) start() (err error) {
	if err := d.program.attach(d.netdev, d.settings); err != nil {
		return err
	}
	d.frames, err = mem.Map(d.netdev.queues * (receiveFrames(d.slots) + sendRing) * d.frameSize)
	if err != nil {
		return err
	}
	d.queues = make([]queue, d.netdev.queues)
	for index := range d.queues {
		if err := d.queues[index].open(d, index); err != nil {
			return err
		}
	}
	d.reading.Go(d.readSentryFrames)
	return nil
}

func (d *device) describe() string {
	switch {
	case d.queues[0].zeroCopy:
		return d.String() + ", native mode, zero-copy"
	case d.program.native:
		return d.String() + ", native mode, copying"
	}
	return d.String() + ", generic mode, copying"
}

func (d *device) readSentryFrames() {
	var record ringbuf.Record
	for d.program.sentries.ReadInto(&record) == nil {
		if packet, qpn, ok := d.family.decode(record.RawSample); ok {
			d.deliver(qpn, packet)
		}
	}
}

// deliver hands a packet to a link of this device, past the sockets.
func (d *device) deliver(qpn uint32, packet []byte) {
	if n := qpn - firstQPN; n < uint32(len(d.inboxes)) {
		d.inboxes[n].put(packet)
	}
}

func (d *device) OpenLink(role udproto.Role, waiter udproto.Waiter) (udproto.Link, error) {
	for slot := range d.slots {
		qpn := qpnOf(slot, role)
		if box := &d.inboxes[qpn-firstQPN]; box.claim(waiter) {
			l := &link{device: d, qpn: qpn, waiter: waiter, inbox: box, out: &d.queues[slot%len(d.queues)]}
			for index := 0; role == udproto.RoleData && index < len(d.queues); index++ {
				l.inlets = append(l.inlets, &d.queues[index].inlets[slot])
			}
			return l, nil
		}
	}
	return nil, &ucs.LimitError{What: "the number of interfaces (see xdp.Transport.MaxInterfaces)", Need: d.slots + 1, Limit: d.slots}
}

func (d *device) Close() error {
	devices.mu.Lock()
	defer devices.mu.Unlock()
	d.users--
	if d.users > 0 {
		return nil
	}
	delete(devices.open, d.id)
	return d.stop()
}

const maxClosing = 32

func (d *device) stop() error {
	errs := []error{d.program.close(), d.kernel.Close()}
	d.reading.Wait()
	// Each socket waits for an RCU grace period, which they can share.
	var closing errgroup.Group
	closing.SetLimit(maxClosing)
	for index := range d.queues {
		for _, closeSocket := range d.queues[index].closers() {
			closing.Go(closeSocket)
		}
	}
	errs = append(errs, closing.Wait())
	if d.frames != nil {
		errs = append(errs, mem.Unmap(d.frames)) // the kernel keeps the pages for as long as it needs them
	}
	return errors.Join(errs...)
}
