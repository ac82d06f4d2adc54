package vfiouser

// Identity is what a function's configuration space says of it.
type Identity struct {
	Vendor, Device, Class uint16
	// BARSize is that of BAR 0, which is 64-bit and prefetchable.
	BARSize uint64
	// Vectors is the number of MSI-X vectors. The machine emulates their table
	// and pending bits, at the given offsets in the BAR.
	Vectors                 int
	VectorTable, VectorBits uint32
}

const configSize = 4096

type configSpace struct{ bytes, writable [configSize]byte }

// newConfigSpace makes a header with two capabilities: PCI Express and MSI-X.
func newConfigSpace(id Identity) *configSpace {
	const (
		express, msix     = 0x60, 0x9c
		hasCapabilities   = 1 << 4
		bar64Prefetchable = 0xc
		gen4By16          = 4 | 16<<4
	)
	c := &configSpace{}
	set := func(offset int, value, writable uint32) {
		le.PutUint32(c.bytes[offset:], value)
		le.PutUint32(c.writable[offset:], writable)
	}
	ids := uint32(id.Device)<<16 | uint32(id.Vendor)
	set(0x00, ids, 0)
	set(0x04, hasCapabilities<<16, 0xffff) // command and status
	set(0x08, uint32(id.Class)<<16, 0)
	set(0x10, bar64Prefetchable, 0) // the machine sizes and places it
	set(0x2c, ids, 0)
	set(0x34, express, 0)

	set(express, 2<<16|msix<<8|0x10, 0) // version 2 of an endpoint
	set(express+0x08, 0, 0x7fff)        // device control
	set(express+0x0c, gen4By16, 0)      // link capabilities
	set(express+0x10, gen4By16<<16, 0)  // link status

	set(msix, uint32(id.Vectors-1)<<16|0x11, 0xc000<<16)
	set(msix+4, id.VectorTable, 0)
	set(msix+8, id.VectorBits, 0)
	return c
}

func (c *configSpace) write(offset uint64, data []byte) {
	for i, b := range data {
		at := offset + uint64(i)
		c.bytes[at] = c.bytes[at]&^c.writable[at] | b&c.writable[at]
	}
}
