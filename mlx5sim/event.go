package mlx5sim

// eventType is the firmware's number for a kind of event.
type eventType uint8

const (
	eventCompletion     eventType = 0x00
	eventPathMigrated   eventType = 0x01
	eventCQError        eventType = 0x04
	eventQPFatal        eventType = 0x05
	eventPortChange     eventType = 0x09
	eventCommand        eventType = 0x0a
	eventPageFault      eventType = 0x0c
	eventInvalidRequest eventType = 0x10
	eventAccessError    eventType = 0x11
	eventLastWQE        eventType = 0x13
	eventSRQLimit       eventType = 0x14
	eventDCTDrained     eventType = 0x1c
)

// event is something that happened to an object.
type event struct {
	kind   eventType
	object *object // nil for a port
	queue  *eq     // for a completion; the others go to whichever asked for them
}
