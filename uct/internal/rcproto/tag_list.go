package rcproto

import (
	"github.com/gouct/gouct/internal/fifo"
	"github.com/gouct/gouct/internal/rdma/tmh"
	"github.com/gouct/gouct/tagmatch"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/driver"
)

// A tagList is software's copy of a TagDevice's list of receives.
type tagList struct {
	device TagDevice
	host   *driver.InterfaceHost
	events fifo.Queue[TagEvent]

	entries []tagEntry
	next    uint16 // the entry that the next append fills
	free    fifo.Queue[uint16]
	listed  int // entries that the device may still match

	// An eager message longer than its buffer breaks the connection, so each
	// entry has one of the greatest size to stand in for a shorter.
	standIns pool
	maxEager int

	assemblies [][]byte // spare ones

	operations fifo.Queue[listOperation] // posted, in order
	sync       tagmatch.Sync
	syncing    bool

	rendezvous uct.Rendezvous // the one being delivered
	header     []byte         // a copy of its header
}

type tagEntry struct {
	receive *uct.TagReceive // nil once it has ended, or after a forced cancel
	target  []byte
	region  *uct.Region // retained while target is the user's
	// holds counts the device's list and the operations that name the entry.
	holds    int
	state    entryState
	removing bool
	from     *Endpoint
	header   tmh.Header
}

type entryState uint8

const (
	entryIdle entryState = iota
	entryListed
	entryMatched
)

type listOperation struct {
	entry          uint16
	sync, isRemove bool
}

func newTagList(host *driver.InterfaceHost, device Device, limits *Limits) (*tagList, error) {
	count, maxEager := limits.MaxTags, MaxMessage
	if limits.PacketSize != 0 {
		maxEager = maxLongEager
	}
	memory := make([]byte, (count+1)*maxEager)
	key, err := device.Register(memory)
	if err != nil {
		return nil, err
	}
	l := &tagList{device: device.(TagDevice), host: host, entries: make([]tagEntry, count+1), maxEager: maxEager}
	l.standIns = newPool(&memory, count+1, maxEager, key)
	for i := range count {
		l.free.Push(uint16(i + 1))
	}
	return l, nil
}

// PostTagReceive implements driver.TagReceiver.
func (iface *Interface) PostTagReceive(r *uct.TagReceive) (int, error) {
	l := iface.tags
	if l.free.Len() == 0 {
		return 0, uct.ErrTagListFull
	}
	index, e := l.next, &l.entries[l.next]
	*e = tagEntry{receive: r, state: entryListed, holds: 2}
	var buffer Segment
	if len(r.Buf) > l.maxEager && driver.RegionOf(r.Region).Retain() {
		e.target, e.region, buffer = r.Buf, r.Region, segmentOf(r.Buf, r.Region)
	} else {
		e.target, buffer = l.standIns.bytes(int(index)), l.standIns.segment(int(index), l.maxEager)
	}
	l.next = l.free.Pop()
	l.listed++
	l.operations.Push(listOperation{entry: index})
	l.device.AppendTag(l.next, r.Tag&r.Mask, r.Mask, buffer, l.sync.Report())
	return int(index), nil
}

// CancelTagReceive implements driver.TagReceiver.
func (iface *Interface) CancelTagReceive(entry int, force bool) {
	l := iface.tags
	e := &l.entries[entry]
	if force {
		e.detach()
	}
	if e.state == entryListed && !e.removing {
		e.removing = true
		e.holds++
		l.operations.Push(listOperation{entry: uint16(entry), isRemove: true})
		l.device.RemoveTag(uint16(entry), l.sync.Report())
	}
}

// detach gives the user's buffer up, and returns the receive if it still had one.
func (e *tagEntry) detach() *uct.TagReceive {
	r := e.receive
	if e.region != nil {
		driver.RegionOf(e.region).Release()
		e.target = nil
	}
	e.receive, e.region = nil, nil
	return r
}

func (l *tagList) release(index uint16) {
	e := &l.entries[index]
	e.holds--
	if e.holds == 0 {
		l.free.Push(index)
	}
}

// end finishes an entry that the device has let go of.
func (l *tagList) end(index uint16, err error) {
	e := &l.entries[index]
	if e.state == entryListed {
		l.listed--
	}
	e.state, e.from = entryIdle, nil
	r := e.detach()
	l.release(index)
	if r != nil {
		r.Result.Err = err
		l.host.EndTagReceive(r)
	}
}

func (l *tagList) operationDone(removed bool) {
	if l.operations.Len() == 0 {
		return
	}
	op := l.operations.Pop()
	if op.sync {
		l.syncing = false
		return
	}
	l.release(op.entry)
	if op.isRemove && removed && l.entries[op.entry].state == entryListed {
		l.end(op.entry, ucs.ErrCanceled)
	}
}

// syncIfDue enables the receives that were appended while unexpected messages
// were on their way.
func (l *tagList) syncIfDue() {
	if !l.syncing && l.sync.Due(l.listed) {
		l.syncing = true
		l.operations.Push(listOperation{sync: true})
		l.device.SyncTags(l.sync.Report())
	}
}

// endAll ends the entries that satisfy which.
func (l *tagList) endAll(err error, which func(*tagEntry) bool) {
	for i := range l.entries {
		if e := &l.entries[i]; e.state != entryIdle && which(e) {
			l.end(uint16(i), err)
		}
	}
}
