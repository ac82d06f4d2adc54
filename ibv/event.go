package ibv

import (
	"context"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/rdma/enum"
	"github.com/gouct/gouct/internal/rdma/uverbs"
	"github.com/gouct/gouct/internal/rdma/uverbs/abi"
)

// EventType says what an [Event] reports.
type EventType uint32

// The event types, with the field of [Event] that each sets.
const (
	EventCQError          EventType = iota // CQ: it overran
	EventQPFatal                           // QP
	EventQPRequestError                    // QP: the peer sent an invalid request
	EventQPAccessError                     // QP: the peer broke a key's limits
	EventEstablished                       // QP: a packet came before it was ready to send
	EventSQDrained                         // QP
	EventPathMigrated                      // QP
	EventPathMigrateError                  // QP
	EventDeviceFatal                       // none
	EventPortActive                        // Port
	EventPortError                         // Port
	EventLIDChange                         // Port
	EventPkeyChange                        // Port
	EventSMChange                          // Port
	EventSRQError                          // SRQ
	EventSRQLimit                          // SRQ: see [SRQ.SetLimit]
	EventLastWQE                           // QP: it will take no more from its SRQ
	EventReregister                        // Port
	EventGIDChange                         // Port
)

func (t EventType) String() string {
	return enum.Name(t, "event", "completion queue error", "queue pair failed", "invalid request", "access violation",
		"communication established", "send queue drained", "path migrated", "path migration failed", "device failed",
		"port active", "port down", "LID changed", "partitions changed", "subnet manager changed",
		"shared receive queue failed", "receive limit reached", "last receive taken", "reregistration asked", "GIDs changed")
}

// Event is something that happened to a device outside any work request. It
// needs no acknowledgement.
type Event struct {
	Type EventType
	Port uint8
	CQ   *CQ
	QP   *QP
	SRQ  *SRQ
}

const eventBacklog = 1024

// Events returns the device's events. The channel keeps the newest 1,024, and
// is closed with the context.
func (c *Context) Events() <-chan Event { return c.events.queue }

// eventQueue reads events whether or not the user does, since the kernel's
// queue has no bound.
type eventQueue struct {
	file    *uverbs.EventFile
	queue   chan Event
	stopped chan struct{}

	reading sync.Mutex
	desc    abi.AsyncEventDesc
}

func (c *Context) startEvents() (err error) {
	e := &c.events
	e.file, err = c.kernel.OpenAsyncEvents()
	if err != nil {
		return err
	}
	e.queue, e.stopped = make(chan Event, eventBacklog), make(chan struct{})
	go func() {
		defer close(e.stopped)
		// It ends when the file is closed, or after EventDeviceFatal on removal.
		_ = e.file.Wait(context.Background(), func(int) error {
			if err := c.readEvents(); err != nil {
				return err
			}
			return unix.EAGAIN
		})
	}()
	return nil
}

func (c *Context) stopEvents() error {
	err := c.events.file.Close()
	<-c.events.stopped
	close(c.events.queue)
	return err
}

// readEvents handles every event that has happened so far. The caller keeps the
// context from closing.
func (c *Context) readEvents() error {
	e := &c.events
	e.reading.Lock()
	defer e.reading.Unlock()
	for {
		if n, err := e.file.TryRead(abi.Bytes(&e.desc)); n == 0 {
			return err
		}
		event, ok := c.decodeEvent(&e.desc)
		if !ok {
			continue
		}
		if event.Type == EventLastWQE {
			event.QP.tookLastReceive.Store(true)
		}
		if len(e.queue) == cap(e.queue) {
			select {
			case <-e.queue:
			default:
			}
		}
		e.queue <- event
	}
}

func (c *Context) decodeEvent(desc *abi.AsyncEventDesc) (event Event, ok bool) {
	switch t := EventType(desc.EventType); t {
	case EventDeviceFatal:
		return Event{Type: t}, true
	case EventPortActive, EventPortError, EventLIDChange, EventPkeyChange, EventSMChange, EventReregister, EventGIDChange:
		return Event{Type: t, Port: uint8(desc.Element)}, true
	default:
		event = c.subjectOf(desc.Element)
		ok = event != Event{}
		event.Type = t
		return event, ok
	}
}
