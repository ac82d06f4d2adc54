package rcproto

import (
	"cmp"
	"errors"
	"time"

	"github.com/gouct/gouct/internal/fifo"
	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/internal/rdma/ibpath"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/driver"
	"github.com/gouct/gouct/uct/rc"
)

// An Interface is the driver.Interface of an RC transport.
type Interface struct {
	// spare is the free units of the send CQ beyond half of it.
	spare int
	// Endpoints may post while there are minSpare.
	minSpare int

	device Device
	host   *driver.InterfaceHost
	config rc.Config
	limits Limits

	ripe   fifo.Queue[*Endpoint] // those with operations to end
	chores fifo.Queue[*Endpoint] // those that owe a grant or a probe
	inbox  inbox
	freed  bool // a closed endpoint has returned its resources since the last Progress

	landings   [][]byte // the slots of receives
	receives   pool     // its free slots are those to post
	delivering arrival
	kept       int

	buffers   pool
	replies   pool    // words for fetched values
	sink      Segment // takes the replies that nobody wants
	probe     Remote  // a word that peers read to flush and to check on us
	readBytes int
	head      [HeaderSize + maxAmHeader]byte
	inline    []byte // for packing what will go inline
	gather    []Segment

	spareQueues []fifo.Queue[operation] // of resting endpoints
	port        *ibpath.Local           // see currentPort
	portAskedAt time.Time

	tags *tagList // nil without tag offload

	endpoints map[*Endpoint]struct{} // the connected ones
	keepalive time.Duration
	timer     *uct.Timer
}

const (
	wordSize    = 8
	replyWords  = 256
	maxAmHeader = 128
)

// NewInterface returns an interface on device, which it owns from here on, and
// closes if it fails. config is complete.
func NewInterface(host *driver.InterfaceHost, common uct.InterfaceConfig, config rc.Config, device Device) (*Interface, error) {
	iface := &Interface{
		spare: config.SendCQ / 2, device: device, host: host, config: config, limits: device.Limits(),
		endpoints: map[*Endpoint]struct{}{},
		keepalive: cmp.Or(common.Keepalive, defaultKeepalive),
	}
	iface.minSpare = iface.limits.MaxUnits - config.SendCQ/2
	if err := iface.allocate(); err != nil {
		return nil, errors.Join(err, device.Close())
	}
	iface.refill()
	iface.timer = host.NewTimer(iface.probeAll)
	if iface.keepalive > 0 {
		iface.timer.Reset(iface.keepalive)
	}
	return iface, nil
}

// maxPosted returns how many posts of one unit a send queue takes. The last leaves room
// for a post of any size.
func (iface *Interface) maxPosted(sendQueue int) int { return sendQueue - iface.limits.MaxUnits + 1 }

// allocate takes the buffers from the Go heap, so that a kept message stays
// readable after Close.
func (iface *Interface) allocate() error {
	c, receiveSize := iface.config, cmp.Or(iface.limits.PacketSize, bufferSize)
	memory := make([]byte, c.ReceiveBuffers*receiveSize+c.SendBuffers*bufferSize+(replyWords+1)*wordSize)
	key, err := iface.device.Register(memory)
	if err != nil {
		return err
	}
	iface.receives = newPool(&memory, c.ReceiveBuffers, receiveSize, key)
	for i := range c.ReceiveBuffers {
		iface.landings = append(iface.landings, iface.receives.bytes(i))
	}
	iface.buffers = newPool(&memory, c.SendBuffers, bufferSize, key)
	iface.replies = newPool(&memory, replyWords, wordSize, key)
	iface.sink = Segment{mem.Addr(memory), wordSize, key}
	iface.inline = make([]byte, iface.limits.MaxInlineSend)
	iface.gather = make([]Segment, max(iface.limits.MaxGather, iface.limits.MaxSendGather))

	iface.probe, err = iface.device.Expose(mem.BytesOf(new(uint64)))
	if err != nil {
		return err
	}

	if iface.limits.MaxTags > 0 {
		iface.tags, err = newTagList(iface.host, iface.device, &iface.limits)
	}
	return err
}

// Attributes implements driver.Interface.
func (iface *Interface) Attributes() uct.Attributes {
	l := &iface.limits
	attr := uct.Attributes{
		Am: uct.Limits{
			MaxShort: min(max(l.MaxInlineSend, l.MaxStaged, HeaderSize+minShort)-HeaderSize, MaxMessage),
			MaxBcopy: MaxMessage, MaxZcopy: MaxMessage, MaxIOV: l.MaxSendGather,
		},
		Put: uct.Limits{
			MaxShort: min(max(l.MaxInlineWrite, l.MaxStaged, minShort), MaxMessage),
			MaxBcopy: MaxMessage, MaxZcopy: l.MaxTransfer, MaxIOV: l.MaxGather,
		},
		Get:          uct.Limits{MaxBcopy: MaxMessage, MaxZcopy: l.MaxTransfer, MaxIOV: l.MaxGather},
		MaxAmHeader:  maxAmHeader,
		SendQueue:    iface.maxPosted(iface.config.SendQueue),
		SharedTarget: l.Dynamic,
		Tag:          iface.tagLimits(),
		Atomic32:     l.Atomic32, Atomic64: l.Atomic64,
	}
	if l.MaxInlineHeader == 0 {
		attr.Am.MaxIOV--
	} else {
		attr.MaxAmHeader = min(maxAmHeader, l.MaxInlineHeader-HeaderSize)
	}
	port := iface.device.Port().Opened
	if path, err := port.PathTo(port.Address); err == nil && iface.keepalive > 0 {
		// A device may take up to four times its nominal timeout for each try.
		attr.PeerTimeout = iface.keepalive + 4*time.Duration(path.Retries+1)*path.AckTimeout.Duration()
	}
	return attr
}

// minShort is what short operations take even on a device with less inline room.
const minShort = 64

// Address implements driver.Interface.
func (iface *Interface) Address() []byte { return iface.device.Port().Opened.Address.Append(nil) }

// Reachable implements driver.Interface.
func (iface *Interface) Reachable(peer driver.Peer) error {
	_, err := iface.pathTo(iface.device.Port().Opened, peer.Interface)
	return err
}

// Progress implements driver.Interface.
func (iface *Interface) Progress() int {
	events := iface.device.Poll(iface) + iface.ripe.Len() + iface.inbox.Len()
	if iface.freed {
		iface.freed = false
		events++
	}
	if events == 0 {
		iface.refill()
		return 0
	}
	for iface.ripe.Len() > 0 {
		iface.ripe.Pop().endRetired()
	}
	iface.deliverArrivals()
	if len(iface.receives.free) >= min(refillBatch, iface.config.ReceiveBuffers/4) {
		iface.refill()
	}
	if iface.tags != nil {
		iface.tags.syncIfDue()
	}
	for range iface.chores.Len() {
		ep := iface.chores.Pop()
		ep.listed = false
		ep.doChores()
	}
	return events
}

// Arm implements driver.Interface.
func (iface *Interface) Arm() bool {
	iface.refill()
	if iface.ripe.Len()+iface.inbox.Len() > 0 || iface.freed {
		return false
	}
	if iface.device.Arm() {
		return true
	}
	iface.checkDevice()
	return false
}

// checkDevice fails all endpoints if the device has stopped.
func (iface *Interface) checkDevice() {
	if device, ok := iface.device.(Mortal); ok {
		if err := device.Fault(); err != nil {
			for ep := range iface.endpoints {
				ep.Fail(err)
			}
		}
	}
}

// collect empties the CQs into the interface's own queues, running no callback.
func (iface *Interface) collect() {
	iface.inbox.backlog = true
	// Nothing is posted meanwhile, so the completions run out.
	for iface.device.Poll(iface) > 0 {
	}
	iface.freed = true
}

func (iface *Interface) probeAll() {
	iface.checkDevice()
	for ep := range iface.endpoints {
		ep.Probe()
	}
	iface.timer.Reset(iface.keepalive)
}

// Close implements driver.Interface.
func (iface *Interface) Close() error {
	iface.timer.Stop()
	err := iface.device.Close()
	if iface.tags != nil {
		iface.tags.endAll(ucs.ErrCanceled, func(*tagEntry) bool { return true })
	}
	return err
}
