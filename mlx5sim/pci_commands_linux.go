package mlx5sim

import "math/bits"

// The command queue is a page of slots. Each holds the first 16 bytes of a
// command and of its answer, and points to chains of mailboxes with the rest.
const (
	logCommandSlots = 5
	logCommandSize  = 6

	slotInLength   = 4
	slotInMailbox  = 8
	slotIn         = 16
	slotOut        = 32
	slotOutMailbox = 48
	slotOutLength  = 56
	slotStatus     = 63 // whose low bit is set while the device owns the slot

	mailboxData = 512
	mailboxNext = 560
	mailboxSize = 576

	maxCommand = 64 << 20
)

// Why a command could not be delivered to the firmware.
const (
	deliveryBadInput  = 0x4
	deliveryBadOutput = 0x5
)

func (c *card) memory(addr, size uint64) *region { return &region{bus: c, offset: addr, size: size} }

func (c *card) runCommands(slots uint32) {
	// The command that makes the queue for these events is itself polled for.
	events := c.queueFor(eventCommand)
	for rest := slots; rest != 0; rest &= rest - 1 {
		var slot [1 << logCommandSize]byte
		at := c.memory(c.commandQueue+uint64(bits.TrailingZeros32(rest))<<logCommandSize, uint64(len(slot)))
		if !at.read(slot[:], 0) || slot[slotStatus]&1 == 0 {
			c.adapter.violate("the doorbell names command slots %#x, which the device does not own", slots)
			return
		}
		slot[slotStatus] = c.runCommand(slot[:]) << 1
		at.publish(0, slot[:])
	}
	if events != nil && events == c.queueFor(eventCommand) {
		var e eqe
		be.PutUint32(e[eqeData:], slots)
		c.post(events, eventCommand, &e)
	}
}

// runCommand returns the status of the command's delivery.
func (c *card) runCommand(slot []byte) byte {
	inLength, outLength := be.Uint32(slot[slotInLength:]), be.Uint32(slot[slotOutLength:])
	if inLength > maxCommand || outLength > maxCommand {
		return deliveryBadInput
	}
	in, out := make([]byte, max(headerSize, inLength)), make([]byte, max(headerSize, outLength))
	copy(in, slot[slotIn:][:headerSize])
	if !c.eachMailbox(slot[slotInMailbox:], in[headerSize:], func(box *region, part []byte) { box.read(part, 0) }) {
		return deliveryBadInput
	}
	c.adapter.execute(in, out)
	copy(slot[slotOut:], out[:headerSize])
	if !c.eachMailbox(slot[slotOutMailbox:], out[headerSize:], func(box *region, part []byte) { box.write(0, part) }) {
		return deliveryBadOutput
	}
	return 0
}

// eachMailbox pairs the parts of data with the chain that pointer starts.
func (c *card) eachMailbox(pointer, data []byte, move func(box *region, part []byte)) bool {
	next := [8]byte(pointer)
	for len(data) > 0 {
		box, n := c.memory(be.Uint64(next[:]), mailboxSize), min(len(data), mailboxData)
		if !box.read(next[:], mailboxNext) {
			return false
		}
		move(box, data[:n])
		data = data[n:]
	}
	return true
}
