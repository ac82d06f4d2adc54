package mlx5sim

import (
	"errors"
	"net"
	"slices"
	"time"

	"github.com/gouct/gouct/internal/mlx5/mlx5ifc"
	"github.com/gouct/gouct/mlx5sim/internal/vfiouser"
)

// PCIFunction is an adapter for a virtual machine, whose own drivers run it.
type PCIFunction struct {
	*Adapter
	card *card
}

// NewPCIFunction adds an adapter to the fabric, for [PCIFunction.Serve].
func (f *Fabric) NewPCIFunction(cfg Config) (*PCIFunction, error) {
	if cfg.CQCounter != 0 || cfg.WQCounter != 0 {
		return nil, errors.New("mlx5sim: a machine's drivers expect counters to start at 0")
	}
	c := &card{}
	a, err := f.attach(cfg, c)
	if err != nil {
		return nil, err
	}
	c.adapter = a
	return &PCIFunction{a, c}, nil
}

// connectX6 is how the function looks to the machine.
var connectX6 = vfiouser.Identity{
	Vendor: 0x15b3, Device: 0x101b, Class: 0x0207, BARSize: 2 * memicOffset,
	Vectors: interruptVectors, VectorTable: 0x2000, VectorBits: 0x3000,
}

// Serve speaks vfio-user to a machine, such as QEMU with a vfio-user-pci device
// and shared memory, until it disconnects. The adapter then forgets its
// objects, and can serve another.
func (p *PCIFunction) Serve(conn *net.UnixConn) error {
	f := p.fabric
	f.lock()
	if p.card.serving {
		f.unlock()
		return errors.New("mlx5sim: the function already serves a machine")
	}
	p.card.serving = true
	f.open()
	f.unlock()
	defer func() {
		f.lock()
		p.card.serving = false
		f.closeAndUnlock()
	}()
	return vfiouser.Serve(conn, connectX6, p.card)
}

// card is an adapter's PCI side: its registers, and the machine as its host.
type card struct {
	*vfiouser.Machine
	adapter *Adapter
	serving bool

	commandQueue uint64
	heartbeat    uint32
	registers    map[uint64]*sendRegister // by offset in the BAR
}

func (c *card) Lock()                { c.adapter.fabric.lock() }
func (c *card) Unlock()              { c.adapter.fabric.unlock() }
func (c *card) trapsDoorbells() bool { return true }
func (c *card) serve() bool          { return false }

func (c *card) Reset(m *vfiouser.Machine) {
	a := c.adapter
	for _, q := range a.qps.slots {
		if q != nil {
			a.fabric.forget(q)
			q.setState(mlx5ifc.QPStateRST) // so that its peers find it gone
		}
	}
	a.forgetAll()
	c.Machine, c.commandQueue, c.registers = m, 0, map[uint64]*sendRegister{}
}

// Idle does what the doorbells asked for. The fabric's runner takes over
// whatever must be tried again.
func (c *card) Idle() {
	f := c.adapter.fabric
	for f.runPass(0) {
	}
	if slices.ContainsFunc(f.active, (*qp).busy) {
		f.nudge()
	}
}

// The registers at the start of the BAR.
const (
	regFirmwareVersion  = 0x00
	regInterfaceVersion = 0x04
	regCommandQueueHigh = 0x10
	regCommandQueueLow  = 0x14
	regCommandDoorbell  = 0x18
	regClockHigh        = 0x1000
	regClockLow         = 0x1004
	regHeartbeat        = 0x1010
)

func (c *card) ReadBAR(offset uint64, b []byte) {
	if offset >= memicOffset {
		copy(b, c.adapter.memic.bytes.At(offset-memicOffset, len(b)))
		return
	}
	for ; len(b) >= 4; b, offset = b[4:], offset+4 {
		be.PutUint32(b, c.readRegister(offset))
	}
}

func (c *card) readRegister(offset uint64) uint32 {
	const major, minor, patch, commandInterface = 20, 39, 1002, 5
	switch offset {
	case regFirmwareVersion:
		return minor<<16 | major
	case regInterfaceVersion:
		return commandInterface<<16 | patch
	case regCommandQueueLow:
		return uint32(c.commandQueue) | logCommandSlots<<4 | logCommandSize
	case regClockHigh:
		return uint32(time.Since(c.adapter.fabric.start) >> 32)
	case regClockLow:
		return uint32(time.Since(c.adapter.fabric.start))
	case regHeartbeat:
		c.heartbeat++
		return c.heartbeat
	}
	return 0
}

func (c *card) WriteBAR(offset uint64, b []byte) {
	switch {
	case offset >= memicOffset:
		copy(c.adapter.memic.bytes.At(offset-memicOffset, len(b)), b)
	case offset >= firstUAR*pageSize:
		c.writeUAR(offset, b)
	case len(b) != 4:
	case offset == regCommandQueueHigh:
		c.commandQueue = uint64(be.Uint32(b))<<32 | uint64(uint32(c.commandQueue))
	case offset == regCommandQueueLow:
		c.commandQueue = c.commandQueue>>32<<32 | uint64(be.Uint32(b))&^(pageSize-1)
	case offset == regCommandDoorbell:
		c.Idle() // a command comes after the doorbells before it
		c.runCommands(be.Uint32(b))
	}
}
