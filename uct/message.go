package uct

import (
	"bytes"
	"fmt"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct/internal/seam"
)

// An AmID selects the handler of an active message. It is less than [NumAmIDs].
type AmID uint8

// NumAmIDs is the number of active message ids.
const NumAmIDs = 32

// A Handler receives active messages, inside Worker.Progress.
type Handler func(Message)

// A Message is an active message being delivered.
type Message struct {
	// Data is the message, with the header of AmShort (little-endian) or
	// AmZcopy first. It is read-only, and valid until the handler returns.
	Data []byte

	iface *Interface
}

// SetHandler sets the handler of one id. Messages with no handler are dropped,
// and counted in InterfaceCounters.Dropped.
func (iface *Interface) SetHandler(id AmID, handler Handler) error {
	if iface.closed {
		return errInterfaceClosed
	}
	if id >= NumAmIDs {
		return badAmID(id)
	}
	iface.setHandler(id, handler)
	return nil
}

func (iface *Interface) setHandler(id AmID, handler Handler) {
	if handler == nil {
		handler = dropMessage
	}
	if iface.tracer != nil {
		handler = iface.tracer.receiving(id, handler)
	}
	iface.state.Handlers[id] = handler.shared()
}

func dropMessage(m Message) { m.iface.dropped++ }

func badAmID(id AmID) error {
	return fmt.Errorf("%w: active message id %d is not below %d", ucs.ErrInvalid, id, NumAmIDs)
}

// Enough asks the transport to leave this sender's next message for a later Progress, for
// example because the handler has just used its last buffer. It is only a hint. Only the
// handler may call it.
func (m Message) Enough() {
	if m.iface != nil {
		m.iface.state.Enough = true
	}
}

// Kept is a message that outlives its handler.
type Kept struct {
	// Data is valid until Release.
	Data []byte

	slot *keptSlot
	life uint64
}

type keptSlot struct {
	iface    *Interface
	life     uint64 // counts releases, so that a second one is harmless
	borrowed bool   // token is the driver's
	token    int
	copy     []byte
}

// maxSpareKept bounds what a burst of kept messages leaves behind.
const maxSpareKept = 256

// Keep keeps the message until Release. It takes over the transport's buffer
// where it can and copies where it cannot, so it always succeeds, and kept
// messages never stop others from arriving. Only the handler may call it.
func (m Message) Keep() Kept {
	iface := m.iface
	if iface == nil { // one that a handler's test has made
		return Kept{Data: bytes.Clone(m.Data)}
	}
	var slot *keptSlot
	if n := len(iface.spareKept); n > 0 {
		slot, iface.spareKept = iface.spareKept[n-1], iface.spareKept[:n-1]
	} else {
		slot = &keptSlot{iface: iface}
	}
	if keeper, ok := iface.driver.(seam.Keeper); ok && iface.lastKept != iface.state.Received.Calls {
		iface.lastKept = iface.state.Received.Calls
		slot.token, slot.borrowed = keeper.Keep()
		if slot.borrowed {
			return Kept{m.Data, slot, slot.life}
		}
	}
	slot.copy = append(slot.copy[:0], m.Data...)
	return Kept{slot.copy, slot, slot.life}
}

// Release gives the buffer back, from the worker's goroutine. Releasing twice
// does nothing.
func (k Kept) Release() {
	slot := k.slot
	if slot == nil || slot.life != k.life {
		return
	}
	slot.life++
	iface := slot.iface
	if slot.borrowed && !iface.closed {
		iface.driver.(seam.Keeper).Release(slot.token)
	}
	slot.borrowed = false
	if len(iface.spareKept) < maxSpareKept {
		iface.spareKept = append(iface.spareKept, slot)
	}
}
